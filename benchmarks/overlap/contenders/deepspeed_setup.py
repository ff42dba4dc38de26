"""What Domino and AutoTP both need before they run."""

import logging

import deepspeed
import torch.distributed as dist


def start_deepspeed() -> None:
    deepspeed.logger.setLevel(logging.ERROR)
    # On a CPU DeepSpeed would build an all-reduce over shared memory, which goes round the link.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
