"""Where a run stands, and what its checkpoints carry so that a resume goes on in the same way."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from stretto.comm.mesh import on_first_rank
from stretto.config import TrainConfig
from stretto.data import Rows
from stretto.planning.length import Length, with_length
from stretto.runtime.progress import announce
from stretto.training import going_back
from stretto.training.checkpoint import Checkpoints, Notes, retention
from stretto.training.engines import Engine
from stretto.training.health import PATIENCE, Diverged, Health
from stretto.training.optim import Rewarm, decay_start


@dataclass
class Course:
    config: TrainConfig  # with a number for each key that has a derived default
    checkpoints: Checkpoints
    info: dict[str, Any]
    length: Length
    rewarm: Rewarm
    health: Health
    best_loss: float  # of the kept checkpoints, on today's validation data
    unvalidated: dict[str, float] | None  # the last step's metrics, if a signal cut its validation short
    went_back: bool

    @classmethod
    def open(
        cls,
        config: TrainConfig,
        checkpoints: Checkpoints,
        info: dict[str, Any],
        stored: dict[str, Any] | None,
        rows: Rows,
        valid: Rows | None,
    ) -> "Course":
        """`info` describes the run as this job would begin it, and `stored` as its newest checkpoint does."""
        went_back = going_back.go_back(config, checkpoints, stored)
        saved, mesh = checkpoints.latest(), checkpoints.mesh
        done, stored = (saved.step, saved.info) if saved else (0, stored)
        length = Length.of(config, len(rows), done, stored)
        settled = with_length(config, length.steps, len(valid) if valid else 0, stored)
        rewarm, health, unvalidated = Rewarm(), Health(), None
        if saved:
            rewarm = Rewarm.on_resume(config.optim, length.steps, done, saved.info)
            health = Health(**saved.info.get("health", {"healthy": done - 1}))
            unvalidated = on_first_rank(mesh, lambda: Notes.of(saved.folder).unvalidated) if valid else None
            if not went_back:  # Weights & Biases cannot go back, so there the new branch is a new run
                info = info | {"id": saved.info["id"]}
        info = info | {
            "config": asdict(settled),
            "epochs": length.epochs,
            "rewarm": asdict(rewarm),
            "went_back": going_back.request_of(config),
            "valid": valid.fingerprint if valid else None,
        }
        if saved and "valid" not in saved.info and _names_same_validation_files(saved.info, config):
            on_first_rank(mesh, lambda: retention.name_validation_data(checkpoints.root, info["valid"]))
        best_loss = on_first_rank(mesh, lambda: retention.best_loss(checkpoints.root, info["valid"]))
        return cls(settled, checkpoints, info, length, rewarm, health, best_loss, unvalidated, went_back)

    @property
    def has_work(self) -> bool:
        """After going back there are metrics to forget, even if no step is left."""
        return self.length.done < self.length.steps or self.unvalidated is not None or self.went_back

    def observe(self, step: int, loss: float) -> None:
        """Judge a step's loss. Raises `Diverged` if the run is beyond hope."""
        health, last = self.health, step == self.length.steps
        health.observe(step, loss, self.info["blueprint"]["architecture"]["vocab_size"])
        # No later loss will judge the last step's weights.
        self.checkpoints.retention.healthy = step if last and not health.high else health.healthy
        if health.ruined >= PATIENCE:
            raise self.divergence()
        ends_high = last and (health.high >= 3 or health.ruined)
        if health.ruined <= 1 and (health.high == PATIENCE or ends_high):
            self.checkpoints.wait()
            announce(
                f"Warning: {health.describe()} {going_back.advice(self.checkpoints.root, health.healthy)}"
            )

    def divergence(self) -> Diverged:
        return Diverged(f"The run has diverged. {self.health.describe()}")

    def with_advice(self, error: Diverged) -> Diverged:
        self.checkpoints.wait()  # all ranks are here, so a good save that is in flight can finish
        root, healthy = self.checkpoints.root, self.health.healthy
        advice = on_first_rank(
            self.checkpoints.mesh, lambda: going_back.mark_diverged(self.config, root, healthy)
        )
        return Diverged(f"{error} {advice}")

    def is_before_decay(self, step: int) -> bool:
        """The checkpoint to go back to in order to extend a wsd run."""
        optim, steps = self.config.optim, self.length.steps
        return optim.schedule == "wsd" and step == decay_start(optim, steps) < steps

    def save(self, step: int, engine: Engine, notes: Notes) -> None:
        info = self.info | {"position": self.length.position_after(step), "health": asdict(self.health)}
        self.checkpoints.save(step, engine, info, self._completed(step, notes))

    def amend(self, notes: Notes) -> None:
        """Add a late validation to the checkpoint that the job resumed from."""
        saved = self.checkpoints.latest()
        assert saved is not None
        notes = self._completed(saved.step, notes)
        on_first_rank(self.checkpoints.mesh, lambda: notes.write(saved.folder))

    def _completed(self, step: int, notes: Notes) -> Notes:
        self.unvalidated = notes.unvalidated
        self.best_loss = min(self.best_loss, math.inf if notes.valid_loss is None else notes.valid_loss)
        return replace(notes, valid_data=self.info["valid"], before_decay=self.is_before_decay(step))


def _names_same_validation_files(stored: dict[str, Any], config: TrainConfig) -> bool:
    """They may have moved."""
    before = replace(config.data, valid=stored["config"]["data"]["valid"], valid_fraction=None)
    old, new = ([Path(str(entry)).name for entry in data.entries("valid")] for data in (before, config.data))
    return old == new
