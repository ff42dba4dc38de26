"""Your own model, sublayer and loop, with overlapped tensor parallelism.

torchrun --nproc-per-node 2 recipes/custom_model.py
"""

import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

from stretto import nn


class SquaredReLU(torch.nn.Module):
    """A sublayer: column-parallel, anything local, row-parallel. It knows nothing of slices."""

    def __init__(self, width, group):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(width))  # ordinary parameters just work
        self.up = nn.ColumnParallelLinear(width, 4 * width, group=group)
        self.down = nn.RowParallelLinear(4 * width, width, group=group)

    def forward(self, x):
        return self.down(self.up(x * self.gain).relu().square())


class Model(torch.nn.Module):
    def __init__(self, group, width=64, heads=4, layers=2):
        super().__init__()
        blocks = [
            nn.DecoderBlock(
                nn.Attention(width, heads, group=group, rotary=nn.Rotary(width // heads)),
                SquaredReLU(width, group),
                nn.RMSNorm(width),
                nn.RMSNorm(width),
            )
            for _ in range(layers)
        ]
        self.embedding = torch.nn.Embedding(256, width)
        self.decoder = nn.ParallelContextDecoder(blocks, nn.RMSNorm(width), slices=2)
        self.head = nn.VocabParallelHead(width, 256, group=group)

    def forward(self, ids):
        return self.head(self.decoder(self.embedding(ids[:, :-1])), ids[:, 1:]) / ids[:, 1:].numel()


def train(group, device, steps=40):
    torch.manual_seed(0)  # every rank starts from the same weights and draws the same batches
    model = Model(group).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    rows = torch.tensor(list(topics["types"].encode()), device=device).unfold(0, 65, 1)
    for _ in range(steps):
        loss = model(rows[torch.randint(len(rows), (8,))])
        loss.backward()
        nn.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group(device_id=device if device.type == "cuda" else None)
    for step, loss in enumerate(train(dist.group.WORLD, device), 1):
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")
    dist.destroy_process_group()
