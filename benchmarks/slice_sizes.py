"""One device's speed and memory on one long row, by the size of its slices, beside the whole row.

"Kept" slices run as on a rank of a pipeline that recomputes nothing. Overrides are those of stretto.train.
"""

import argparse
import gc
import time
from dataclasses import replace

import torch

from benchmarks.tables import row, table
from stretto.checking.survey import describe
from stretto.cli.compose import Composer
from stretto.comm.mesh import Mesh
from stretto.config import TrainConfig
from stretto.data import Batch
from stretto.overlap.pipeline import Kind
from stretto.planning.estimate import memory
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.kernels import kernels_of
from stretto.planning.plan import engine_options, make_plan, model_options
from stretto.runtime.launch import choose_device
from stretto.training.engines import build_engine

HEADER = ["Slices", "Mean tokens", "Activations", "Tokens/s", "Peak GiB", "Estimated GiB", "First step, s"]


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slice_sizes", description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--preset", default="llama-1b")
    parser.add_argument("--tokens", type=int, default=32768, help="in the row")
    parser.add_argument("--slices", type=int, nargs="+", default=[16, 32, 8, 64])
    parser.add_argument("--steps", type=int, default=2, help="that are timed, after the first")
    return parser.parse_args(arguments)


def measure(overrides: list[str], keeps: bool, steps: int) -> list[str]:
    """The last four cells of a row. With `keeps`, the schedule loses its recomputations."""
    config, blueprint = describe(Composer(TrainConfig).load(overrides))
    device, tokens = choose_device(config.device), config.data.seq_len
    assert tokens
    facts = ModelFacts.of(blueprint, 1)
    plan = make_plan(config, facts, Hardware.of(device, 1))
    estimate = "" if keeps else f"{sum(memory(facts, plan, tokens).values()) / GIB:.1f}"
    if keeps and (pipeline := plan.pipeline):
        actions = [action for action in pipeline.timeline.actions if action.kind is not Kind.RECOMPUTE]
        plan = replace(plan, pipeline=replace(pipeline, timeline=replace(pipeline.timeline, actions=actions)))
    ids = torch.randint(facts.blueprint.architecture.vocab_size, (1, tokens))
    batch, module, times = Batch(ids, ids, torch.tensor([0, tokens])), torch.get_device_module(device), []
    with kernels_of(plan):
        model = facts.blueprint.build(None, **model_options(config, facts, plan))
        fill = facts.blueprint.start(model, 0)
        engine = build_engine(model, fill, Mesh(1, device), config.optim, **engine_options(plan))
        try:
            for step in range(1 + steps):
                if step == 1 and device.type == "cuda":  # the compiler's tuning takes memory too
                    torch.cuda.reset_peak_memory_stats()
                module.synchronize()
                start = time.perf_counter()
                engine.accumulate([batch], 1 / tokens)
                engine.step(1e-4)
                module.synchronize()
                times.append(time.perf_counter() - start)
        finally:
            engine.release()
    peak = f"{torch.cuda.max_memory_allocated() / GIB:.1f}" if device.type == "cuda" else "not measured"
    return [f"{tokens * steps / sum(times[1:]):,.0f}", peak, estimate, f"{times[0]:.0f}"]


def main() -> None:
    options = parse()
    tokens = options.tokens
    job = f"model={options.preset} model.max_positions={tokens} data.seq_len={tokens} train.global_batch=1"
    cases = [(count, "slice", keeps) for keeps in (False, True) for count in options.slices]
    # The baseline comes early, in case time runs out.
    cases = [cases[0], (1, "full", False), *cases[1:], (1, "none", False)]
    print(f"One row of {tokens:,} tokens of {options.preset}, without CUDA graphs.\n")
    print(table(HEADER, []), flush=True)
    for slices, recompute, keeps in cases:
        own = f"parallel.slices={slices} train.recompute={recompute} train.graphs=false"
        try:
            cells = measure([*job.split(), *own.split(), *options.overrides], keeps, options.steps)
        except torch.OutOfMemoryError:
            cells = ["out of memory", "", "", ""]
        activations = "kept" if keeps or recompute == "none" else f"`train.recompute={recompute}`"
        print(row([slices, tokens // slices, activations, *cells]), flush=True)
        gc.collect()  # engines lie in reference cycles
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
