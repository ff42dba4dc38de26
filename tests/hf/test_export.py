"""What an exported folder holds, and what exporting must never harm."""

import json
import os
import resource
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from stretto.data import load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained, export
from stretto.hf.config import read_config
from stretto.nn import GPTConfig, add_lora, full_state_dict
from tests.hf.models import CONFIGS, IDS, VOCAB, edit_config, load
from tests.ranks import DEVICE, assert_near

TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


def tiny():
    return GPT(GPTConfig(257, 8, layers=1, heads=2))


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_built_from_scratch_finds_its_family(tmp_path, name):
    model = GPT(read_config(CONFIGS[name] | {"vocab_size": VOCAB})[1]).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
    model.save_pretrained(tmp_path)
    exported = load(tmp_path)
    assert exported.config.model_type == CONFIGS[name]["model_type"]
    assert exported.config.eos_token_id is exported.generation_config.eos_token_id is None
    assert_near(exported(IDS).logits, model(IDS), 1e-4)


def test_an_export_names_no_code_that_it_lacks(editable, tmp_path):
    from transformers import AutoConfig

    source = editable("phi3")
    edit_config(source, auto_map={"AutoConfig": "configuration_phi3.Phi3Config"})
    GPT.from_pretrained(source).save_pretrained(tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out", trust_remote_code=True).model_type == "phi3"


def test_a_model_built_from_scratch_stops_at_its_tokenizers_end_token(tmp_path):
    from transformers import AutoTokenizer

    tiny().save_pretrained(tmp_path, tokenizer=load_tokenizer(None))
    exported = load(tmp_path)
    assert exported.config.eos_token_id == exported.generation_config.eos_token_id == 256
    assert exported.config.bos_token_id is None
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1  # whoever can read one can read all
    assert AutoTokenizer.from_pretrained(tmp_path).encode("hi") == [104, 105]


@pytest.fixture
def chat_model(editable):
    from transformers import AutoTokenizer

    folder = editable("qwen2")
    load_tokenizer(None).save(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 7, "eos_token_id": 2}')
    edit_config(folder, note="kept")
    return folder


def test_tokenizer_template_and_configs_are_carried_over(chat_model, tmp_path):
    from transformers import AutoTokenizer

    GPT.from_pretrained(chat_model).save_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    exported = load(tmp_path / "out")
    assert (exported.dtype, exported.config.note, exported.generation_config.top_k) == (
        torch.bfloat16,
        "kept",
        7,
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_generation_also_stops_where_a_turn_ends(chat_model, tmp_path):
    source, state = Pretrained(chat_model), full_state_dict(GPT.from_pretrained(chat_model))
    source.save_metadata(tmp_path / "base")
    tokenizer = load_tokenizer(chat_model)
    export(
        source.config, state.__getitem__, tmp_path / "out", metadata=tmp_path / "base", tokenizer=tokenizer
    )
    generation = load(tmp_path / "out").generation_config
    assert (generation.eos_token_id, generation.top_k) == ([2, 256, 257], 7)


def test_files_are_written_while_tensors_are_still_being_read(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("stretto.hf.tensor_files.FILE_BYTES", 9000)
    model = GPT.from_pretrained(saved("llama"))
    state, held = full_state_dict(model), []

    def read(name):
        written = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
        held.append(sum(state[earlier].nbytes for earlier in state if earlier in names) - written)
        names.add(name)
        assert not (tmp_path / "out").exists()
        return state[name]

    names = set()
    export(model.config, read, tmp_path / "out")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert max(held) <= 9000 < index["metadata"]["total_size"] / 5
    assert_near(load(tmp_path / "out")(IDS).logits, model(IDS), 1e-4)


def test_an_earlier_export_is_replaced_whole_even_by_a_model_loaded_from_it(saved, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stretto.hf.tensor_files.FILE_BYTES", 9000)
        GPT.from_pretrained(saved("llama")).save_pretrained(tmp_path / "out", tokenizer=load_tokenizer(None))
    model = GPT.from_pretrained(tmp_path / "out")
    model.embedding.weight.data.fill_(3)
    model.save_pretrained(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert [file.name for file in (tmp_path / "out").glob("model*")] == ["model.safetensors"]
    assert (load_file(tmp_path / "out" / "model.safetensors")["model.embed_tokens.weight"] == 3).all()
    assert load_tokenizer(tmp_path / "out").eos_id == 256


def test_what_an_export_did_not_write_is_never_replaced(editable, tmp_path):
    theirs = editable("gpt2")
    tiny().save_pretrained(tmp_path / "ours")
    (tmp_path / "ours" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out, message in [
        (theirs, "config.json"),
        (tmp_path / "ours", "notes.txt"),
        (theirs / "config.json", "a file"),
    ]:
        with pytest.raises(StrettoError, match=message):
            tiny().save_pretrained(out)
    assert contents(tmp_path) == before


def test_weights_that_are_not_finite_leave_the_earlier_export_alone(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "out")
    before = contents(tmp_path)
    model.decoder.norm.weight.data[0] = 1e6
    with pytest.raises(StrettoError, match=r"decoder\.norm\.weight is not finite in torch\.float16"):
        model.save_pretrained(tmp_path / "out", dtype=torch.float16)
    assert contents(tmp_path) == before


def save_without_room(group, folder, out):
    model = GPT.from_pretrained(folder, group=group, device=DEVICE)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(StrettoError, match="Cannot write"):
            model.save_pretrained(out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_write_raises_on_every_rank_and_loses_nothing(ranks, saved, tmp_path):
    tiny().save_pretrained(tmp_path / "out")
    before = contents(tmp_path)
    ranks.run(2, save_without_room, saved("llama"), tmp_path / "out")
    (tmp_path / ".out.lock").unlink()  # the pool has further ranks, which could have been replicas
    assert contents(tmp_path) == before


def save_from_two_replicas(world, folder, out):
    group, _ = dist.new_subgroups(2)
    GPT.from_pretrained(folder, group=group, device=DEVICE).save_pretrained(out)


def test_replicas_may_all_save_to_one_folder(ranks, saved, tmp_path):
    ranks.run(4, save_from_two_replicas, saved("mistral"), tmp_path / "out")
    assert torch.equal(load(tmp_path / "out")(IDS).logits, load(saved("mistral"))(IDS).logits)


def test_an_adapter_needs_lora_and_a_base_model(saved, tmp_path):
    scratch = tiny()
    add_lora(scratch, 2, 4.0)
    for model in (scratch, GPT.from_pretrained(saved("gpt2"))):
        with pytest.raises(StrettoError, match="Only LoRA on a pretrained model"):
            model.save_pretrained(tmp_path, adapter=True)


def test_an_adapter_finds_its_base_from_anywhere_and_never_replaces_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny().save_pretrained("base")
    model = GPT.from_pretrained("base")
    add_lora(model, 2, 4.0)
    with pytest.raises(StrettoError, match="holds the model that this adapter needs"):
        model.save_pretrained("base", adapter=True)
    model.save_pretrained("adapter", adapter=True)
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tmp_path / "base")


def test_weights_are_still_saved_once_their_source_folder_is_gone(editable, tmp_path):
    folder = editable("gptj")
    model = GPT.from_pretrained(folder)
    shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="is gone"):
        model.save_pretrained(tmp_path / "out")
    assert_near(load(tmp_path / "out")(IDS).logits, model(IDS), 1e-4)


def test_an_earlier_export_that_was_edited_is_not_replaced(tmp_path):
    tiny().save_pretrained(tmp_path)
    edit_config(tmp_path, note="mine")
    later = (tmp_path / ".stretto-export").stat().st_mtime + 1
    os.utime(tmp_path / "config.json", (later, later))
    with pytest.raises(StrettoError, match=r"config\.json was changed"):
        tiny().save_pretrained(tmp_path)


def test_a_killed_exports_folder_is_cleared_and_no_other(tmp_path):
    model = tiny()
    state, left = full_state_dict(model), tmp_path / ".out.killed_1"

    def read(name):
        if not left.exists():  # what a kill at this point would leave
            (live,) = tmp_path.glob(".out.????????")
            shutil.copytree(live, left)
            model.save_pretrained(tmp_path / "out")
            assert live.exists() and not left.exists()
            (left / "notes").mkdir(parents=True)
        return state[name]

    export(model.config, read, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == [left.name, "out"]
