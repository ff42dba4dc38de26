"""Tokenise and pack data ahead of training, which otherwise does it on first use.

It takes the same command line as stretto.train, and acts on the keys below.

    python -m stretto.prepare data.train=corpus/ data.tokenizer=openai-community/gpt2 data.seq_len=1024
"""

from stretto.cli import Command
from stretto.config import TrainConfig
from stretto.data import load_tokenizer, prepare
from stretto.runtime.progress import announce


def work(config: TrainConfig) -> None:
    tokenizer = load_tokenizer(config.tokenizer)
    for split in ("train", "valid"):
        if rows := prepare(config.data, tokenizer, split):
            announce(f"data.{split}: {rows.summary()}\n  in {rows.folder}")


command = Command("prepare", __doc__, TrainConfig, work, shown=("data.", "model.pretrained"))

if __name__ == "__main__":
    command.main()
