"""The cards and the versions that a part's figures belong to."""

import importlib.metadata
import platform
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass

import torch

PACKAGES = (
    *("torch", "triton", "transformers", "hydra-core", "deepspeed"),
    *("torchtitan", "torchao", "liger-kernel", "megatron-core"),
)


@dataclass(frozen=True)
class Machine:
    names: list[str]  # of the cards
    versions: dict[str, str | None]

    @classmethod
    def here(cls) -> "Machine":
        cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
        names = [torch.cuda.get_device_name(card) for card in range(cards)]
        versions: dict[str, str | None] = {"Python": platform.python_version()}
        if names:
            versions |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
        if names and shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
            versions["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.strip()
        for name in PACKAGES:
            versions[name] = next((d.version for d in importlib.metadata.distributions(name=name)), None)
        return cls(names, versions)

    @property
    def cards(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        cards = ", ".join(f"{count} x {name}" for name, count in Counter(self.names).items())
        where = cards or "**A rehearsal on a CPU at small sizes, as torch sees no GPU. Publish none of it**"
        present = ", ".join(f"{name} {version}" for name, version in self.versions.items() if version)
        absent = ", ".join(name for name, version in self.versions.items() if not version)
        return f"{where}. {present}." + (f" Not installed: {absent}." if absent else "")
