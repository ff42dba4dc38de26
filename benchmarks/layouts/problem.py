"""A case's weights and data, the same on every rank and for every contender."""

import json
from pathlib import Path

import torch

from benchmarks.layouts.cases import Case
from stretto.nn import LanguageModel, initializer, materialize
from stretto.nn.vocabulary import IGNORED

SEED = 0
IDS = 256  # as many as Stretto's default tokenizer knows; the head and the embedding are whole all the same


class Problem:
    """`ids` and `targets` are [rows, seq_len]. Each row is one document, and every step trains on all.

    `weights` are those that `stretto.train` starts from, whole and under its names.
    """

    def __init__(self, case: Case) -> None:
        self.case, self.config = case, case.config
        self.ids = torch.randint(
            IDS, (case.rows, case.seq_len), generator=torch.Generator().manual_seed(SEED)
        )
        self.targets = self.ids.roll(-1, 1)
        self.targets[:, -1] = IGNORED
        self.count = case.rows * (case.seq_len - 1)
        model = LanguageModel(self.config, device="meta")
        materialize(model, initializer(model, SEED), "cpu")
        self.weights = dict(model.state_dict())

    def write_rows(self, path: Path) -> None:
        path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in self.ids.tolist()))
