"""Tokenise and pack data ahead of training, which otherwise does it on first use.

It takes the same command line as stretto.train, and acts on the keys below.

    python -m stretto.prepare data.train=corpus/ data.tokenizer=openai-community/gpt2 data.seq_len=1024
    python -m stretto.prepare model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct data.train=a.jsonl show=3
"""

from stretto.cli import Command
from stretto.config import PrepareConfig
from stretto.data import prepare
from stretto.data.tokens.preview import preview
from stretto.runtime.progress import announce


def work(config: PrepareConfig) -> None:
    from stretto.planning.blueprint import position_limit, tokenizer_of  # only now, as it imports torch

    tokenizer = tokenizer_of(config)
    train = prepare(config.data, tokenizer, "train", limit=position_limit(config.model))
    assert train is not None
    valid = prepare(config.data, tokenizer, "valid", origin=train.origin)
    if config.show:
        announce(preview([folder.parent for folder in train.folders], tokenizer, config.show))
    for split, rows in (("train", train), ("valid", valid)):
        if rows:
            announce("\n  in ".join([f"data.{split}: {rows.summary()}", *map(str, rows.folders)]))


command = Command("prepare", __doc__, PrepareConfig, work, shown=("show", "data.", "model.pretrained"))

if __name__ == "__main__":
    command.main()
