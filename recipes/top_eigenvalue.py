"""The Hessian eigenvalue of largest magnitude of a sharded model's loss, by power iteration.

torchrun --nproc-per-node 2 recipes/top_eigenvalue.py
"""

import os

import torch
import torch.distributed as dist

import stretto
from stretto import nn


def dot(shards, a, b, group):
    """Over the whole model. A value that several ranks hold counts on its owner alone."""
    total = sum((x * y).sum() * shard.owner for shard, x, y in zip(shards, a, b, strict=True))
    dist.all_reduce(total, group=group)
    return total


def top_eigenvalue(model, loss, group, steps=60):
    shards = nn.shards(model)
    parameters = [shard.parameter for shard in shards]
    grads = torch.autograd.grad(loss, parameters, create_graph=True)
    vector = [grad.detach() for grad in grads]  # a start on which the ranks already agree
    for _ in range(steps):
        length = dot(shards, vector, vector, group).sqrt()
        unit = [x / length for x in vector]
        vector = torch.autograd.grad(grads, parameters, unit, retain_graph=True)
    return dot(shards, unit, vector, group).item()


if __name__ == "__main__":
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group(device_id=device if device.type == "cuda" else None)
    torch.manual_seed(0)
    config = stretto.GPTConfig(vocab_size=256, hidden_size=32, layers=2, heads=4)
    model = stretto.GPT(config, group=dist.group.WORLD, slices=2, device=device)
    ids = torch.tensor([list(b"One slice computes while another one travels.")])
    value = top_eigenvalue(model, model.loss(ids, ids), dist.group.WORLD)
    if dist.get_rank() == 0:
        print(f"top eigenvalue: {value:.4f}")
    dist.destroy_process_group()
