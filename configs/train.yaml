# Keys and defaults come from stretto.config; `python -m stretto.train --help` explains them.
defaults:
  - train_keys
  - model: tiny
  - _self_
