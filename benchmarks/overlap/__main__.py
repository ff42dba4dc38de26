"""The headline benchmark.

sudo python -m benchmarks.overlap                       # two CPU cores, a real shaped link
python -m benchmarks.overlap --link modelled            # one GPU, a modelled link
torchrun --nproc-per-node 8 -m benchmarks.overlap       # the machine's own GPUs and link
"""

import gc
import importlib.metadata
import os
import sys

import torch
import torch.distributed as dist

from benchmarks.links import namespaces
from benchmarks.links.link import Link
from benchmarks.links.modelled import ModelledLink
from benchmarks.links.real import RealLink
from benchmarks.links.shaped import ShapedLink
from benchmarks.overlap import report
from benchmarks.overlap.options import cases, parse
from benchmarks.overlap.race import Race
from benchmarks.overlap.results import Run
from stretto.ops.cpu import matmul
from stretto.runtime.faults import leave


def connect(kind: str, world: int) -> Link:
    if kind == "modelled":
        return ModelledLink(world, torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    return ShapedLink() if kind == "shaped" else RealLink()


def versions() -> dict[str, str]:
    packages = ("torch", "deepspeed", "megatron-core")
    return {name: found.version for name in packages for found in importlib.metadata.distributions(name=name)}


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    if options.link == "shaped" and "RANK" not in os.environ:
        with namespaces.joined_namespaces() as names:
            namespaces.run_ranks(names, ["-m", "benchmarks.overlap", "--link", "shaped", *arguments])
        return
    selected = cases(options)
    link = connect(options.link, max(workload.tp for workload in selected))
    # The peers' layers cannot use oneDNN in fp32, and the race is one of schedules, not of kernels.
    matmul.MKL_IS_SLOW = False
    run, first = Run(link.description, versions(), []), dist.get_rank() == 0
    if first:
        print(f"On a {link.description}.\n", flush=True)
    for workload, speeds in selected.items():
        race = Race(link, workload, options.contenders, check=not options.no_check)
        for result in race.run(speeds, options.repeats):
            run.results.append(result)
            if first:
                print(report.details(result), flush=True)
                run.save(options.out)
        del race  # its models must go before the next ones come
        gc.collect()
    link.settle()
    dist.destroy_process_group()
    if first:
        report.publish(options.out)


if __name__ == "__main__":
    main(sys.argv[1:])
    leave()
