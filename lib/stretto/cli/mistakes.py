"""Says in one line what Hydra or OmegaConf found wrong, and what to write instead."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)
from yaml import YAMLError

from stretto.cli.help import keys
from stretto.errors import StrettoError


@contextmanager
def explained(schema: type) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise StrettoError(_explain(error, schema)) from None


def _explain(error: BaseException, schema: type) -> str:
    cause = error
    while not isinstance(cause, OmegaConfBaseException) and cause.__context__:
        cause = cause.__context__
    first, known = str(error).partition("\n")[0], {key.name: key for key in keys(schema)}
    if isinstance(cause, OmegaConfBaseException):
        return _explain_key(cause, first, known)
    if isinstance(error, OverrideParseException) or "Ambiguous value" in first:
        return (
            f"{_override(error)} cannot be read. Write KEY=VALUE; quote text twice, as KEY=\"'a, b'\"; "
            "write a list as KEY=[a,b], or with symbols as KEY=\"['<a>','<b>']\"; "
            "or add --multirun to run each value."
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
    if not (name := str(error.full_key or "")):
        return str(error).partition("\n")[0]
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        typed = re.match(r"Could not override '(.*)'", context)
        name = typed[1] if typed else name
        if name.startswith("model.args."):
            return f"{name} is new to the config, so write it as +{name}=VALUE."
        if name.startswith("hydra."):
            return f"There is no key {name}. To add it, write +{name}=VALUE; --cfg hydra lists Hydra's keys."
        same_ending = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
        near = same_ending or difflib.get_close_matches(name, known, 1)
        return f"There is no key {name}. " + (
            f"Did you mean {near[0]}?"
            if near
            else "--help lists the keys, and the groups in your --config-dir."
        )
    meaning = known[name].explanation if name in known else ""
    subject = f"{name} ({meaning})" if meaning else name
    if isinstance(error, MissingMandatoryValue):
        return f"Give a value for {subject}."
    return f"{str(error).splitlines()[0].rstrip('.')}. Correct {subject}."
