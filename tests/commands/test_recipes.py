"""The recipes' own commands, on a tiny model in place of the real one."""

import json
import re
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from benchmarks.runs import metrics
from stretto import export, prepare
from stretto.data import load_tokenizer
from stretto.errors import StrettoError
from tests.commands.jobs import QUIET, run

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=260,
        num_hidden_layers=2,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=256,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    load_tokenizer(None).save(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def follow(ranks, tmp_path, monkeypatch):
    """Runs the commands at the top of a recipe, with their folders moved, and returns what they printed."""
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))

    def follow(recipe, *overrides):
        text = Path("recipes", f"{recipe}.yaml").read_text().replace("\\\n#", "")
        outputs = {}
        for name, line in re.findall(r"^# +(?:torchrun|python) .*-m stretto\.(\w+) (.*)", text, re.MULTILINE):
            arguments = shlex.split(re.sub(r"\b(run_dir|out)=", rf"\1={tmp_path}/", line))
            if name == "train":
                places = [f"run_dir={tmp_path}/runs/{recipe}", f"data.cache_dir={tmp_path}/cache"]
                arguments += [*places, "parallel.zero=0", "train.compile=false", *overrides]
            if name == "export":
                export.command(arguments)
            else:
                outputs[name] = ranks.run(4 if name == "train" else 1, run, name, *arguments)[0]
                assert "Error: " not in outputs[name]
        return outputs

    return follow


def printed_loss(output):
    return float(re.search(r"loss (\S+), perplexity", output)[1])


def loss_in_transformers(model, folder):
    """Over the answers and their end tokens, a conversation at a time."""
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0.0, 0
    for line in Path("recipes/data/held-out.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        asked = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        logits = model(ids).logits[0, asked - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, asked:], reduction="sum").item()
        count += len(logits)
    return total / count


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_chat(follow, base, tmp_path):
    outputs = follow("chat", f"model.pretrained={base}", "train.steps=4", "optim.lr=1e-2")
    held_out = ["data.valid=recipes/data/held-out.jsonl", f"model.pretrained={base}"]
    before, after = printed_loss(run(None, "evaluate", *held_out)), printed_loss(outputs["evaluate"])
    assert before == pytest.approx(loss_in_transformers(load(base), base), 1e-4)
    assert after < before - 0.3
    assert after == pytest.approx(metrics(tmp_path / "runs/chat")[-1]["valid_loss"], 1e-4)
    assert after == pytest.approx(
        loss_in_transformers(load(tmp_path / "my-model"), tmp_path / "my-model"), 1e-4
    )
    assert outputs["generate"].startswith("> How many days are in 40 weeks?\n")


def test_lora(follow, base, tmp_path):
    follow("lora", f"model.pretrained={base}", "train.steps=4", "optim.lr=1e-2")
    after = metrics(tmp_path / "runs/lora")[-1]["valid_loss"]
    assert after < loss_in_transformers(load(base), base) - 0.3
    assert after == pytest.approx(printed_loss(run(None, "evaluate", f"run_dir={tmp_path}/runs/lora")), 1e-4)
    for model in (
        load(tmp_path / "my-merged-model"),
        peft.PeftModel.from_pretrained(load(base), tmp_path / "my-adapter"),
    ):
        assert after == pytest.approx(loss_in_transformers(model, base), 1e-4)


def test_base_to_chat(follow, base, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE.replace("<|endoftext|>", "<|end|>"))
    follow(
        "base_to_chat",
        f"model.pretrained={base}",
        f"data.chat_template={tmp_path}/chat.jinja",
        "train.steps=1",
    )
    settings = json.loads((tmp_path / "my-adapter/adapter_config.json").read_text())
    assert settings["trainable_token_indices"] == {"model.embed_tokens": [257], "lm_head": [257]}


def test_a_changed_base_stops_a_resume_and_an_adapter_but_not_a_merge(base, tmp_path):
    folder, run_dir = shutil.copytree(base, tmp_path / "base"), f"run_dir={tmp_path}/run"
    job = [f"model.pretrained={folder}", "lora.rank=2", "optim.lr=0", "train.global_batch=1", run_dir, *QUIET]
    run(None, "train", *job, "train.steps=1")
    assert "Resuming after step 1" in run(None, "train", *job, "train.steps=2")
    changed = load(base)
    changed.lm_head.weight.data[7, 3] += 1
    changed.save_pretrained(folder)
    assert "now has other weights" in run(None, "train", *job, "train.steps=3")
    with pytest.raises(StrettoError, match="no longer has the weights"):
        export.command([run_dir, f"out={tmp_path}/out", "adapter=true"])
    export.command([run_dir, f"out={tmp_path}/out"])
    assert torch.equal(load(tmp_path / "out").lm_head.weight, load(base).lm_head.weight)


def test_pretrain(follow, tmp_path):
    smaller = "model.hidden_size=24 model.layers=1 data.tokenizer=null data.seq_len=32 log.sample_tokens=3"
    shorter = f"data.train=null data.valid={tmp_path}/valid.txt train.steps=2 train.global_batch=4"
    (tmp_path / "valid.txt").write_text("Held out.")
    outputs = follow("pretrain", *smaller.split(), "model.vocab_size=300", *shorter.split())
    assert outputs["generate"].startswith("Once upon a time")
    ids = torch.tensor([[*b"Held out.", 256]])
    loss = load(tmp_path / "my-gpt2")(ids, labels=ids).loss.item()
    assert loss == pytest.approx(metrics(tmp_path / "runs/pretrain")[-1]["valid_loss"], 1e-4)


@pytest.mark.parametrize("chat", [True, False])
def test_ragged_prompts_at_any_tp_give_the_text_of_transformers(ranks, base, chat):
    tokenizer, model, expected = transformers.AutoTokenizer.from_pretrained(base), load(base), []
    for prompt in ("Hello, world", "a"):
        ids = torch.tensor([tokenizer.encode(f"user: {prompt}<|endoftext|>assistant: " if chat else prompt)])
        new = model.generate(ids, max_new_tokens=8, do_sample=False, suppress_tokens=[257, 258, 259])
        text = tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)
        expected.append((f"> {prompt}\n" if chat else prompt) + text)
    arguments = [f"model.pretrained={base}", "prompt=['Hello, world',a]", "max_new_tokens=8", f"chat={chat}"]
    outputs = ranks.run(4, run, "generate", *arguments, "parallel.tp=4" if chat else "parallel.tp=2")
    # A character that the last token leaves unfinished is not printed.
    assert [part.rstrip("\ufffd") for part in outputs[0][:-1].split("\n\n")] == [
        e.rstrip("\ufffd") for e in expected
    ]
    assert outputs[1:] == [""] * 3


def test_evaluation_is_the_same_at_any_layout(ranks, finished):
    output = ranks.run(4, run, "evaluate", f"run_dir={finished.folder}/run", "parallel.tp=2")[0]
    assert printed_loss(output) == pytest.approx(finished.metrics("run")[-1]["valid_loss"], 1e-4)


def test_a_pretrained_model_can_be_exported_in_bf16(base, tmp_path):
    export.command([f"model.pretrained={base}", f"out={tmp_path}/half", "precision=bf16"])
    assert torch.equal(load(tmp_path / "half").lm_head.weight, load(base).lm_head.weight.bfloat16())


def test_unclear_sources_are_refused(job, base, finished, tmp_path):
    assert "Name one model" in run(None, "generate", "prompt=a")
    assert "has no checkpoint" in run(None, "evaluate", f"run_dir={tmp_path}")
    assert "data.valid=FILE" in run(None, "evaluate", f"run_dir={finished.folder}/run", "data.valid=null")
    assert "model.hidden_size cannot be set" in job("run", f"model.pretrained={base}", refused=True)
    with pytest.raises(StrettoError, match="adapter"):
        export.command([f"run_dir={finished.folder}/run", f"out={tmp_path}/out", "adapter=true"])


def test_conversations_without_answers_are_refused(job, base, tmp_path):
    (tmp_path / "asks.jsonl").write_text('{"messages": [{"role": "user", "content": "Why?"}]}\n' * 3)
    output = job("run", f"data.tokenizer={base}", f"data.train={tmp_path}/asks.jsonl", world=4, refused=True)
    assert "nothing to learn" in output


def test_prepare_leaves_nothing_for_training_to_tokenise(job, small, tmp_path, capsys):
    cache = f"data.cache_dir={tmp_path}/cache"
    prepare.command([*small, cache])
    assert "data.train: 36 records" in capsys.readouterr().out
    before = sorted(tmp_path.glob("cache/**/*.bin"))
    job("run", cache, "train.steps=1")
    assert before and sorted(tmp_path.glob("cache/**/*.bin")) == before
