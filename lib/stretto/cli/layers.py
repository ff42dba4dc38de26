"""A composed config, with the order in which its files and its command line set each key."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

# Keys that say one thing in two ways. If different layers set them, the later one counts.
RIVALS = (("train.steps", "train.epochs"), ("data.valid", "data.valid_fraction"))


@dataclass
class Layered:
    config: DictConfig
    layers: list[dict[str, Any]]  # what each file sets, by dotted key, and last the command line

    def layer_of(self, key: str) -> int:
        """The last layer that sets `key`, or -1 if it has its default."""
        return max((index for index, layer in enumerate(self.layers) if key in layer), default=-1)

    def written(self, key: str) -> Any:
        """The value that this layer gives, before interpolation."""
        return self.layers[self.layer_of(key)].get(key)

    def settle_rivals(self) -> None:
        for pair in RIVALS:
            earlier, later = sorted(pair, key=self.layer_of)
            overruled = self.layer_of(earlier) < self.layer_of(later) and self.written(later)
            if overruled and OmegaConf.select(self.config, earlier, throw_on_resolution_failure=False):
                OmegaConf.update(self.config, earlier, None)


def flattened(value: Any, key: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    if not isinstance(value, dict):
        return {key: value}
    parts = (flattened(item, f"{key}.{name}" if key else name) for name, item in value.items())
    return {name: item for part in parts for name, item in part.items()}


@contextmanager
def current(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` read from `config`, as it will once the job runs."""
    previous = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = previous
        OmegaConf.set_readonly(config.hydra, False)
