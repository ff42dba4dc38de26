"""One model of each family, cut to a few layers: at its real widths for a GPU, and scaled down for a CPU."""

from dataclasses import dataclass
from typing import Any

from benchmarks.one_device.cases import Case

type Json = dict[str, Any]

LENGTH = 4096  # tokens in a row, on a GPU
# On a CPU, heads are halved in number and quartered in size, so that every matrix has an eighth of each side.
_DIVISORS = {
    2: "num_attention_heads num_key_value_heads num_global_key_value_heads "
    "linear_num_key_heads linear_num_value_heads",
    4: "head_dim global_head_dim query_pre_attn_scalar linear_key_head_dim linear_value_head_dim",
    8: "hidden_size intermediate_size hidden_size_per_layer_input sliding_window",
}
_DIVISOR_OF = {key: divisor for divisor, keys in _DIVISORS.items() for key in keys.split()}


@dataclass(frozen=True)
class Model:
    name: str
    layers: int  # of the whole model
    json: Json  # what its config.json sets, with the layers that are kept

    def scaled_down(self) -> Json:
        """The vocabulary also shrinks with the layers, so that the head keeps its share of the arithmetic."""
        json = {
            key: value // _DIVISOR_OF[key] if key in _DIVISOR_OF else value
            for key, value in self.json.items()
        }
        vocabulary = json["vocab_size"] * json["num_hidden_layers"] // self.layers // 8 // 64 * 64
        return json | {key: max(vocabulary, 320) for key in json if key.startswith("vocab_size")}

    def case(self, device: str, rows: int = 1) -> Case:
        if device == "cuda":
            return Case(self.name, "", rows, LENGTH, published=self.json, warmup=5, steps=10)
        return Case(
            self.name, "", rows, LENGTH // 8, published=self.scaled_down(), device=device, warmup=2, steps=4
        )


def _model(name: str, model_type: str, layers: tuple[int, int], sizes: tuple[int, ...], **more: Any) -> Model:
    """`layers` are those kept, which are whole periods of the model's pattern, and those that it has."""
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    json = {"model_type": model_type, "num_hidden_layers": layers[0]}
    return Model(name, layers[1], json | dict(zip(keys, sizes, strict=True)) | more)


MODELS = {
    "qwen3_5": _model(
        "Qwen3.5-4B",
        "qwen3_5_text",
        (8, 32),
        (2560, 9216, 16, 4, 248320),
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
    ),
    "gemma4": _model(
        "Gemma 4 E4B",
        "gemma4_text",
        (12, 42),
        (2560, 10240, 8, 2, 262144),
        head_dim=256,
        global_head_dim=512,
        sliding_window=512,
        num_kv_shared_layers=6,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262144,
        final_logit_softcapping=30.0,
    ),
    "gemma3": _model(
        "Gemma 3 4B",
        "gemma3_text",
        (6, 34),
        (2560, 10240, 8, 4, 262208),
        head_dim=256,
        query_pre_attn_scalar=256,
        sliding_window=1024,
    ),
    "ministral3": _model(
        "Ministral 3 3B",
        "ministral3",
        (4, 26),
        (3072, 9216, 32, 8, 131072),
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "phi3": _model(
        "Phi-4-mini",
        "phi3",
        (4, 32),
        (3072, 8192, 24, 8, 200064),
        partial_rotary_factor=0.75,
        tie_word_embeddings=True,
    ),
    "olmo2": _model("OLMo 2 7B", "olmo2", (4, 32), (4096, 11008, 32, 32, 100352)),
    "olmo3": _model("Olmo 3 7B", "olmo3", (4, 32), (4096, 11008, 32, 32, 100278), sliding_window=4096),
    "smollm3": _model("SmolLM3-3B", "smollm3", (4, 36), (2048, 11008, 16, 4, 128256)),
    "granite": _model(
        "Granite 3.3 2B",
        "granite",
        (4, 40),
        (2048, 8192, 32, 8, 49159),
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=0.015625,
        logits_scaling=8.0,
        tie_word_embeddings=True,
    ),
}
