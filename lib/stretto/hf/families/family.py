"""What a family declares, and the settings that many have in common."""

from dataclasses import dataclass, field

from stretto.hf.rules import Rule
from stretto.hf.settings import Json, Key, Setting


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    settings: tuple[Setting, ...]  # read in this order
    fixed: Json  # the GPTConfig fields that the architecture itself decides
    body: str  # the prefix of everything but the head; files saved from the bare model lack it
    blocks: str
    # Stretto's module to transformers' within the body or a block; a fused one may have several, by rows.
    modules: dict[str, str]
    rules: tuple[Rule, ...] = ()  # applied in this order
    delta_net: dict[str, str] = field(default_factory=dict)  # `modules` of a block with that mixer
    tensors: dict[str, str] = field(default_factory=dict)  # a block's tensors that have no module there
    # A block's tensors that lie side by side with the other blocks': their name in the body, and the axis.
    joined: dict[str, tuple[str, int]] = field(default_factory=dict)
    head: str = "lm_head"
    transposed: bool = False  # the blocks' matrices are stored [in, out]
    qkv_by_head: bool = False  # fused rows go q, k, v of head 0, then q, k, v of head 1, ...
    known: tuple[str, ...] = ()  # keys that other families refuse, and this one reads or may ignore
    needs_bos: bool = False  # it fails on text without a BOS token, though some of its tokenizers add none

    @property
    def embedding(self) -> str:
        return f"{self.body}.{self.modules['embedding']}"

    def usual_name(self, name: str) -> str:
        """A module's or a tensor's name as a whole model's files have it."""
        first, dot, rest = name.partition(".")
        if first in ("lm_head", self.head):
            return self.head + dot + rest
        return name if first == self.body else f"{self.body}.{name}"


def size_settings(
    vocab: int, positions: int, hidden: int, layers: int, heads: int, ffn: int, tied: bool = False
) -> tuple[Setting, ...]:
    return (
        Key("vocab_size", vocab, "vocab_size"),
        Key("max_position_embeddings", positions, "max_positions"),
        Key("hidden_size", hidden, "hidden_size"),
        Key("num_hidden_layers", layers, "layers"),
        Key("num_attention_heads", heads, "heads"),
        Key("intermediate_size", ffn, "ffn_size"),
        Key("attention_dropout", 0.0, "attention_dropout"),
        Key("tie_word_embeddings", tied, "tied"),
    )
