# @package _global_
model:
  vocab_size: 50257
  hidden_size: 768
  layers: 12
  heads: 12
  max_positions: 1024
optim:
  lr: 6e-4
