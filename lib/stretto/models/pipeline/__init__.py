"""A language model whose layers lie on several ranks, or whose rows go through it a slice at a time."""

from stretto.models.pipeline.parts import Part, parts_of, require_apart, why_unstageable
from stretto.models.pipeline.pipeline import Pipeline

__all__ = ["Part", "Pipeline", "parts_of", "require_apart", "why_unstageable"]
