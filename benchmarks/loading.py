"""How much anonymous memory `GPT.from_pretrained` adds to each rank, beside that rank's share of the weights.

Anonymous memory is what the system cannot drop; pages of the mapped files are not part of it. Linux only.
"""

import argparse
import math
import re
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from stretto.hf import GPT
from stretto.nn import GPTConfig, shards

MIB = 2**20


def anonymous_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def with_peak_growth(load: Callable[[], GPT]) -> tuple[GPT, int]:
    """Linux keeps no high-water mark for anonymous memory, so a thread samples it every millisecond."""
    done = threading.Event()

    def watch() -> int:
        peak = 0
        while not done.wait(0.001):
            peak = max(peak, anonymous_bytes())
        return max(peak, anonymous_bytes())

    with ThreadPoolExecutor(1) as pool:
        before, peak = anonymous_bytes(), pool.submit(watch)
        try:
            model = load()
        finally:
            done.set()
        return model, peak.result() - before


def measure(rank: int, tp: int, name: str, dtype: torch.dtype, scratch: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=tp)
    group = dist.group.WORLD
    GPT.from_pretrained(
        scratch / "tiny", group=group
    )  # modules that are imported on first use are not weights
    model, added = with_peak_growth(lambda: GPT.from_pretrained(name, group=group, dtype=dtype))
    share = sum(parameter.nbytes for parameter in model.parameters())
    limit = 1.3 * share + max(math.prod(shard.shape) for shard in shards(model)) * dtype.itemsize
    sizes = " | ".join(f"{size / MIB:,.0f}" for size in (share, added, limit))
    for turn in range(tp):
        if turn == rank:
            print(f"| {name} | {tp} | {rank} | {sizes} | {added / share:.2f} |", flush=True)
        dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
    )
    parser.add_argument("--tp", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    print(f"Loading in {args.dtype}, in MiB. The limit is 1.3 times the share plus the largest tensor.\n")
    print("| Model | TP | Rank | Share | Added at the peak | Limit | Added / share |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for name in args.models:
        for tp in args.tp:
            with tempfile.TemporaryDirectory() as scratch:
                GPT(GPTConfig(64, 4 * tp, layers=1, heads=tp)).save_pretrained(Path(scratch, "tiny"))
                torch.multiprocessing.spawn(
                    measure, (tp, name, getattr(torch, args.dtype), Path(scratch)), tp
                )


if __name__ == "__main__":
    main()
