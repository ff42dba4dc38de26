"""A job's model and data, with the values that its run began with, if it resumes one."""

from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from stretto.config import TrainConfig
from stretto.data import Rows, Tokenizer, prepare
from stretto.planning.blueprint import Blueprint, position_limit, tokenizer_of
from stretto.training import run_folder

FINE_TUNING_RATE = 5e-5
LORA_RATE = 5e-4  # its update starts at zero, and needs about ten times the rate of all weights


class Inputs:
    """Data is read when it is first needed, so that a mistake in another key is reported at once."""

    def __init__(self, config: TrainConfig, stored: dict[str, Any] | None, today: date | None = None) -> None:
        """`stored` is the info of one of the run's checkpoints, and `today` the date that templates see."""
        if config.optim.lr is None:
            default = LORA_RATE if config.lora.rank else FINE_TUNING_RATE
            lr = stored["config"]["optim"]["lr"] if stored else default
            config = replace(config, optim=replace(config.optim, lr=lr))
        self.config, self.stored, self.today = config, stored, today
        self._stored_blueprint = Blueprint.from_json(stored["blueprint"]) if stored else None
        self.tokenizer: Tokenizer = tokenizer_of(config, self._stored_blueprint)
        self._rows: Rows | None = None
        if stored and config.data.seq_len is None:
            self.set_seq_len(stored["fixed"]["data.seq_len"])

    def set_seq_len(self, seq_len: int) -> None:
        self.config = replace(self.config, data=replace(self.config.data, seq_len=seq_len))

    def blueprint(self) -> Blueprint:
        """From here on, `config.data.seq_len` is a number."""
        if self.config.data.seq_len is None:
            self.set_seq_len(self.rows().seq_len)
        blueprint = Blueprint.of(self.config, self.tokenizer, self._stored_blueprint)
        if self.stored:
            run_folder.check_same_keys(
                self.config.run_dir, self.stored, run_folder.fixed_keys(self.config, blueprint)
            )
        return blueprint

    def rows(self) -> Rows:
        if self._rows is None:
            self._rows = self._prepare("train", self._origin())
        assert self._rows is not None
        return self._rows

    def valid(self) -> Rows | None:
        return self._prepare("valid", self.rows().origin)

    def _prepare(self, split: str, origin: dict[str, Any] | None) -> Rows | None:
        limit = position_limit(self.config.model)
        return prepare(self.config.data, self.tokenizer, split, limit=limit, origin=origin, today=self.today)

    def _origin(self) -> dict[str, Any] | None:
        if self.stored is None or "origin" in self.stored:
            return self.stored and self.stored["origin"]
        # Format 1 has only the fingerprint. The tokenizer was saved when the run began.
        began = Path(self.config.run_dir, run_folder.TOKENIZER)
        return {"fingerprint": self.stored["data"]} | (
            {"time": began.stat().st_mtime} if began.exists() else {}
        )
