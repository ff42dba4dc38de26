# Fine-tune a chat model on conversations. It learns from the assistant's turns only.
# The sample data is 96 sums, written by a script, that teach one way of answering: put your own in its place.
#
#   torchrun --nproc-per-node 2 -m stretto.train --config-dir recipes --config-name chat parallel.tp=2
#   python -m stretto.evaluate run_dir=runs/chat
#   python -m stretto.generate run_dir=runs/chat prompt="'How many days are in 40 weeks?'"
#   python -m stretto.export run_dir=runs/chat out=my-model
defaults:
  - train
  - _self_

run_dir: runs/chat
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: recipes/data/chats.jsonl
  valid: recipes/data/held-out.jsonl
  seq_len: 256  # long enough for your longest conversation; the summary says how many were cut
train:
  steps: 16
  global_batch: 2
optim:
  lr: 1e-4
  warmup: 2
  weight_decay: 0
