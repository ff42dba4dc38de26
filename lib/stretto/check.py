"""Compare each fast path with its plain reference on this machine. It takes the command line of stretto.train.

torchrun --nproc-per-node 2 -m stretto.check model=llama-1b data.seq_len=2048 parallel.tp=2
"""

from stretto.cli import Command
from stretto.config import TrainConfig
from stretto.errors import StrettoError


def work(configs: list[TrainConfig]) -> None:
    from stretto.checking.survey import survey
    from stretto.runtime.launch import joined

    with joined("cpu", configs[0].parallel.timeout):
        failed = [row.name for config in configs for row in survey(config) if row.failed]
    if failed:
        raise StrettoError(f"These checks failed: {', '.join(failed)}.")


command = Command("check", __doc__, TrainConfig, work)

if __name__ == "__main__":
    command.main()
