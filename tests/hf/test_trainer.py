"""`stretto.GPT` under transformers' Trainer, and with its batches."""

import copy
import dataclasses

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from stretto import GPT, GPTConfig, StrettoError
from stretto.nn import add_lora

ROWS = [torch.randint(2, 32, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (9, 3, 6, 4)]
DATA = [{"input_ids": row, "unused": "text"} for row in ROWS]
IDS = torch.tensor(ROWS[:1])


class Wrapper(torch.nn.Module):
    def __init__(self, gpt):
        super().__init__()
        self.gpt, self.config = gpt, gpt.config

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.gpt(input_ids, labels, attention_mask=attention_mask)}


def build(seed=0, group=None, **fields):
    torch.manual_seed(seed)
    return GPT(GPTConfig(32, 16, 1, 2, init_std=0.2, **fields), group=group)


def collator(side="right"):
    vocabulary = Tokenizer(models.WordLevel({f"t{i}": i for i in range(32)}, unk_token="t1"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="t0", eos_token="t1", padding_side=side
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def trainer(model, folder, collate=None, **options):
    defaults = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 4}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, **{"report_to": "none", **defaults, **options}
    )
    tokenizer = collator().tokenizer
    return transformers.Trainer(
        model, arguments, collate or collator(), DATA, DATA, processing_class=tokenizer
    )


@pytest.mark.parametrize("wrap", [lambda gpt: gpt, Wrapper], ids=["bare", "wrapped"])
@pytest.mark.parametrize("tied", [True, False])
def test_it_trains_saves_loads_and_resumes(tmp_path, tied, wrap):
    gpt, loaded, resumed = (build(seed, tied=tied) for seed in range(3))
    job = trainer(wrap(gpt), tmp_path, report_to="tensorboard")
    before = job.evaluate()["eval_loss"]
    job.train()
    assert job.evaluate()["eval_loss"] < before - 0.1
    job.save_model(tmp_path / "saved")
    wrap(loaded).load_state_dict(load_file(tmp_path / "saved/model.safetensors"))
    assert torch.equal(loaded(IDS), gpt(IDS)) and (loaded.head.weight is loaded.embedding.weight) == tied
    trainer(wrap(resumed), tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed(IDS), gpt(IDS))
    if tied:
        gpt.save_pretrained(tmp_path / "export")
        torch.testing.assert_close(GPT.from_pretrained(tmp_path / "export")(IDS), gpt(IDS))


def test_lora_in_bf16_trains_and_loads_its_best_checkpoint(tmp_path):
    model = build()
    add_lora(model, 2, 4.0)
    before = model(IDS, IDS)
    trainer(
        model, tmp_path, bf16=True, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True
    ).train()
    assert model(IDS, IDS) < before


@pytest.mark.parametrize(
    ("rows", "collate"), [(4, collator), (1, collator), (2, transformers.DataCollatorWithFlattening)]
)
def test_a_step_takes_the_mean_over_all_targets_however_it_is_batched(tmp_path, rows, collate):
    model, expected = build(), build()
    total = sum(expected(ids, ids, reduction="sum") for ids in (torch.tensor([row]) for row in ROWS))
    (total / sum(len(row) - 1 for row in ROWS)).backward()
    torch.optim.SGD(expected.parameters(), 1.0).step()
    batching = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 4 // rows}
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    trainer(model, tmp_path, collate(), **batching, **step).train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_prediction_gives_logits_and_the_training_loss(tmp_path):
    model, batch = build(), collator()([{"input_ids": row} for row in ROWS])
    predicted = trainer(model, tmp_path).predict(DATA)
    torch.testing.assert_close(torch.from_numpy(predicted.predictions), model(batch["input_ids"]))
    assert predicted.metrics["test_loss"] == pytest.approx(model.train()(**batch)["loss"].item())


@pytest.mark.parametrize("positions", ["learned", "rope"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_logit_and_no_loss(side, positions):
    model, batch = build(positions=positions), collator(side)([{"input_ids": row} for row in ROWS])
    ids, mask, alone = batch["input_ids"], batch["attention_mask"], [torch.tensor([row]) for row in ROWS]
    logits = model(input_ids=ids, attention_mask=mask)["logits"]
    torch.testing.assert_close(logits[mask.bool()], torch.cat([model(row)[0] for row in alone]))
    expected = sum(model(row, row, reduction="sum") for row in alone)
    torch.testing.assert_close(model(ids, ids, attention_mask=mask, reduction="sum"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 0, 1]])}, "one run of ones"),
        ({"attention_mask": torch.tensor([[1, 1, 2]])}, "one run of ones"),
        ({"attention_mask": torch.ones(1, 1, 3, 3)}, r"attention_mask must both be \[batch, seq\]"),
        ({"attention_mask": torch.ones(1, 3), "offsets": [0, 3]}, "not both"),
        ({"position_ids": torch.tensor([[1, 2, 3]])}, "position_ids must count"),
        ({"input_ids": IDS}, "once"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message):
    with pytest.raises(StrettoError, match=message):
        build()(IDS[:, :3], **arguments)


def test_label_smoothing_is_refused(tmp_path):
    with pytest.raises(StrettoError, match="label_smoothing_factor"):
        trainer(build(), tmp_path, label_smoothing_factor=0.1).train()


def called_as_the_trainer_does(group):
    with pytest.raises(StrettoError, match="without a group"):
        build(group=group)(input_ids=IDS, labels=IDS, num_items_in_batch=8)


def test_tensor_parallelism_is_refused(ranks):
    ranks.run(2, called_as_the_trainer_does)


def test_the_config_stays_frozen_and_equal(tmp_path):
    model = build()
    original = copy.copy(model.config)
    trainer(model, tmp_path)
    assert model.config == original and hash(model.config) == hash(original)
    for name in ("layers", "droput"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(model.config, name, 2)


def test_a_tied_state_dict_keeps_its_keys_and_must_agree_with_itself():
    model = build()
    state = model.state_dict()
    assert state.keys() == build(tied=False).state_dict().keys()
    assert model.state_dict(keep_vars=True)["head.weight"] is model.embedding.weight
    state["embedding.weight"].mul_(2)
    with pytest.raises(StrettoError, match="tied=False"):
        model.load_state_dict(state)
