"""New tokens, templates, LoRA's keys and adapters through the commands, against transformers and peft."""

import json
import re
import shutil
from dataclasses import asdict

import peft
import pytest
import torch
import transformers

from stretto import export, train
from stretto.data import load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import GPT
from stretto.hf.config import read_config
from stretto.inference.trained import Trained
from stretto.nn import full_state_dict, materialize
from stretto.nn.lora import Lora
from stretto.planning.blueprint import Blueprint, tokenizer_of
from tests.commands.jobs import QUIET, run
from tests.data.helpers import small_tokenizer
from tests.hf.models import CONFIGS
from tests.ranks import DEVICE, assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word|save_embedding)")

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>a{% endif %}"
)
END = 256
AutoModel = transformers.AutoModelForCausalLM


def make_base(folder, vocab_size=257, tied=True, new_tokens=(), template=None):
    """A Llama on bytes. The rows beyond them are all alike, as those of tokens that training never saw."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=END,
        tie_word_embeddings=tied,
        **sizes,
    )
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.weight.data[257:] = model.lm_head.weight.data[0]
    model.save_pretrained(folder)
    load_tokenizer(None, template, new_tokens).save(folder)
    return folder


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    return tmp_path / "chat.jinja"


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """`tune(name, *keys)` trains on conversations that all have the answer "ok zork"."""
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    turns = (
        [{"role": "user", "content": c}, {"role": "assistant", "content": "ok zork"}] for c in "abcdefgh"
    )
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    common = [*QUIET, f"data.train={tmp_path}/chats.jsonl", "data.seq_len=32", "train.global_batch=4"]

    def tune(name, *keys, refused=False):
        output = run(
            None, "train", *common, "train.steps=1", "optim.warmup=1", f"run_dir={tmp_path / name}", *keys
        )
        assert ("Error: " in output) == refused, output
        return output

    return tune


def exported(run_dir, *keys):
    out = run_dir.with_name("-".join([run_dir.name, "out", *keys]).replace("=", ""))
    export.command([f"run_dir={run_dir}", f"out={out}", *keys])
    return out


def blueprint_of(*keys, stored=None):
    (config,) = train.command.configs(["data.seq_len=16", *map(str, keys)])
    return Blueprint.of(config, tokenizer_of(config, stored), stored)


def test_an_extended_context_is_kept_by_the_run_and_exported(tune, template, tmp_path):
    base = make_base(tmp_path / "base", 259, template=template)
    keys = [f"model.pretrained={base}", "model.max_positions=8192"]
    yarn = "model.rope_scaling={kind:yarn,factor:4,original_positions:2048}"
    tune("run", *keys, yarn)
    assert "model.rope_scaling was" in tune("run", *keys, "train.steps=2", refused=True)
    config = transformers.AutoConfig.from_pretrained(exported(tmp_path / "run"))
    assert (config.max_position_embeddings, config.rope_parameters["rope_type"]) == (8192, "yarn")


def test_listed_layers_train_and_resume(tune, template):
    delta_net = "{kind:delta_net,key_heads:1,value_heads:2,key_size:4,value_size:4}"
    attention = "{heads:2,kv_heads:1,head_size:8,gated:true,rope:{size:4}}"
    layers = ",".join(f"{{mixer:{mixer},feed_forward:{{size:9}}}}" for mixer in (delta_net, attention))
    sizes = ["model.hidden_size=8", "model.layers=2", "model.heads=2", f"data.chat_template={template}"]
    keys = ["model=pretrained", *sizes, f"model.layer_specs=[{layers}]"]
    tune("run", *keys)
    assert "esum" in tune("run", *keys, "train.steps=2")
    assert "window=3 would have no effect" in tune("other", *keys, "model.window=3", refused=True)


def test_gemma_gets_a_bos_token_that_its_tokenizer_does_not_add(tune, tmp_path, template):
    base = tmp_path / "base"
    GPT(read_config(CONFIGS["gemma3"] | {"vocab_size": 257})[1]).save_pretrained(base)
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(128))]
    transformers.GemmaTokenizer(dict(zip(pieces, range(len(pieces)), strict=True))).save_pretrained(base)
    assert load_tokenizer(base).encode_prompt("a") == [102]
    (config,) = export.command.configs([f"model.pretrained={base}", f"out={tmp_path}/out"])
    assert Trained.open(config).tokenizer.encode_prompt("a") == [2, 102]
    tune("run", f"model.pretrained={base}", f"data.chat_template={template}")
    assert transformers.AutoTokenizer.from_pretrained(exported(tmp_path / "run")).encode("a") == [2, 102]


def test_a_token_for_images_that_the_model_lacks_does_not_grow_it(tmp_path):
    base = make_base(tmp_path / "base")
    options = {"extra_special_tokens": {"image_token": "<image>"}}
    transformers.AutoTokenizer.from_pretrained(base, **options).save_pretrained(base)
    assert load_tokenizer(base).vocab_size == 258
    blueprint = blueprint_of(f"model.pretrained={base}", "lora.rank=2")
    assert (blueprint.architecture.vocab_size, blueprint.lora.tokens) == (257, ())
    assert blueprint_of(f"model.pretrained={base}", "data.new_tokens=zork").architecture.vocab_size == 259


@pytest.mark.parametrize("case", ["grown and tied", "spare rows", "markers that it never saw"])
def test_lora_on_a_base_model_learns_to_answer_and_stop(tune, template, tmp_path, case):
    keys = [f"data.chat_template={template}", "data.new_tokens=zork"]
    if case == "markers that it never saw":
        base, keys = make_base(tmp_path / "base", 259, template=template), []
    else:
        base = make_base(tmp_path / "base", *((257, True) if case == "grown and tied" else (264, False)))
    summary = tune("run", f"model.pretrained={base}", "lora.rank=4", "train.steps=30", "optim.lr=2e-2", *keys)
    assert f"token {END} is taught after each conversation" in summary
    merged, adapter = exported(tmp_path / "run"), exported(tmp_path / "run", "adapter=true")
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    chat = [{"role": "user", "content": "c"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    models = AutoModel.from_pretrained(merged), peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    for model, end in zip(models, ("<|end|>", "<|end|><|endoftext|>"), strict=True):
        new = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(new) == f"ok zork{end}"
    assert_near(models[1](**inputs).logits, models[0](**inputs).logits, 1e-4)
    assert (
        transformers.GenerationConfig.from_pretrained(adapter).eos_token_id[-1] == tokenizer.vocab["<|end|>"]
    )
    before = AutoModel.from_pretrained(base)
    assert torch.equal(models[0].lm_head.weight[:257], before.lm_head.weight[:257])
    assert models[0].config.vocab_size == max(before.config.vocab_size, len(tokenizer))
    assert "ok zork" in run(None, "generate", f"model.pretrained={adapter}", "prompt=c")


def test_markers_that_the_model_knows_stay_frozen(template, tmp_path):
    base = make_base(tmp_path / "base", 259, template=template)
    keys = f"model.pretrained={base}", "lora.rank=2"
    assert blueprint_of(*keys).lora.tokens == (257, 258)
    assert blueprint_of(*keys, "lora.tokens=[]").lora.tokens == ()
    model = AutoModel.from_pretrained(base)
    model.lm_head.weight.data[257:].normal_(std=0.2)
    model.save_pretrained(base)
    assert blueprint_of(*keys).lora.tokens == ()
    assert blueprint_of(*keys, "lora.tokens=['<|end|>']").lora.tokens == (258,)


def test_the_base_s_end_token_is_taught_only_where_peft_would_not_stop(template, tmp_path):
    base = make_base(tmp_path / "base", 259, template=template)
    keys = f"model.pretrained={base}", "lora.rank=2"
    assert (blueprint_of(*keys).closing_id, blueprint_of(keys[0]).closing_id) == (END, None)
    transformers.GenerationConfig(eos_token_id=[END, 258]).save_pretrained(base)
    assert blueprint_of(*keys).closing_id is None


def started(group, blueprint):
    model = blueprint.build(group)
    materialize(model, blueprint.start(model, 0), DEVICE)
    return full_state_dict(model)


@pytest.mark.parametrize(("vocab_size", "tied"), [(257, True), (258, False)])
def test_new_rows_start_as_their_spelling_at_any_tp(ranks, template, tmp_path, vocab_size, tied):
    base = make_base(tmp_path / "base", vocab_size, tied)
    blueprint = blueprint_of(
        f"model.pretrained={base}", "data.new_tokens=zork", f"data.chat_template={template}"
    )
    model = AutoModel.from_pretrained(base)
    for state in (started(None, blueprint), ranks.run(3, started, blueprint)[0]):
        for name, old in (("embedding", model.model.embed_tokens.weight), ("head", model.lm_head.weight)):
            new = [old[list(b"zork")].mean(0), old[list(b"<|turn|>")].mean(0), old[END]]
            assert_near(state[f"{name}.weight"], torch.cat([old[:257], torch.stack(new)]), 1e-6)


def test_an_adapter_is_trained_on_with_its_own_settings(tune, template, tmp_path):
    base = make_base(tmp_path / "base")
    keys = ["lora.targets='q_proj, v_proj'", "lora.also_train=norm", "lora.dropout=0.1", "lora.alpha=5"]
    tune(
        "first",
        f"model.pretrained={base}",
        f"data.chat_template={template}",
        "lora.rank=3",
        *keys,
        "optim.lr=0.1",
    )
    adapter = exported(tmp_path / "first", "adapter=true")
    forgotten = tune("first", f"model.pretrained={base}", "lora.rank=3", *keys, refused=True)
    assert "data.chat_template" in forgotten and "model.vocab_size" not in forgotten
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert (settings["target_modules"], settings["modules_to_save"]) == (["q_proj", "v_proj"], ["model.norm"])
    refusal = tune("second", f"model.pretrained={adapter}", "lora.rank=8", refused=True)
    tune("second", f"model.pretrained={adapter}", re.search(r"Set (\S+)", refusal)[1], "optim.lr=0")
    again = exported(tmp_path / "second", "adapter=true")
    assert json.loads((again / "adapter_config.json").read_text()) == settings
    torch.testing.assert_close(peft.load_peft_weights(str(again)), peft.load_peft_weights(str(adapter)))
    assert blueprint_of(f"model.pretrained={adapter}", "lora.rank=3").has_dropout
    # The refusal's other remedy, and training all weights.
    merge = re.search(r"stretto.export (\S+) out=", refusal)[1]
    export.command([merge, f"out={tmp_path}/merged"])
    tune("third", f"model.pretrained={tmp_path}/merged", "lora.rank=8", "optim.lr=0")
    assert "lora.rank=3 trains only the adapter" in tune(
        "fourth", f"model.pretrained={adapter}", "optim.lr=0"
    )
    ids = torch.tensor([[257, 117, 97, 258]])
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)(ids).logits
    for name in ("third", "fourth"):
        assert_near(AutoModel.from_pretrained(exported(tmp_path / name))(ids).logits, expected, 1e-4)
    for out in (adapter, base):
        with pytest.raises(StrettoError, match="which this model is made from"):
            export.command([f"run_dir={tmp_path}/second", f"out={out}"])


def test_a_tokenizer_from_another_model_is_refused_unless_asked_for(tune, template, tmp_path):
    base = make_base(tmp_path / "base")
    small_tokenizer(TEMPLATE, ["<|turn|>", "<|end|>"]).save(other := tmp_path / "other")
    keys = f"model.pretrained={base}", f"data.tokenizer={other}"
    refusal = tune("run", *keys, refused=True)
    assert "belongs to another model" in refusal
    small_tokenizer().save(bare := tmp_path / "bare")
    assert "chat_template" not in tune("run", keys[0], f"data.tokenizer={bare}", refused=True)
    tune("template", keys[0], re.search(r"set (data.chat_template=\S+)\.", refusal)[1])
    tune("run", *keys, re.search(r"set (data.foreign\S+)\.", refusal)[1], "lora.rank=2")
    model = AutoModel.from_pretrained(exported(tmp_path / "run"))
    assert (model.config.vocab_size, model.generation_config.eos_token_id) == (260, [257, 259])
    assert not torch.equal(model.lm_head.weight[:257], AutoModel.from_pretrained(base).lm_head.weight)
    load_tokenizer(base, template, ["zork"]).save(same := tmp_path / "same")
    assert blueprint_of(keys[0], f"data.tokenizer={same}", "lora.rank=2").lora.tokens == (257, 258, 259)


def test_a_format_1_run_keeps_its_tokenizer_its_parameters_and_its_base(template, tmp_path):
    base = make_base(tmp_path / "base", 260, template=template)
    small_tokenizer(TEMPLATE).save(other := tmp_path / "other")
    shape = asdict(blueprint_of(f"model.pretrained={base}").architecture)
    saved = {"architecture": shape, "pretrained": str(base), "lora": [2, 4.0], "target": None, "args": {}}
    stored = Blueprint.from_json(saved)
    config = peft.LoraConfig(r=5, target_modules=["q_proj"])
    peft.get_peft_model(AutoModel.from_pretrained(base), config).save_pretrained(base)
    for keys in ([], [f"data.tokenizer={other}"]):
        resumed = blueprint_of(f"model.pretrained={base}", "lora.rank=2", *keys, stored=stored)
        assert resumed == stored and resumed.lora == Lora(2, 4.0) and resumed.base().adapter is None
    new = blueprint_of(f"model.pretrained={base}", "lora.rank=5", "data.new_tokens=zork")
    assert Blueprint.from_json(json.loads(json.dumps(asdict(new)))) == new


def test_an_export_has_the_length_that_it_was_trained_at_and_spares_its_run(tune, template, tmp_path):
    base = make_base(tmp_path / "base", 259, template=template)
    config = json.loads((base / "config.json").read_text()) | {"max_position_embeddings": 16, "note": "kept"}
    (base / "config.json").write_text(json.dumps(config))
    tune("tuned", f"model.pretrained={base}")
    tune("new", f"data.tokenizer={base}", "model.max_positions=16", "model.hidden_size=24", "model.layers=1")
    tuned, new = (
        transformers.AutoConfig.from_pretrained(exported(tmp_path / name)) for name in ("tuned", "new")
    )
    assert (tuned.max_position_embeddings, tuned.note, new.max_position_embeddings) == (32, "kept", 32)
    for out in ("new", "new/base", "new/checkpoints/step-9"):
        with pytest.raises(StrettoError, match="files of the run"):
            export.command([f"run_dir={tmp_path}/new", f"out={tmp_path / out}"])
    advice = tune("again", f"model.pretrained={tmp_path}/new", refused=True)
    export.command([re.search(r"export (run_dir=\S+)", advice)[1], f"out={tmp_path}/new/model"])
    tune("again", f"model.pretrained={tmp_path}/new/model", "lora.rank=1")
    shutil.rmtree(tmp_path / "new/model")
    with pytest.raises(StrettoError, match="export without adapter=true"):
        exported(tmp_path / "again", "adapter=true")
    exported(tmp_path / "again")


def test_advice_on_sizes_works_when_followed(tune, template, tmp_path):
    keys = [f"data.tokenizer={make_base(tmp_path / 'base', 259, template=template)}", "model.layers=1"]
    keys += ["model.vocab_size=257", "model.positions=learned", "model.max_positions=16"]
    keys += re.findall(r"Set (model.vocab_size=\d+)", tune("run", *keys, refused=True))
    keys += re.findall(r"or (model.max_positions=\d+)", tune("run", *keys, refused=True))
    tune("run", *keys)


def test_lora_has_a_higher_default_rate_and_a_stored_run_keeps_its_own(tune, template, tmp_path):
    base = f"model.pretrained={make_base(tmp_path / 'base', 259, template=template)}"
    assert "peak 5e-05" in tune("all", base, "dry_run=true")
    assert "peak 0.0005" in tune("run", base, "lora.rank=2", "dry_run=true")
    tune("run", base, "lora.rank=2", "optim.lr=5e-5")
    assert "peak 5e-05" in tune("run", base, "lora.rank=2", "train.steps=2")
