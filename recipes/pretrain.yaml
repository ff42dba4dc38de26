# Pre-train GPT-2 124M from scratch on 2.6 billion tokens: about 20 for each parameter.
#
#   torchrun --nproc-per-node 8 -m stretto.train --config-dir recipes --config-name pretrain \
#       data.train=corpus/ data.valid=held-out/
#   python -m stretto.generate run_dir=runs/pretrain prompt="'Once upon a time'" temperature=0.8
#   python -m stretto.export run_dir=runs/pretrain out=my-gpt2
defaults:
  - train
  - override model: gpt2-124m
  - _self_

run_dir: runs/pretrain
data:
  train: corpus/
  tokenizer: openai-community/gpt2
  seq_len: 1024
train:
  steps: 5000
  global_batch: 512
  micro_batch: 32
  validate_every: 250
optim:
  warmup: 250
log:
  sample_tokens: 100
