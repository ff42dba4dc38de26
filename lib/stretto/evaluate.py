"""Print a model's loss and perplexity on some data. With run_dir, the data keys default to the run's.

python -m stretto.evaluate run_dir=runs/chat data.valid=held-out.jsonl
"""

from stretto.cli import Command
from stretto.config import EvaluateConfig


def work(config: EvaluateConfig) -> float:
    from stretto.inference.evaluation import evaluate

    return evaluate(config)


command = Command("evaluate", __doc__, EvaluateConfig, work, together=True)

if __name__ == "__main__":
    command.main()
