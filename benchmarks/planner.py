"""Whether the planner's word on memory holds under a real cap, and how long a large dry run takes.

caps:     stretto.train on two CPU ranks, each under `ulimit -d`, in the chosen layout and as plain replicas.
          Where it says that the job does not fit, its first advice that needs no more ranks is followed.
dry-run:  the whole command for a config.json of Llama 3.1 405B's shape, on 1,024 described GPUs.

For the speed of the chosen layouts, see `python -m benchmarks.layouts --grid`.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.runs import metrics
from benchmarks.tables import table

GIB = 2**30
LLAMA = "model=llama-1b model.vocab_size=4096 model.tied=false model.heads=8 model.kv_heads=8"
JOBS = {
    "wide": f"{LLAMA} model.hidden_size=768 model.ffn_size=2048 model.layers=8 data.seq_len=256 "
    "train.global_batch=8",
    "long": f"{LLAMA} model.hidden_size=256 model.ffn_size=2048 model.layers=12 data.seq_len=4096 "
    "train.global_batch=2",
}
JOBS["zero-3"] = f"{JOBS['wide']} parallel.zero=3"
REPLICAS = "parallel.tp=1 parallel.pp=1 parallel.zero=1 train.recompute=none"
LLAMA_405B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
CLUSTER = (
    "cluster.ranks=1024 cluster.gpu_gib=80 cluster.tflops=650 cluster.bus_gbs=370 cluster.network_gbs=400"
)


class Outcome(NamedTuple):
    summary: dict[str, str]
    steps: int  # that were logged
    saved: bool

    def cells(self) -> list[str]:
        layout = self.summary["layout"].split(", ")[1] + ", " + self.summary["plan"].split(", ")[-1]
        memory = self.summary["memory"].partition(" a rank")[0].removeprefix("about ")
        ended = "trained and saved" if self.saved else f"failed after {self.steps} steps"
        return [layout, memory, self.summary["fits"].partition(",")[0], ended]

    @property
    def advice(self) -> str | None:
        lines = re.findall(r"with (.*)", self.summary["fits"])
        return next((line for line in lines if "=" in line and " ranks" not in line), None)


def read_summary(output: str) -> dict[str, str]:
    return dict(re.findall(r"^(?=[a-z_ ]{10} \S)([a-z_]+) +(.*(?:\n {11}.*)*)", output, re.MULTILINE))


def train_under(cap: float, overrides: str) -> Outcome:
    """The cap, in GiB, is on all that each process maps for its data, torch's own included."""
    with tempfile.TemporaryDirectory() as folder:
        command = (
            "-m torch.distributed.run --standalone --nproc-per-node 2 -m stretto.train "
            f"device=cpu {overrides} "
            f"data.train={argparse.__file__} data.format=text data.cache_dir={folder}/cache train.steps=2 "
            f"log.tensorboard=false run_dir={folder}/run"
        )
        done = subprocess.run(
            [sys.executable, *command.split()],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (int(cap * GIB),) * 2),
            capture_output=True,
            text=True,
        )
        if "fits" not in (summary := read_summary(done.stdout)):
            sys.exit(f"The job ended before its summary:\n{done.stderr[-3000:]}")
        return Outcome(summary, len(metrics(f"{folder}/run")), done.returncode == 0)


def caps(options: argparse.Namespace) -> str:
    rows = []

    def add(job: str, cap: float, label: str, overrides: str) -> Outcome:
        outcome = train_under(cap, f"{JOBS[job]} {overrides}")
        rows.append([job, f"{cap:g}", label, *outcome.cells()])
        print(*rows[-1], sep="; ", file=sys.stderr, flush=True)
        return outcome

    for job in options.jobs:
        for cap in options.caps:
            if advice := add(job, cap, "none", "").advice:
                add(job, cap, f"as advised: {advice}", advice)
        if "parallel." not in JOBS[job]:
            add(job, min(options.caps), "replicas", REPLICAS)
    return table(["job", "cap, GiB", "layout keys", "layout", "estimate", "said to fit", "result"], rows)


def dry_run(options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_405B))
        command = (
            f"-m stretto.train model.pretrained={folder} data.seq_len=8192 train.global_batch=2048 "
            f"train.steps=10000 dry_run=true {CLUSTER} run_dir={folder}/run"
        )
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, *command.split()], text=True)
    return f"{output}\nThe command took {time.perf_counter() - start:.1f} s."


def main() -> None:
    parts = {"caps": caps, "dry-run": dry_run}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--caps", nargs="+", type=float, default=[2.6, 2.2, 1.8], help="GiB for each rank")
    options = parser.parse_args()
    for part in options.parts:
        print(parts[part](options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
