"""Continue or answer prompts with a model, printing the text as it comes.

python -m stretto.generate run_dir=runs/chat prompt="'Hello, world'"
"""

from stretto.cli import Command
from stretto.config import GenerateConfig


def work(config: GenerateConfig) -> None:
    from stretto.inference.generation import generate

    generate(config)


command = Command("generate", __doc__, GenerateConfig, work, together=True)

if __name__ == "__main__":
    command.main()
