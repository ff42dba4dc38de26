defaults:
  - export_keys
  - _self_
