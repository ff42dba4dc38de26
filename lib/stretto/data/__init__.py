"""From data files to micro-batches: read, tokenise once, pack into rows, deal the rows to replicas."""

from stretto.data.config import DataConfig, Texts
from stretto.data.preparation.prepare import prepare
from stretto.data.store.loader import Batch, Loader, StepBatches, split_into_micro_batches, validation_batches
from stretto.data.store.rows import Rows
from stretto.data.tokens.loading import load_tokenizer
from stretto.data.tokens.tokenizer import Tokenizer

__all__ = [
    "Batch",
    "DataConfig",
    "Loader",
    "Rows",
    "StepBatches",
    "Texts",
    "Tokenizer",
    "load_tokenizer",
    "prepare",
    "split_into_micro_batches",
    "validation_batches",
]
