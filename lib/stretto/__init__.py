"""Tensor-parallel GPT training that hides its collectives behind compute."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stretto.errors import StrettoError
from stretto.runtime.hub import cap_hub_timeouts

if TYPE_CHECKING:
    from stretto import nn
    from stretto.hf import GPT
    from stretto.models.config import GPTConfig

__all__ = ["GPT", "GPTConfig", "StrettoError", "nn"]

cap_hub_timeouts()  # before transformers or datasets reads them


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a command can print its help or a config error without torch.
    if name == "nn":
        return import_module("stretto.nn")
    if name in ("GPT", "GPTConfig"):
        return getattr(import_module("stretto.hf" if name == "GPT" else "stretto.models.config"), name)
    raise AttributeError(f"module 'stretto' has no attribute {name!r}")
