"""Low-rank updates for the linear layers of any model that is made of Stretto's blocks."""

from torch import nn

from stretto.errors import StrettoError
from stretto.nn.blocks import DecoderBlockBase
from stretto.nn.linear import parallel_linears


def add_lora(model: nn.Module, rank: int, alpha: float) -> None:
    """Freeze `model`, and give each parallel linear layer in its blocks a trainable low-rank update."""
    blocks = nn.ModuleList(module for module in model.modules() if isinstance(module, DecoderBlockBase))
    layers = parallel_linears([blocks])
    if not layers or rank < 1 or not alpha > 0 or any(layer.lora_scale for layer in layers):
        raise StrettoError(
            "LoRA needs a positive rank and alpha, and a model with Stretto's blocks and no LoRA yet."
        )
    model.requires_grad_(False)
    for layer in layers:
        layer.add_lora(rank, alpha)
