"""Real models, fetched by name."""

import pytest
import torch

from stretto.hf import GPT, Pretrained
from tests.ranks import DEVICE, assert_near

pytestmark = pytest.mark.hub

TEXT = "In a fugue, a stretto brings in the subject again before the previous voice has finished with it."
NEW_TOKENS = 8


def loss_and_continuations(group, name, ids, prompts):
    model = GPT.from_pretrained(name, group=group, device=DEVICE)
    with torch.no_grad():
        loss = model.loss(ids, ids).item()
    return loss, [list(row) for row in zip(*model.generate(prompts, max_new_tokens=NEW_TOKENS), strict=True)]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
)
def test_loss_and_greedy_tokens_match_transformers_on_two_ranks(ranks, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(Pretrained(name).folder)(TEXT, return_tensors="pt").input_ids
    prompts = [ids[0, :5].tolist(), ids[0, :14].tolist()]
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(ids, labels=ids).loss
    greedy = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    tokens = [reference.generate(torch.tensor([p]), **greedy)[0, len(p) :].tolist() for p in prompts]
    for loss, continuations in ranks.run(2, loss_and_continuations, name, ids, prompts):
        assert_near(loss, expected, 1e-4)
        assert continuations == tokens


def test_a_short_name_works_and_reading_the_config_fetches_no_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    pretrained = Pretrained("gpt2")
    assert (pretrained.config.layers, pretrained.config.dropout) == (12, 0.1)
    fetched = {file.name for file in pretrained.folder.iterdir()}
    assert pretrained.folder.is_relative_to(tmp_path)
    assert {"config.json", "tokenizer.json"} <= fetched
    assert all(name.endswith((".json", ".txt")) for name in fetched)
