"""Generation, evaluation and validation through a pipeline give what one process gives."""

import random
from dataclasses import replace
from unittest import mock

import pytest

from stretto.models import decoding
from tests.commands.conftest import finished, job, small  # noqa: F401
from tests.models.test_decoding import greedy
from tests.models.test_language_model import DROPPING
from tests.nn.cases import CONFIGS, build
from tests.pipeline.tools import mesh_of, staged
from tests.ranks import assert_near

MODELS = CONFIGS | {"dropping": DROPPING}


def generates_as_one_process(_, layout, name, slices, per_rank, seed, **options):
    mesh, config, draw = mesh_of(*layout), replace(MODELS[name], layers=3), random.Random(seed)
    model, weights = build(mesh.tp_group, config, **options)
    alone, pipeline = build(None, config, options.get("lora", 0))[0], staged(model, mesh, per_rank, seed)
    lengths = [draw.choice([1, 2, 7, 19]) for _ in range(draw.randint(0, 3))] + [13]
    prompts = [[draw.randrange(config.vocab_size) for _ in range(length)] for length in lengths]
    with mock.patch.object(decoding, "Cache", side_effect=decoding.Cache) as caches:
        made = list(zip(*pipeline.generate(prompts, slices=slices, max_new_tokens=4), strict=True))
    assert [list(row) for row in made] == [greedy(weights, config, prompt, 4) for prompt in prompts]
    assert caches.call_count == 1 and model.decoder.dropout.training
    sampling = {"max_new_tokens": 6, "temperature": 1.5, "top_p": 0.9, "vocab_limit": 20, "seed": seed}
    sampling["stop_ids"] = set(range(5))
    assert list(pipeline.generate(prompts, slices=slices, **sampling)) == list(
        alone.generate(prompts, **sampling)
    )


@pytest.mark.parametrize("seed", range(15))
def test_generation_gives_the_tokens_of_one_process(ranks, seed):
    draw, name = random.Random(seed), sorted(MODELS)[seed % 5]
    layout = [(4, 1), (2, 2), (2, 1)][seed % 3]
    per_rank = 2 if MODELS[name].tied else draw.randint(1, 3)
    slices, lora = draw.choice([1, 2, 5, 50]), draw.choice([0, 2])
    ranks.run(4, generates_as_one_process, layout, name, slices, per_rank, seed, lora=lora)


def test_a_run_validates_and_samples_as_one_process_does(job):  # noqa: F811
    keys = ["train.steps=2", "log.sample_tokens=12", "train.micro_batch=1"]
    outputs = [job("one", *keys), job("staged", *keys, "parallel.pp=2", world=4)]
    expected, found = (output.partition("Sample:")[2] for output in outputs)
    assert expected and found == expected
    assert_near(*(job.metrics(name)[-1]["valid_loss"] for name in ("staged", "one")), 1e-5)
