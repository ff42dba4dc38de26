"""Cutting a batch into slices, and taking turns between them."""

from stretto.overlap.slices import Context, Packing, Slice
from stretto.overlap.split import split_batch, split_seq

__all__ = ["Context", "Packing", "Slice", "split_batch", "split_seq"]
