defaults:
  - evaluate_keys
  - _self_
