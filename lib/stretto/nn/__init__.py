"""Tensor-parallel layers, blocks and decoders.

Shapes in this package: `tokens` counts a slice's packed tokens, and `local` marks a dimension that
is split over the ranks. Layers take `device=` and `dtype=` as torch's do.
"""

from stretto.comm import Partial
from stretto.nn.blocks import DecoderBlock, DecoderBlockBase, DecoderBlockJ
from stretto.nn.config import GPTConfig, RopeScaling
from stretto.nn.decoder import ContextDecoder, ParallelContextDecoder
from stretto.nn.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from stretto.nn.model import LanguageModel, add_lora, build_block
from stretto.nn.norm import LayerNorm, RMSNorm
from stretto.nn.rotary import Rotary
from stretto.nn.sharding import Fill, Shard, shards
from stretto.nn.state import clip_grad_norm_, full_state_dict, initializer, load_full_state_dict, materialize
from stretto.nn.sublayers import Attention, FeedForward
from stretto.nn.vocabulary import VocabParallelEmbedding, VocabParallelHead
from stretto.overlap import Context, Packing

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
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "add_lora",
    "build_block",
    "clip_grad_norm_",
    "full_state_dict",
    "initializer",
    "load_full_state_dict",
    "materialize",
    "shards",
]
