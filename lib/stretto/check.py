"""Compare each fast path with its plain reference on this machine. It takes stretto.train's command line.

torchrun --nproc-per-node 2 -m stretto.check model=llama-1b data.seq_len=2048 parallel.tp=2
"""

from stretto.cli import Command
from stretto.config import TrainConfig
from stretto.errors import StrettoError


def work(config: TrainConfig) -> None:
    from stretto.checking.survey import survey
    from stretto.runtime.launch import joined

    with joined("cpu", config.parallel.timeout):
        failed = [row.name for row in survey(config) if row.failed]
    if failed:
        raise StrettoError(f"These checks failed: {', '.join(failed)}.")


command = Command("check", __doc__, TrainConfig, work)

if __name__ == "__main__":
    command.main()
