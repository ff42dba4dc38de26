"""Write a run's latest weights as a folder that transformers loads, or as an adapter for peft.

python -m stretto.export run_dir=runs/chat out=my-model
"""

from stretto.cli import Command
from stretto.config import ExportConfig
from stretto.runtime.progress import announce, is_first_rank


def work(config: ExportConfig) -> None:
    if is_first_rank():
        from stretto.inference.export import export_model

        export_model(config)
        announce(f"Wrote {config.out}.")


command = Command("export", __doc__, ExportConfig, work)

if __name__ == "__main__":
    command.main()
