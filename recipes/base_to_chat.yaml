# Teach a base model to chat, with LoRA. It borrows a template, and learns the rows of that template's markers.
#
#   python -m stretto.train --config-dir recipes --config-name base_to_chat
#   python -m stretto.generate run_dir=runs/base_to_chat prompt="'How many days are in 40 weeks?'"
#   python -m stretto.export run_dir=runs/base_to_chat out=my-adapter adapter=true
defaults:
  - lora
  - _self_

run_dir: runs/base_to_chat
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
data:
  chat_template: HuggingFaceTB/SmolLM2-135M-Instruct  # or a Jinja file
train:
  steps: 32
