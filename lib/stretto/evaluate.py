"""Print a model's loss and perplexity on some data. With run_dir, the data keys default to the run's.

python -m stretto.evaluate run_dir=runs/chat data.valid=held-out.jsonl
"""

from stretto.cli import Command
from stretto.config import EvaluateConfig


def work(configs: list[EvaluateConfig]) -> None:
    from stretto.inference.evaluation import evaluate
    from stretto.runtime.launch import in_turn, joined

    with joined(configs[0].device, configs[0].parallel.timeout):
        for config in in_turn(configs):
            evaluate(config)


command = Command("evaluate", __doc__, EvaluateConfig, work)

if __name__ == "__main__":
    command.main()
