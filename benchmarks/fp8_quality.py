"""What fp8 costs in validation loss, against bf16, on the installed Python's own sources.

A GPU trains gpt2-124m. A CPU trains a small model, with the same casts and emulated matmuls.
"""

import argparse
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import quality
from stretto.planning import plan
from stretto.planning.measuring import device
from stretto.training import stored_plan

GPT2 = "model=gpt2-124m data.seq_len=1024 train.global_batch=16 train.micro_batch=16 optim.warmup=50"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    quality.add_options(parser, "fp8", steps=500)
    options, gpu = parser.parse_args(), torch.cuda.is_available()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with ExitStack() as stack:
        for module in () if gpu else (plan, device, stored_plan):  # which would refuse fp8 on a CPU
            stack.enter_context(mock.patch.object(module, "precision_on", lambda _, asked: asked.precision))
        print(quality.compare(GPT2 if gpu else quality.SMALL, "train.precision", ("bf16", "fp8"), options))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
