"""A finished model, from a run's checkpoint or from Hugging Face files."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch.distributed import ProcessGroup

from stretto.config import TrainedModelConfig
from stretto.data import Tokenizer, load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import Pretrained
from stretto.planning.blueprint import Blueprint
from stretto.runtime.progress import is_first_rank
from stretto.training.checkpoint import Notes, Saved, read_weights
from stretto.training.run_folder import BASE, TOKENIZER

log = logging.getLogger(__name__)


@dataclass
class Trained:
    blueprint: Blueprint
    weights: Saved | Pretrained
    tokenizer_source: Path | str
    metadata: Path  # where a pretrained model's config files are, if it had any

    @classmethod
    def open(cls, config: TrainedModelConfig, group: ProcessGroup | None = None) -> "Trained":
        """If all ranks of a `group` call this, they share the checking of a checkpoint's files."""
        run_dir, pretrained = config.run_dir, config.model.pretrained
        if run_dir and not pretrained:
            saved, folder = read_weights(run_dir, config.step, group), Path(run_dir)
            if Notes.of(saved.folder).diverged and is_first_rank():
                log.warning(f"The run had diverged by step {saved.step}. Set step to an earlier one.")
            blueprint = Blueprint.from_json(saved.info["blueprint"])
            return cls(blueprint, saved, folder / TOKENIZER, folder / BASE)
        if pretrained and not run_dir:
            if config.step != "latest":
                raise StrettoError(
                    f"step={config.step} chooses a run's checkpoint. Remove it, or set run_dir."
                )
            base = Pretrained(pretrained)
            return cls(Blueprint(base.config, pretrained), base, base.tokenizer_source, base.folder)
        raise StrettoError("Name one model: either run_dir=FOLDER or model.pretrained=ID_OR_FOLDER.")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.suited(load_tokenizer(self.tokenizer_source))

    def suited(self, tokenizer: Tokenizer) -> Tokenizer:
        """With the BOS token, if a pretrained model needs one. The tokenizer of a run has it already."""
        if isinstance(self.weights, Pretrained) and self.weights.family.needs_bos:
            tokenizer.require_start()
        return tokenizer
