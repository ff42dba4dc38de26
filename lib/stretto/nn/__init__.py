"""Tensor-parallel layers, blocks and decoders.

Shapes in this package: `tokens` counts a slice's packed tokens, and `local` marks a dimension that
is split over the ranks. Layers take `device=` and `dtype=` as torch's do.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stretto.comm import Partial
from stretto.nn.attention_variants import GatedAttention, SharedKeysAttention, WholeNormAttention
from stretto.nn.blocks import DecoderBlock, DecoderBlockBase, DecoderBlockJ
from stretto.nn.decoder import ContextDecoder, ParallelContextDecoder
from stretto.nn.delta_net import GatedDeltaNet
from stretto.nn.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from stretto.nn.lora import add_lora
from stretto.nn.norm import LayerNorm, RMSNorm
from stretto.nn.rotary import Rotary
from stretto.nn.sharding import Fill, Shard, shards
from stretto.nn.state import clip_grad_norm_, full_state_dict, initializer, load_full_state_dict, materialize
from stretto.nn.sublayers import Attention, FeedForward
from stretto.nn.vocabulary import VocabParallelEmbedding, VocabParallelHead
from stretto.overlap import Context, Packing

if TYPE_CHECKING:
    from stretto.models.building import build_block
    from stretto.models.config import GPTConfig, RopeScaling
    from stretto.models.language_model import LanguageModel

__all__ = [
    "Attention",
    "ColumnParallelLinear",
    "Context",
    "ContextDecoder",
    "DecoderBlock",
    "DecoderBlockBase",
    "DecoderBlockJ",
    "FeedForward",
    "Fill",
    "GPTConfig",
    "GatedAttention",
    "GatedDeltaNet",
    "LanguageModel",
    "LayerNorm",
    "Packing",
    "ParallelContextDecoder",
    "Partial",
    "QKVParallelLinear",
    "RMSNorm",
    "RopeScaling",
    "Rotary",
    "RowParallelLinear",
    "Shard",
    "SharedKeysAttention",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "WholeNormAttention",
    "add_lora",
    "build_block",
    "clip_grad_norm_",
    "full_state_dict",
    "initializer",
    "load_full_state_dict",
    "materialize",
    "shards",
]


def __getattr__(name: str) -> Any:
    # Users find all that they build models from here. These four are made of the layers, a floor above.
    if name in ("GPTConfig", "RopeScaling"):
        return getattr(import_module("stretto.models.config"), name)
    if name in ("LanguageModel", "build_block"):
        return getattr(import_module("stretto.models.language_model"), name)
    raise AttributeError(f"module 'stretto.nn' has no attribute {name!r}")
