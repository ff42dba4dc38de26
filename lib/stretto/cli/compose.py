"""Hydra's config loader, with Stretto's schemas and the defaults that depend on what was asked for."""

import copy
import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from stretto.cli.folders import RUN, SWEEP, Folders, at_home
from stretto.cli.help import keys
from stretto.cli.layers import Layered, current, flattened
from stretto.cli.mistakes import explained
from stretto.cli.text import as_typed, escaped
from stretto.config import SETTINGS, EvaluateConfig, TrainConfig
from stretto.data import DataConfig
from stretto.errors import StrettoError

PACKAGED = "pkg://stretto.configs"
FOLDERS = ("run_dir", "model.pretrained", "data.tokenizer")


class Composer(ConfigLoaderImpl):
    """`name` is the config to start from. The user's `folders` are searched before the packaged configs."""

    def __init__(self, schema: type, name: str | None = None, *folders: str, job: str | None = None) -> None:
        version.setbase("1.3")
        super().__init__(_search_path(folders))
        self.schema, self.trains = schema, issubclass(schema, TrainConfig)
        self.packaged = "train" if self.trains else schema.__name__.removesuffix("Config").lower()
        self.name = name or self.packaged
        self.hydra = Hydra(job or self.packaged, self)
        self.now, self.used_now = datetime.now(), False  # one moment for every ${now:} of every job
        self._layers: list[dict[str, Any]] = []

    def load(self, overrides: Sequence[str]) -> Any:
        """The typed config of one job, from overrides as a user types them."""
        with explained(self.schema):
            return self.typed(self.load_configuration(self.name, self.as_typed(overrides), RunMode.RUN))

    def as_typed(self, overrides: Sequence[str]) -> list[str]:
        texts = tuple(f"{key.name}=" for key in keys(self.schema) if key.is_text)

        def is_text(override: str) -> bool:
            # Hydra's users quote the interpolations in its own keys.
            hydras = () if "${" in override else (f"{RUN}=", f"{SWEEP}=")
            return override.lstrip("+").startswith((*texts, *hydras))

        return [as_typed(each) if is_text(each) else each for each in overrides]

    def typed(self, config: DictConfig) -> Any:
        """The dataclass for a config that `compose` made, with its values checked."""
        self._fix_time()
        own = copy.deepcopy(config)
        if "hydra" not in config:  # as Hydra hands it to a job
            return OmegaConf.to_object(own)
        with open_dict(own):
            del own["hydra"]
        with current(config):
            return OmegaConf.to_object(own)

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *_: Any, **__: Any
    ) -> DictConfig:
        """What Hydra calls for a config to print."""
        job = self.compose(overrides, run_mode)
        Folders.of(job, self.trains).apply(job)
        return job.config

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> Layered:
        """Two kinds of default depend on what was asked for, and take a second pass."""
        self._fix_time()
        job = self._compose(self.schema(), overrides, mode)
        hydra = job.config.hydra
        if self.trains and job.written("model.pretrained") and hydra.runtime.choices.get("model") == "tiny":
            if "model" not in job.layers[-1] and self._select(job, "model.pretrained"):
                job = self._compose(self.schema(), ["model=pretrained", *overrides], mode)
                job.config.hydra.overrides = hydra.overrides
                job.config.hydra.job.override_dirname = hydra.job.override_dirname
        elif self.schema is EvaluateConfig and (run_dir := self._select(job, "run_dir")):
            job = self._compose(EvaluateConfig(data=_data_of(at_home(run_dir))), overrides, mode)
        for key in FOLDERS:
            if job.written(key) and str(folder := self._select(job, key)).startswith("~/"):
                OmegaConf.update(job.config, key, escaped(at_home(folder)))
        job.settle_rivals()
        return job

    def _compose(self, defaults: Any, overrides: Sequence[str], mode: RunMode) -> Layered:
        ConfigStore.instance().store(f"{self.packaged}_keys", defaults)
        self._layers = []
        composed = super().load_configuration(self.name, list(overrides), mode)
        typed: dict[str, Any] = {}
        for override in OverridesParser.create().parse_overrides(list(overrides)):
            if not (override.is_sweep_override() or override.is_delete()):
                typed |= flattened(override.value(), override.key_or_group)
        # Merged once more, as plain values, because `+key=1` slips past the schema.
        plain: Any = OmegaConf.to_container(composed)
        del plain["hydra"]
        config: Any = OmegaConf.merge(OmegaConf.structured(defaults), plain)
        OmegaConf.set_struct(config, True)
        with open_dict(config):
            config.hydra = composed.hydra
        return Layered(config, [*self._layers, typed])

    def _load_single_config(self, default: Any, repo: Any) -> ConfigResult:
        """Hydra calls this for each file, in the order in which it merges them."""
        loaded = super()._load_single_config(default, repo)
        if loaded.provider != "hydra" and default.config_path != f"{self.packaged}_keys":
            self._layers.append(flattened(OmegaConf.to_container(loaded.config)))
        return loaded

    def _select(self, job: Layered, key: str) -> Any:
        with current(job.config):
            return OmegaConf.select(job.config, key, throw_on_resolution_failure=False)

    def _fix_time(self) -> None:
        def now(pattern: str) -> str:
            self.used_now = True
            return self.now.strftime(pattern)

        OmegaConf.register_new_resolver("now", now, use_cache=True, replace=True)


def _search_path(folders: Sequence[str]) -> ConfigSearchPath:
    path = create_config_search_path(PACKAGED)
    for folder in map(at_home, folders):
        if not folder.startswith("pkg://"):
            if not Path(folder).is_dir():
                raise StrettoError(f"There is no folder {folder}. Check --config-dir and --config-path.")
            folder = f"file://{Path(folder).resolve()}"
        path.prepend("command-line", folder, anchor=SearchPathQuery(provider="main"))
    return path


def _data_of(run_dir: str) -> DataConfig:
    """A run's data settings, so that it is evaluated as it was validated."""
    path = Path(run_dir, SETTINGS)
    if not path.is_file():
        return DataConfig()
    try:
        return DataConfig(**escaped(json.loads(path.read_bytes())["data"]) | {"tokenizer": None})
    except (ValueError, KeyError, TypeError) as error:
        raise StrettoError(f"{path} does not hold a run's settings ({error!r}). Check run_dir.") from None
