# @package _global_
# Takes the place of the default preset when model.pretrained is set, since that brings the architecture.
optim:
  lr: null  # 5e-5, or 5e-4 with LoRA
