"""Where each step's numbers go. Every writer forgets the steps that a resumed run is about to repeat."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.runtime.progress import Progress
from stretto.training.run_folder import CURVES, METRICS

type StepMetrics = dict[str, float]


class MetricsWriter(Protocol):
    def write(self, metrics: StepMetrics) -> None: ...
    def close(self) -> None: ...


class JsonLines:
    def __init__(self, path: Path, done: int) -> None:
        self.file = path.open("a+b", buffering=0)
        self.file.seek(0)
        # Cut after the last whole line to keep. A kill or a power cut may have left scraps anywhere.
        lines = re.finditer(rb'\{"step": (\d+),[^{}\n]*\}\r?\n', self.file.read())
        self.file.truncate(max((line.end() for line in lines if int(line[1]) <= done), default=0))

    def write(self, metrics: StepMetrics) -> None:
        self.file.write(json.dumps(metrics).encode() + b"\n")

    def close(self) -> None:
        self.file.close()


class TensorBoard:
    def __init__(self, folder: Path, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), purge_step=done + 1)

    def write(self, metrics: StepMetrics) -> None:
        for name, value in metrics.items():
            if name != "step":
                self.writer.add_scalar(name, value, metrics["step"])
        self.writer.flush()  # or a kill would leave a gap before the checkpoint

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, config: TrainConfig, run_id: str) -> None:
        try:
            import wandb
        except ImportError:
            raise StrettoError("log.wandb needs the wandb package: pip install wandb.") from None
        folder = Path(config.run_dir)
        self.run = wandb.init(
            project=config.log.wandb, id=run_id, name=folder.name, dir=folder, resume="allow"
        )
        self.run.config.update(asdict(config), allow_val_change=True)
        self.first = self.run.step  # its history can only grow, so repeated steps are not sent again

    def write(self, metrics: StepMetrics) -> None:
        if metrics["step"] >= self.first:
            self.run.log(metrics, step=metrics["step"], commit=True)

    def close(self) -> None:
        self.run.finish()


def _open_writers(config: TrainConfig, run_id: str, done: int) -> Iterator[MetricsWriter]:
    folder = Path(config.run_dir)
    if config.log.wandb:
        yield WeightsAndBiases(config, run_id)
    if config.log.tensorboard:
        yield TensorBoard(folder / CURVES, done)
    yield JsonLines(folder / METRICS, done)
    yield Progress(done, config.train.steps or 0, config.log.every)


@contextmanager
def recording(
    config: TrainConfig, rank: int, run_id: str, done: int
) -> Iterator[Callable[[StepMetrics], None]]:
    """Yields a function that records the steps after `done`. Only rank 0 writes."""
    with ExitStack() as stack:
        wanted = _open_writers(config, run_id, done) if rank == 0 else ()
        writers = [stack.enter_context(closing(writer)) for writer in wanted]

        def record(values: StepMetrics) -> None:
            for writer in writers:
                writer.write(values)

        yield record
