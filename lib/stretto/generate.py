"""Continue or answer prompts with a model, printing the text as it comes.

python -m stretto.generate run_dir=runs/chat prompt="'Hello, world'"
"""

from stretto.cli import Command
from stretto.config import GenerateConfig


def work(configs: list[GenerateConfig]) -> None:
    from stretto.inference.generation import generate
    from stretto.runtime.launch import in_turn, joined

    with joined(configs[0].device, configs[0].parallel.timeout):
        for config in in_turn(configs):
            generate(config)


command = Command("generate", __doc__, GenerateConfig, work)

if __name__ == "__main__":
    command.main()
