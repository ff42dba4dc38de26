"""What is trained, and where. A name may change a case's fields, as in `8x8k:rows=64:link=2.5`."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from benchmarks.data_parallel import LLAMA
from benchmarks.layouts.charges import causal_pairs
from stretto.nn import GPTConfig
from stretto.nn.costs import ATTENTION_BACKWARD

SHRINK = 32  # of widths, vocabulary and row length: arithmetic shrinks by its cube, and bytes by its square
CARD_FLOPS = 150e12
WIDER = 2  # the scale model's fp32 stands for bf16, in activations and in all that is sent, gradients too


def _llama(hidden: int, layers: int, heads: int, ffn: int, tied: bool = False) -> GPTConfig:
    sizes = {"hidden_size": hidden, "layers": layers, "heads": heads, "ffn_size": ffn, "head_size": None}
    return replace(LLAMA, vocab_size=128256, kv_heads=8, rope_base=500_000.0, tied=tied, **sizes)


MODELS = {
    "llama-1b": _llama(2048, 16, 32, 8192, tied=True),
    "llama-3b": _llama(3072, 28, 24, 8192, tied=True),
    "llama-8b": _llama(4096, 32, 32, 14336),
    "llama-70b": _llama(8192, 80, 64, 28672),
    "llama-512": LLAMA,  # for real cores
}


class Memory(NamedTuple):
    """Bytes of one rank's tensors."""

    peak: float
    state: float  # weights, gradients and Adam's moments, all in fp32
    real_state: float  # the same parameters' in mixed precision


@dataclass(frozen=True)
class Case:
    """Sizes and links are those of the real job. With `gflops`, a scale model stands for it."""

    model: str = "llama-8b"
    rows: int = 8
    length: int = 8192
    ranks: int = 8
    link: float = 15.0  # GB/s in each direction, for each rank
    nodes: int = 1
    network: float = 0.0  # GB/s in each direction, for each node; 0 is no limit
    # Of each rank of the scale model; at twice this, two cores barely keep up. 0 is for real cores.
    gflops: float = 0.5
    wire_ratio: float = 0.0  # in place of `link`: the rate at which TP's wire time is this times its compute
    gib: float = 0.0  # of each card, for Stretto to plan with; 0 is this machine's memory

    @property
    def on_any_card(self) -> "Case":
        """What the peers run, since they plan nothing. Results are compared within it."""
        return replace(self, gib=0.0)

    @property
    def is_scaled(self) -> bool:
        return self.gflops > 0

    @property
    def shrink(self) -> int:
        return SHRINK if self.is_scaled else 1

    @property
    def seq_len(self) -> int:
        return self.length // self.shrink

    @property
    def config(self) -> GPTConfig:
        real = MODELS[self.model]
        widths = ("vocab_size", "hidden_size", "head_size", "ffn_size")
        return replace(
            real,
            **{key: getattr(real, key) // self.shrink for key in widths},
            max_positions=self.seq_len,
            init_std=real.init_std * self.shrink**0.5,  # so that activations keep their size
        )

    @property
    def slowdown(self) -> float:
        """Seconds here for each second of the real job."""
        return CARD_FLOPS / SHRINK**3 / (self.gflops * 1e9) if self.is_scaled else 1.0

    def rate(self, real: float) -> float | None:
        """The bytes a second that stand for a link of `real` GB/s."""
        return real * 1e9 * (WIDER / SHRINK**2 / self.slowdown if self.is_scaled else 1) or None

    def real_bytes(self, memory: Memory) -> float:
        """On real cards, where all but the training state is in bf16."""
        return SHRINK**2 * (memory.real_state + (memory.peak - memory.state) / WIDER)

    def matmul_flops(self) -> dict[str, int]:
        """Of one row's forward pass, for each kind of sublayer. A row's last token has no target."""
        c = self.config
        attention = 2 * (c.heads + c.kv_heads) * c.head_size
        return {
            "attention": 2 * self.seq_len * c.hidden_size * attention,
            "feed_forward": 2 * self.seq_len * c.hidden_size * 3 * c.ffn_size,
            "head": 2 * (self.seq_len - 1) * c.hidden_size * c.vocab_size,
        }

    def attention_flops(self) -> int:
        """Of one row's forward pass through one layer."""
        return 4 * causal_pairs(self.seq_len, self.seq_len) * self.config.heads * self.config.head_size

    @property
    def flops(self) -> float:
        """The least that a step takes, over all ranks."""
        matmuls = self.matmul_flops()
        layer = 3 * (matmuls["attention"] + matmuls["feed_forward"])
        layer += (1 + ATTENTION_BACKWARD) * self.attention_flops()
        return self.rows * (self.config.layers * layer + 3 * matmuls["head"])

    def seconds(self, flops: float) -> float:
        """What the scale model's ranks take for so many, if they share them evenly and never wait."""
        return flops / self.ranks / (self.gflops * 1e9)

    @property
    def tp_bytes(self) -> float:
        """What a rank sends in a step of TP over all ranks: four ring all-reduces a block."""
        activation = 4 * self.rows * self.seq_len * self.config.hidden_size
        return 4 * self.config.layers * 2 * activation * (self.ranks - 1) / self.ranks


_REAL = Case("llama-512", length=512, ranks=2, link=0.05, gflops=0)
CASES = {
    "8x8k": Case(),
    "8x8k-slow": Case(link=2.5),
    "8x8k-fast": Case(link=300),
    "1x32k": Case(rows=1, length=32768),
    "2x32k": Case(rows=2, length=32768),
    "tied-3b": Case("llama-3b"),
    "tied-1b": Case("llama-1b", gflops=0.25),
    "two-nodes": Case(link=300, nodes=2, network=3.125),
    "real-8x512": _REAL,
    "real-1x4k": replace(_REAL, rows=1, length=4096, wire_ratio=2),
}


def without_card(name: str) -> str:
    """The name of the case's `on_any_card`."""
    return ":".join(word for word in name.split(":") if not word.startswith("gib="))


def parse_case(name: str) -> Case:
    """Raises a ValueError that says what is wrong with the name."""
    base, *changes = name.split(":")
    if base not in CASES:
        raise ValueError(f"{base} is not a case. Choose from {', '.join(CASES)}.")
    kinds, case = {key.name: key.type for key in fields(Case)}, CASES[base]
    for key, _, value in (change.partition("=") for change in changes):
        if key not in kinds:
            raise ValueError(f"{name}: a case has no {key}. Its keys are {', '.join(kinds)}.")
        case = replace(case, **{key: kinds[key](value)})
    if case.model not in MODELS:
        raise ValueError(f"{name}: choose the model from {', '.join(MODELS)}.")
    if min(case.rows, case.nodes, case.ranks - 1, case.seq_len - 1) < 1 or case.ranks % case.nodes:
        raise ValueError(f"{name} needs a row of two tokens or more, and two ranks or more in equal nodes.")
    if not case.is_scaled and (case.ranks, case.nodes) != (2, 1):
        raise ValueError(f"{name}: real cores come as two ranks on one link.")
    if case.gib < 0 or (case.gib and not case.is_scaled):
        raise ValueError(f"{name}: gib is the size of a card in the scale model, such as 8x8k:gib=24.")
    return case
