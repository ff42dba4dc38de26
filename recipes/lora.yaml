# The chat recipe with LoRA: the pretrained weights stay frozen, and need no gradients or optimizer state.
#
#   torchrun --nproc-per-node 2 -m stretto.train --config-dir recipes --config-name lora parallel.tp=2
#   python -m stretto.export run_dir=runs/lora out=my-merged-model
#   python -m stretto.export run_dir=runs/lora out=my-adapter adapter=true
defaults:
  - chat
  - _self_

run_dir: runs/lora
lora:
  rank: 16
optim:
  lr: 1e-3
