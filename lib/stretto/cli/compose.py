"""Hydra's config loader, with Stretto's schemas and the defaults that depend on what was asked for."""

import copy
import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobRuntime, setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from stretto.cli.folders import at_home, expose, place
from stretto.cli.mistakes import explained
from stretto.cli.text import as_typed, escaped
from stretto.config import SETTINGS, EvaluateConfig, TrainConfig
from stretto.data import DataConfig
from stretto.errors import StrettoError

FOLDERS = ("run_dir", "model.pretrained", "data.tokenizer")
# Keys that say one thing in two ways. The one on the command line clears the other.
ALTERNATIVES = (("train.steps", "train.epochs"), ("data.valid", "data.valid_fraction"))


class Composer(ConfigLoaderImpl):
    """`name` is the config to start from. The user's `folders` are searched before the packaged configs."""

    def __init__(self, schema: type, name: str | None = None, *folders: str) -> None:
        search_path = create_config_search_path(None)
        search_path.prepend("main", "pkg://stretto.configs")  # before Hydra's own, to replace hydra/output
        for folder in reversed(folders):
            search_path.prepend("command-line", _source(at_home(folder)))
        super().__init__(search_path)
        self.schema, self.trains = schema, issubclass(schema, TrainConfig)
        self.packaged = "train" if self.trains else schema.__name__.removesuffix("Config").lower()
        self.name = name or self.packaged
        self.now = datetime.now()  # one moment for every ${now:} of every job
        self._cached = cache(self._with_defaults)  # composing is slow, and each job is loaded several times
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", self.packaged)

    def load(self, overrides: Sequence[str]) -> Any:
        """The typed config of one job, from overrides as a user types them."""
        with explained(self.schema):
            return self.typed(self.compose(as_typed(overrides, self.schema)))

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        OmegaConf.register_new_resolver("now", lambda pattern: self.now.strftime(pattern), replace=True)
        config = expose(copy.deepcopy(self._cached(tuple(overrides), mode)))
        for key in FOLDERS:
            if str(folder := _peek(config, key)).startswith("~/"):
                OmegaConf.update(config, key, escaped(at_home(folder)))
        return config

    def load_configuration(  # type: ignore[override]
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, **_: Any
    ) -> DictConfig:
        """What Hydra calls for a config to print."""
        config = self.compose(overrides, run_mode)
        place(config, self.trains, "run_dir" in keys_of(overrides))
        return config

    @staticmethod
    def typed(config: DictConfig) -> Any:
        """The dataclass for a composed config, with its values checked."""
        with open_dict(own := copy.deepcopy(config)):
            own.pop("hydra", None)
        return OmegaConf.to_object(own)

    def _with_defaults(self, overrides: Sequence[str], mode: RunMode) -> DictConfig:
        """Two kinds of default depend on what was asked for, and take a second pass."""
        config, given = self._merge(self.schema(), overrides, mode), keys_of(overrides)
        hydra = config.hydra
        if hydra.runtime.choices.get("model") == "tiny" and "model" not in given:
            if _peek(config, "model.pretrained"):
                config = self._merge(self.schema(), ["model=pretrained", *overrides], mode)
                config.hydra.overrides = hydra.overrides
                config.hydra.job.override_dirname = hydra.job.override_dirname
        elif self.schema is EvaluateConfig and (run_dir := _peek(config, "run_dir")):
            data = _data_of(at_home(run_dir))
            if any(_peek(config, key) for key in ("data.valid", "data.valid_fraction")):
                data = replace(data, valid=None, valid_fraction=None)
            config = self._merge(EvaluateConfig(data=data), overrides, mode)
        for pair in ALTERNATIVES:
            for key, other in (pair, pair[::-1]):
                if key in given and other not in given and _peek(config, key) and _peek(config, other):
                    OmegaConf.update(config, other, None)
        return config

    def _merge(self, defaults: Any, overrides: Sequence[str], mode: RunMode) -> DictConfig:
        ConfigStore.instance().store(f"{self.packaged}_keys", defaults)
        composed = super().load_configuration(self.name, list(overrides), mode)
        # Merged once more, as plain values, because `+key=1` slips past the schema.
        plain: Any = OmegaConf.to_container(composed)
        del plain["hydra"]
        config: Any = OmegaConf.merge(OmegaConf.structured(defaults), plain)
        OmegaConf.set_struct(config, True)
        with open_dict(config):
            config.hydra = composed.hydra
        return expose(config)


def keys_of(overrides: Sequence[str]) -> set[str]:
    return {override.partition("=")[0].lstrip("+") for override in overrides}


def _peek(config: DictConfig, key: str) -> Any:
    """A key's value, or None if it cannot be resolved yet."""
    return OmegaConf.select(config, key, throw_on_resolution_failure=False)


def _source(folder: str) -> str:
    if not (folder.startswith("pkg://") or Path(folder).is_dir()):
        raise StrettoError(f"There is no folder {folder}. Check --config-dir and --config-path.")
    return folder if folder.startswith("pkg://") else f"file://{Path(folder).resolve()}"


def _data_of(run_dir: str) -> DataConfig:
    """A run's data settings, so that it is evaluated as it was validated."""
    path = Path(run_dir, SETTINGS)
    if not path.is_file():
        return DataConfig()
    try:
        return DataConfig(**escaped(json.loads(path.read_bytes())["data"]) | {"tokenizer": None})
    except (ValueError, KeyError, TypeError) as error:
        raise StrettoError(f"{path} does not hold a run's settings ({error!r}). Check run_dir.") from None
