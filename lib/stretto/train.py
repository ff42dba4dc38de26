"""Train or fine-tune a GPT. The same command on the same run_dir resumes.

torchrun --nproc-per-node 2 -m stretto.train data.train=corpus/ parallel.tp=2 run_dir=runs/first
"""

from stretto.cli import Command
from stretto.config import TrainConfig
from stretto.runtime.heap import without_collections


def work(config: TrainConfig) -> float | bool | None:
    if config.dry_run:
        with without_collections():
            from stretto.training.dry_run import dry_run

        dry_run(config)
        return None

    from stretto.checking.proof import prove
    from stretto.training.outcome import final_loss
    from stretto.training.trainer import train

    return final_loss(config.run_dir) if train(config, prove) else False


command = Command("train", __doc__, TrainConfig, work, together=True, owns_run_dir=True)

if __name__ == "__main__":
    command.main()
