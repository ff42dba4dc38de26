# @package _global_
model:
  vocab_size: 50400
  hidden_size: 4096
  layers: 28
  heads: 16
  max_positions: 2048
  block: parallel_one_norm
  positions: rope
  rope_size: 64
  rope_interleaved: true
  qkv_bias: false
  out_bias: false
  head_bias: true
  tied: false
optim:
  lr: 1.2e-4
