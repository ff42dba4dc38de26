"""The bytes that a replica sends in one step for the embedding's gradient, dense and row-sparse.

They are the kernel's count of what the process wrote to its Gloo sockets (Linux only). Ids are uniformly
random, which is the worst case: real text repeats its tokens.
"""

import argparse
import re
from pathlib import Path

import torch

from benchmarks.replicas import MIB, on_replicas, random_batch, start
from benchmarks.tables import table
from stretto.comm.mesh import Mesh
from stretto.nn import GPTConfig, LanguageModel


def written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def one_step(mesh: Mesh, config: GPTConfig, tokens: int, kind: str) -> tuple[int, torch.Tensor]:
    """The bytes sent, and the embedding afterwards."""
    model = LanguageModel(config, sparse_embedding=kind == "sparse", device="meta")
    model.embedding.requires_grad_(kind != "frozen")
    engine = start(model, mesh)
    batch = random_batch(config, tokens // mesh.replicas // 128, 128, mesh.replica)
    before = written()
    engine.accumulate([batch], 1 / tokens)
    engine.step(1e-3)
    return written() - before, model.embedding.weight.detach()


def measure(mesh: Mesh, config: GPTConfig, tokens: int) -> str:
    others, _ = one_step(mesh, config, tokens, "frozen")
    (dense, expected), (sparse, weight) = (
        one_step(mesh, config, tokens, kind) for kind in ("dense", "sparse")
    )
    rows = [
        [
            kind,
            f"{sent / MIB:,.2f}",
            f"{(sent - others) / MIB:,.2f}",
            f"{(dense - others) / (sent - others):.1f}x",
        ]
        for kind, sent in (("dense", dense), ("row-sparse", sparse))
    ]
    error = (weight - expected).norm() / expected.norm()
    header = ["Gradient", "Whole step, MiB", "Embedding, MiB", "Fewer embedding bytes"]
    return f"{table(header, rows)}\n\nThe two updated embeddings differ by {error:.1e} of their norm."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=128_256)
    parser.add_argument("--tokens", type=int, default=4096, help="in one step, over all replicas")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--replicas", type=int, default=2)
    args = parser.parse_args()
    config = GPTConfig(args.vocab, args.hidden, layers=1, heads=2, max_positions=128, tied=False)
    print(f"Vocabulary {args.vocab:,}, {args.tokens:,} tokens a step, {args.replicas} replicas.")
    print("The embedding's bytes are those beyond a step in which it is frozen.\n")
    print(on_replicas(args.replicas, "cpu", measure, config, args.tokens))


if __name__ == "__main__":
    main()
