"""What is measured: each case has one size for an 80 GB GPU and one for two CPU cores."""

import json
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

from omegaconf import OmegaConf

from stretto.hf.config import read_config, write_config
from stretto.nn import GPTConfig


@dataclass(frozen=True)
class Case:
    name: str
    preset: str
    rows: int
    length: int
    changes: dict[str, Any] = field(default_factory=dict)  # to the preset
    task: str = "training"  # or chat, evaluation, prompt
    lora_rank: int = 0
    device: str = "cuda"
    warmup: int = 5  # steps that are not timed
    steps: int = 20
    published: dict[str, Any] | None = None  # keys of a config.json, which then stands for the preset

    @property
    def json(self) -> dict[str, Any]:
        """The model's config.json."""
        return dict(self.published or write_config(self.config)[1])

    @property
    def overrides(self) -> list[str]:
        """The model, the device and the batch, for Stretto's commands."""
        keys = self.config.to_dict() if self.published else self.changes
        return [
            f"model={self.preset or 'pretrained'}",
            *(f"model.{key}={_typed(value)}" for key, value in keys.items()),
            f"device={self.device}",
            f"data.seq_len={self.length}",
            f"train.global_batch={self.rows}",
            f"train.micro_batch={self.rows}",
        ]

    @property
    def config(self) -> GPTConfig:
        if self.published:
            return read_config(self.published)[1]
        preset = OmegaConf.create((files("stretto.configs") / "model" / f"{self.preset}.yaml").read_text())
        return GPTConfig(**{**preset.model, **self.changes})

    @property
    def gpu(self) -> bool:
        return self.device == "cuda"

    def on(self, device: str, rows: int, length: int, **changes: Any) -> "Case":
        """This case on a GPU; on a CPU, the smaller one that the other arguments describe."""
        if device == "cuda":
            return self
        changes = {**self.changes, "vocab_size": 8192, **changes}
        return replace(self, rows=rows, length=length, changes=changes, device=device, warmup=4, steps=20)

    def __str__(self) -> str:
        config = self.config
        shape = f"{config.layers} layers of width {config.hidden_size}, vocabulary {config.vocab_size}"
        return f"{self.name} ({shape}; {self.rows} x {self.length} tokens)"


def _typed(value: Any) -> str:
    """As Hydra reads it: JSON without quotes or spaces."""
    return json.dumps(value, separators=(",", ":")).replace('"', "")


_SMALL_LLAMA = {"hidden_size": 256, "layers": 4, "heads": 4, "kv_heads": 2, "ffn_size": 1024}


def headline(device: str) -> list[Case]:
    gpt2 = Case("GPT-2", "gpt2-124m", 32, 1024).on(device, 4, 256, hidden_size=256, layers=4, heads=4)
    llama = Case("Llama", "llama-1b", 4, 4096).on(device, 2, 512, **_SMALL_LLAMA)
    chat = replace(llama, name="Chat fine-tuning", task="chat")
    return [gpt2, llama, chat, replace(chat, name="Chat fine-tuning with LoRA", lora_rank=16)]


def wide(device: str) -> list[Case]:
    narrow = {
        "hidden_size": 576,
        "layers": 30,
        "heads": 9,
        "kv_heads": 3,
        "ffn_size": 1536,
        "vocab_size": 49152,
    }
    qwen = {
        "hidden_size": 1024,
        "layers": 28,
        "heads": 16,
        "head_size": 128,
        "ffn_size": 3072,
        "qk_norm": True,
    }
    shapes = [
        Case("Tiny", "tiny", 16, 128, {"vocab_size": 257}).on(device, 16, 128, vocab_size=257),
        Case("Long context", "llama-1b", 1, 32768, {"layers": 8, "max_positions": 32768}).on(
            device, 1, 4096, hidden_size=128, layers=2, heads=2, kv_heads=1, ffn_size=512, vocab_size=2048
        ),
        Case("GPT-J", "gptj-6b", 4, 2048, {"layers": 6}).on(
            device, 3, 200, hidden_size=384, layers=2, heads=3, vocab_size=5040
        ),
        Case("Deep and narrow", "llama-1b", 12, 2048, narrow).on(
            device, 5, 160, hidden_size=144, layers=12, ffn_size=384
        ),
        Case("Qwen3", "llama-1b", 6, 2048, {**qwen, "vocab_size": 151936}).on(
            device, 2, 320, hidden_size=192, layers=3, heads=4, kv_heads=2, head_size=96, ffn_size=576
        ),
    ]
    return [replace(shape, task=task) for shape in shapes for task in ("training", "evaluation", "prompt")]
