"""Every numeric key, present or future, refuses values that no job can mean."""

import dataclasses
import math
import re
import typing

import numpy as np
import pytest

from stretto import generate, train
from stretto.errors import StrettoError
from stretto.models.config import GPTConfig, RopeScaling
from stretto.runtime.options import LARGEST_SEED
from tests.commands.manual import COMMANDS

ABSURD = [math.nan, math.inf, -math.inf, -1, 10**20, 1e20, 1e-45]
SHAPE = {"vocab_size": 8, "hidden_size": 8, "layers": 1, "heads": 2}


def leaves(hint):
    return [leaf for each in typing.get_args(hint) for leaf in leaves(each)] or [hint]


def numeric_keys(schema, prefix=""):
    """Each key that takes numbers, and whether it takes them as a list."""
    for name, hint in typing.get_type_hints(schema).items():
        if dataclasses.is_dataclass(hint):
            yield from numeric_keys(hint, f"{prefix}{name}.")
        elif {int, float} & set(leaves(hint)):
            yield prefix + name, "list" in str(hint)


def with_value(config, key, value):
    name, _, rest = key.partition(".")
    value = with_value(getattr(config, name), rest, value) if rest else value
    return dataclasses.replace(config, **{name: value})


@pytest.mark.parametrize(
    "config",
    [*(command.schema() for command in COMMANDS), GPTConfig(**SHAPE), RopeScaling(8.0, 1.0, 4.0, 64)],
    ids=lambda config: type(config).__name__,
)
def test_every_numeric_key_refuses_absurd_values_by_name(config):
    found = list(numeric_keys(type(config)))
    assert found
    for key, is_list in found:
        for value in ABSURD:
            with pytest.raises(StrettoError, match=re.escape(key)):
                with_value(config, key, [value, value] if is_list else value)
                pytest.fail(f"{key}={value} was accepted")


@pytest.mark.parametrize(
    ("command", "override", "message"),
    [
        (train.command, "model.init_std=-1", "model.init_std=-1.0 is not valid. Set it to 0 or more"),
        (train.command, "model.norm_eps=inf", "model.norm_eps=inf is not valid. Set it to 1000 or less"),
        (train.command, "model.hidden_size=1e20", "model.hidden_size"),
        (train.command, f"model.layers={10**9}", "model.layers=1000000000 is not valid. Set it to 10,000 or"),
        (train.command, "optim.clip=nan", "optim.clip=nan"),
        (
            generate.command,
            "temperature=1e-45",
            "temperature=1e-45 is not valid. Set it to 1e-30 or more, or to 0",
        ),
    ],
)
def test_they_are_refused_on_the_command_line(command, override, message):
    with pytest.raises(StrettoError, match=message):
        command.configs([override, *["prompt=a"] * (command is generate.command)])


@pytest.mark.parametrize("value", [2.5, True, "2"])
def test_a_size_is_a_whole_number(value):
    with pytest.raises(StrettoError, match=r"layers=.* a whole number"):
        GPTConfig(**SHAPE | {"layers": value})


def test_unusual_values_that_make_sense_are_taken():
    model = GPTConfig(**SHAPE | {"layers": np.int64(126)}, rope_base=45e9, init_std=0, max_positions=10**7)
    assert model.layers == 126
    assert generate.command.configs(["prompt=a", f"seed={LARGEST_SEED}"])[0].seed == LARGEST_SEED
    assert train.command.configs([f"train.seed={LARGEST_SEED}", "optim.eps=1e-30"])[0].optim.eps == 1e-30
