# @package _global_
# The shape of Llama 3 8B.
defaults:
  - llama-1b
  - _self_
model:
  hidden_size: 4096
  layers: 32
  ffn_size: 14336
  tied: false
