"""Composes configs with Hydra, and turns them into the dataclasses of `stretto.config`."""

import difflib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)
from yaml import YAMLError

from stretto.cli.help import keys
from stretto.cli.text import as_typed, escaped
from stretto.config import SETTINGS, EvaluateConfig, TrainConfig
from stretto.data import DataConfig
from stretto.errors import StrettoError

PACKAGED = "stretto.configs"
FOLDERS = ("run_dir", "model.pretrained", "data.tokenizer")


@dataclass
class Composer:
    schema: type
    name: str | None = None  # of the config to start from, in place of the packaged one
    folder: str | None = None  # the user's configs, which come before the packaged ones

    def load(self, overrides: Sequence[str]) -> Any:
        """The typed config. Two kinds of default depend on what was asked for, and take a second pass."""
        with self._explaining():
            overrides = self._as_typed(overrides)
            config, preset = self._compose(self.schema(), overrides)
            chosen = any(override.startswith("model=") for override in overrides)
            if self.schema is TrainConfig and config.model.pretrained and preset == "tiny" and not chosen:
                config, _ = self._compose(TrainConfig(), ["model=pretrained", *overrides])
            if self.schema is EvaluateConfig and config.run_dir:
                config, _ = self._compose(EvaluateConfig(data=_data_of(config.run_dir)), overrides)
            return OmegaConf.to_object(config)

    def sweep(self, overrides: Sequence[str]) -> list[Any]:
        """A config for each combination of values. Runs that would share a folder each get one inside it."""
        with self._explaining():
            parsed = OverridesParser.create().parse_overrides(self._as_typed(overrides))
            swept = [
                [f"{axis.get_key_element()}={value}" for value in axis.sweep_string_iterator()]
                for axis in parsed
                if axis.is_sweep_override()
            ]
        fixed = [text for text, axis in zip(overrides, parsed, strict=True) if not axis.is_sweep_override()]
        points = list(itertools.product(*swept))
        configs = [self.load([*fixed, *point]) for point in points]
        if self.schema is TrainConfig and len({config.run_dir for config in configs}) < len(configs):
            for config, point in zip(configs, points, strict=True):
                config.run_dir = str(Path(config.run_dir, "_".join(point).replace("/", "-")))
        return configs

    @staticmethod
    def to_yaml(config: Any) -> str:
        return OmegaConf.to_yaml(escaped(asdict(config)))

    def _as_typed(self, overrides: Sequence[str]) -> list[str]:
        texts = tuple(f"{key.name}=" for key in keys(self.schema) if key.is_text)
        return [as_typed(each) if each.lstrip("+").startswith(texts) else each for each in overrides]

    def _compose(self, defaults: Any, overrides: Sequence[str]) -> tuple[Any, str | None]:
        """The config, and the name of its model preset."""
        command = self.schema.__name__.removesuffix("Config").lower()
        ConfigStore.instance().store(f"{command}_keys", defaults)
        if self.folder is None:
            search: Any = initialize_config_module(PACKAGED, version_base="1.3")
        else:
            search = initialize_config_dir(str(Path(self.folder).resolve()), version_base="1.3")
            overrides = [f"hydra.searchpath=[pkg://{PACKAGED}]", *overrides]
        with search:
            composed = compose(self.name or command, list(overrides), return_hydra_config=True)
        own = OmegaConf.masked_copy(composed, [key for key in map(str, composed) if key != "hydra"])
        # Merged once more, as plain values, because `+key=1` slips past the schema.
        plain = OmegaConf.create(OmegaConf.to_container(own))
        merged: DictConfig = OmegaConf.merge(OmegaConf.structured(defaults), plain)  # type: ignore[assignment]
        for key in FOLDERS:  # a shell expands ~ after few of them, and nothing does in a file
            if (folder := OmegaConf.select(merged, key)) and folder.startswith("~/"):
                OmegaConf.update(merged, key, escaped(str(Path(folder).expanduser())))
        return merged, composed.hydra.runtime.choices.get("model")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise StrettoError(self._explain(error)) from None

    def _explain(self, error: BaseException) -> str:
        cause = error
        while not isinstance(cause, OmegaConfBaseException) and cause.__context__:
            cause = cause.__context__
        first, known = str(error).partition("\n")[0], {key.name: key for key in keys(self.schema)}
        if isinstance(cause, OmegaConfBaseException):
            return _explain_key(cause, first, known)
        if isinstance(error, OverrideParseException) or "Ambiguous value" in first:
            return (
                f"{_override(error)} cannot be read. Write KEY=VALUE; quote text twice, as KEY=\"'a, b'\"; "
                "write a list as KEY=[a,b]; or add --multirun to run each value."
            )
        if isinstance(error, MissingConfigException) and error.options:
            return f"There is no {error.missing_cfg_file}. Choose one of {', '.join(error.options)}."
        if isinstance(error, MissingConfigException):
            return f"{first.partition('. ')[0].rstrip('.')}. Check --config-dir and --config-name."
        return str(error)


def _override(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return error.override
    return str(error).partition("'")[2].partition("'\n")[0]


def _explain_key(error: OmegaConfBaseException, context: str, known: dict[str, Any]) -> str:
    name = str(error.full_key)
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        typed = re.match(r"Could not override '(.*)'", context)
        name = typed[1] if typed else name
        if name.startswith("model.args."):
            return f"{name} is new to the config, so write it as +{name}=VALUE."
        same_ending = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
        near = same_ending or difflib.get_close_matches(name, known, 1)
        return f"There is no key {name}. " + (
            f"Did you mean {near[0]}?" if near else "--help lists the keys."
        )
    meaning = known[name].explanation if name in known else ""
    subject = f"{name} ({meaning})" if meaning else name
    if isinstance(error, MissingMandatoryValue):
        return f"Give a value for {subject}."
    return f"{str(error).splitlines()[0].rstrip('.')}. Correct {subject}."


def _data_of(run_dir: str) -> DataConfig:
    """A run's data settings, so that it is evaluated as it was validated."""
    path = Path(run_dir, SETTINGS)
    if not path.exists():
        return DataConfig()
    return DataConfig(**escaped(json.loads(path.read_bytes())["data"]) | {"tokenizer": None})
