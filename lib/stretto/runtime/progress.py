"""A progress bar on a terminal, and plain lines anywhere else."""

import os
import sys
import time

from tqdm import tqdm

BAR = "{n_fmt}/{total_fmt} {bar} {remaining} left{postfix}"


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def announce(text: str) -> None:
    """Print once for the whole job, above the progress bar if there is one."""
    if is_first_rank():
        tqdm.write(text)
        sys.stdout.flush()


class Progress:
    def __init__(self, done: int, steps: int, every: int) -> None:
        self.done, self.steps, self.every, self.start = done, steps, every, time.monotonic()
        self.bar = tqdm(
            initial=done, total=steps, bar_format=BAR, dynamic_ncols=True, file=sys.stdout, disable=None
        )

    def write(self, record: dict[str, float]) -> None:
        step = record["step"]
        status = (
            f"loss {record['loss']:.4f}, {record['tokens_per_s']:,.0f} tokens/s, "
            f"utilisation {record['utilisation']:.0%}"
        )
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update()
        elif step % self.every == 0 or step in (self.done + 1, self.steps):
            left = (time.monotonic() - self.start) / (step - self.done) * (self.steps - step)
            print(f"step {step}/{self.steps}: {status}, {tqdm.format_interval(left)} left", flush=True)
        if "valid_loss" in record:
            tqdm.write(f"step {step}/{self.steps}: validation loss {record['valid_loss']:.4f}")

    def close(self) -> None:
        self.bar.close()
