"""The families' benchmark gives Stretto the model that transformers gets, in its real proportions."""

import pytest

from benchmarks.families.models import MODELS
from stretto.cli.compose import Composer
from stretto.config import TrainConfig
from stretto.models.config import GPTConfig


@pytest.mark.parametrize("name", ["gemma4", "ministral3"])
def test_the_command_line_describes_the_model_of_the_config_json(name):
    case = MODELS[name].case("cpu")
    assert GPTConfig.from_dict(Composer(TrainConfig).load(case.overrides).model.given()) == case.config


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_cpu_gets_an_eighth_of_each_width(model):
    real, small = (model.case(device).config for device in ("cuda", "cpu"))
    assert (real.hidden_size, real.ffn_size) == (8 * small.hidden_size, 8 * small.ffn_size)
    assert real.heads * real.head_size == 8 * small.heads * small.head_size
    assert len(set(real.all_layers())) == len(set(small.all_layers()))
