"""Who runs which case, and running each in a process of its own."""

import multiprocessing
import os
import pkgutil
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.one_device.cases import Case
from benchmarks.one_device.clock import Result
from stretto.ops.cpu.matmul import MKL_IS_SLOW

STRETTO, COMPILED, SAME_PRODUCTS = "Stretto", "Stretto, compiled", "Stretto, without oneDNN"


@dataclass(frozen=True)
class Contender:
    name: str
    function: str  # as module:name within this package; only the worker imports it
    options: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # "gpu", "fp8" and packages
    families: tuple[str, ...] = ()  # empty for all

    @property
    def ours(self) -> bool:
        return self.function == "ours:run"

    @property
    def fp8(self) -> bool:
        return "fp8" in self.needs

    def obstacle(self, case: Case) -> str | None:
        family = case.json["model_type"]
        if self.families and family not in self.families:
            return f"does not support {family}"
        if "gpu" in self.needs and not case.gpu:
            return "needs a GPU"
        if self.fp8 and torch.cuda.get_device_capability() < (8, 9):
            return "needs a GPU with fp8"
        missing = [need for need in self.needs if need not in ("gpu", "fp8") and find_spec(need) is None]
        return f"needs {', '.join(missing)} installed" if missing else None


def contenders(case: Case, overrides: tuple[str, ...]) -> list[Contender]:
    ours = [Contender(STRETTO, "ours:run", {"overrides": overrides})]
    if not case.gpu:  # where that is not the default
        ours.append(Contender(COMPILED, "ours:run", {"overrides": overrides, "compiled": True}))
    if MKL_IS_SLOW and not case.gpu:  # to show what is owed to that one kernel
        ours.append(Contender(SAME_PRODUCTS, "ours:run", {"overrides": overrides, "onednn": False}))
    liger = {"needs": ("gpu", "liger_kernel"), "families": ("llama", "qwen3")}
    if case.task == "chat":
        packed = {"padding_free": True}
        return [
            *ours,
            Contender("Trainer, defaults", "hf:trainer"),
            Contender("Trainer, padding-free, SDPA", "hf:trainer", packed),
            *(
                Contender(
                    f"Trainer, padding-free, Liger, {name}",
                    "hf:trainer",
                    {**packed, "liger": True, "attention": name},
                    **liger,
                )
                for name in ("varlen", "flex_attention")
            ),
            Contender(
                "Trainer, padding-free, compiled, varlen",
                "hf:trainer",
                {**packed, "compiled": True, "attention": "varlen"},
                ("gpu",),
            ),
        ]
    everyone = [
        *ours,
        Contender("transformers", "hf:loop"),
        Contender("transformers, compiled", "hf:loop", {"compiled": True}),
        Contender("transformers, Liger", "hf:loop", {"liger": True}, **liger),
    ]
    if case.gpu and case.rows * case.length < 4096:  # larger steps hide the time of launching kernels
        everyone.append(Contender("transformers, CUDA graphs", "hf:loop", {"compiled": True, "graphs": True}))
    if case.task != "training":
        return everyone
    imports = ("torchtitan", "torchdata", "tyro", "datasets")
    titan = Contender("torchtitan", "titan:run", needs=("gpu", *imports), families=("llama",))
    torchao = ("gpu", "fp8", "torchao")
    # Those that the targets name come first, in case the time runs out.
    return [
        *ours,
        titan,
        *everyone[len(ours) :],
        Contender(
            "Stretto, fp8", "ours:run", {"overrides": (*overrides, "train.precision=fp8")}, ("gpu", "fp8")
        ),
        replace(titan, name="torchtitan, fp8", options={"fp8": True}, needs=(*torchao, *imports)),
        # torchao converts Linear layers, which transformers' GPT-2 lacks.
        Contender(
            "transformers, compiled, fp8", "hf:loop", {"compiled": True, "fp8": True}, torchao, ("llama",)
        ),
    ]


def measure(
    contender: Contender, case: Case, cache: Path, log: Path, preloaded: bool = False
) -> tuple[Result, float] | str:
    """The result and the seconds to the first step, or why there is none.

    `cache` is for compiled kernels. `preloaded` saves each process its imports, and so spoils those seconds.
    """
    if obstacle := contender.obstacle(case):
        return f"skipped: {obstacle}"
    context = multiprocessing.get_context("forkserver" if preloaded else "spawn")
    context.set_forkserver_preload(
        ["benchmarks.one_device.hf", "transformers.modeling_utils", "stretto.training.trainer"]
    )
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
        start = time.time()
        try:
            result = pool.submit(_work, contender, case, Path(folder), cache, log).result()
        except (
            Exception,
            SystemExit,
        ) as error:  # a peer that fails or runs out of memory is a row of the table
            return f"failed: {traceback.format_exception_only(error)[0].splitlines()[0][:100]} (see {log})"
    return result, result.first_step_at - start


def _work(contender: Contender, case: Case, folder: Path, cache: Path, log: Path) -> Result:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"), TRITON_CACHE_DIR=str(cache / "triton"))
    if not contender.ours:  # eager peers come near 80 GB, where fragments would end them
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    torch._logging.set_logs(recompiles=True)  # one after the warm-up spoils a figure
    with log.open("a") as file:
        print(f"\n# {case.name}, {case.task}: {contender.name}", file=file, flush=True)
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        return pkgutil.resolve_name(f"benchmarks.one_device.{contender.function}")(
            case, folder, **contender.options
        )
    except Exception:
        traceback.print_exc()
        raise
