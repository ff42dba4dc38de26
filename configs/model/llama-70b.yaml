# @package _global_
# The shape of Llama 3 70B.
defaults:
  - llama-8b
  - _self_
model:
  hidden_size: 8192
  layers: 80
  heads: 64
  ffn_size: 28672
