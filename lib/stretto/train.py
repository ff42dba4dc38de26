"""Train or fine-tune a GPT. The same command on the same run_dir resumes.

torchrun --nproc-per-node 2 -m stretto.train data.train=corpus/ parallel.tp=2 run_dir=runs/first
"""

from stretto.cli import Command
from stretto.config import TrainConfig


def work(configs: list[TrainConfig]) -> None:
    from stretto.planning.summary import dry_run
    from stretto.runtime.launch import in_turn, joined
    from stretto.training.trainer import train

    for config in configs:
        if config.dry_run:
            dry_run(config)
    if jobs := [config for config in configs if not config.dry_run]:
        with joined(jobs[0].device, jobs[0].parallel.timeout):
            for config in in_turn(jobs):
                if not train(config):
                    break


command = Command("train", __doc__, TrainConfig, work)

if __name__ == "__main__":
    command.main()
