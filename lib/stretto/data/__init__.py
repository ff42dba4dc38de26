"""From data files to micro-batches: read, tokenise once, pack into rows, deal the rows to replicas."""

from stretto.data.config import DataConfig, Texts
from stretto.data.loader import Batch, Loader, StepBatches, split_into_micro_batches, validation_batches
from stretto.data.preparation import prepare
from stretto.data.rows import Rows
from stretto.data.tokenizer import Tokenizer
from stretto.data.tokenizer_loading import load_tokenizer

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
