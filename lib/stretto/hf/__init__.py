"""Hugging Face models in and out, without importing transformers."""

from stretto.hf.model import GPT
from stretto.hf.pretrained import Pretrained
from stretto.hf.writer import export

__all__ = ["GPT", "Pretrained", "export"]
