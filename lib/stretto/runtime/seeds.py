"""Seeds that depend only on a place in the run, so that a resume or a recomputation repeats the masks."""

import numpy as np
import torch


def seed_of(*place: int) -> int:
    return int(np.random.SeedSequence(place).generate_state(1, np.uint64)[0])


def seed_dropout(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
