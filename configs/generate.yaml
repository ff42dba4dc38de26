defaults:
  - generate_keys
  - _self_
