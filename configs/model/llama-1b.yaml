# @package _global_
# The shape of Llama 3.2 1B.
model:
  vocab_size: 128256
  hidden_size: 2048
  layers: 16
  heads: 32
  kv_heads: 8
  ffn_size: 8192
  max_positions: 8192
  norm: rms
  activation: silu
  gated: true
  positions: rope
  rope_base: 500000
  qkv_bias: false
  out_bias: false
  ffn_bias: false
