# @package _global_
# A Llama-style model, small enough for a CPU. Its vocabulary is the tokenizer's.
model:
  hidden_size: 96
  layers: 2
  heads: 6
  ffn_size: 256
  norm: rms
  activation: silu
  gated: true
  positions: rope
  qkv_bias: false
  out_bias: false
  ffn_bias: false
optim:
  lr: 3e-3
log:
  sample_tokens: 200
