"""The same English text for every contender, as bytes, so that no tokenizer has to be downloaded."""

import itertools
import json
import random
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from benchmarks.one_device.cases import Case
from stretto.data import DataConfig, load_tokenizer

END = "<|endoftext|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_TEXT = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore").decode()


def _text(length: int) -> str:
    return (_TEXT * (length // len(_TEXT) + 1))[:length]


def _tokens(case: Case) -> int:
    return (case.warmup + case.steps) * case.rows * case.length


def batches(case: Case) -> Tensor:
    """[steps, rows, length], the warm-up included."""
    return torch.tensor(list(_text(_tokens(case)).encode())).view(-1, case.rows, case.length)


def chats_per_step(case: Case) -> int:
    """Conversations average an eighth of a row, so this many are as many tokens as a step of packed rows."""
    return 8 * case.rows


def _chats(case: Case) -> list[tuple[str, str]]:
    """Questions and answers. Lengths are log-normal, as in chat data sets; about 60% is the answer."""
    draw = random.Random(0)
    sizes = [draw.lognormvariate(0, 0.7) for _ in range((case.warmup + case.steps) * chats_per_step(case))]
    # The largest step is the second, at which torch.compile turns to dynamic shapes. Kernels compiled for a
    # smaller one may index with 32 bits, and would be compiled again among the timed steps.
    count = chats_per_step(case)
    steps = list(itertools.batched(sizes, count))
    steps.insert(1, steps.pop(steps.index(max(steps, key=sum))))
    sizes = [size for step in steps for size in step]
    scale, chats = _tokens(case) / sum(sizes), []
    for size in sizes:
        length = max(2, min(round(size * scale), case.length) - 6)  # the template adds six tokens
        start, asked = draw.randrange(len(_TEXT) - length), max(1, int(length * draw.uniform(0.1, 0.7)))
        chats.append((_TEXT[start : start + asked], _TEXT[start + asked : start + length]))
    return chats


def tokenized_chats(case: Case) -> list[dict[str, list[int]]]:
    encode, examples = load_tokenizer(None).encode, []
    for question, answer in _chats(case):
        prompt, reply = encode(f"u:{question}{END}a:"), encode(answer + END)
        examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return examples


def write_files(case: Case, folder: Path) -> DataConfig:
    """Write the data as a user would have it."""
    config = DataConfig(seq_len=case.length, cache_dir=str(folder / "data"))
    if case.task != "chat":
        # Each row starts with the last token of the one before, so this much text fills the last row too.
        (folder / "text.txt").write_text(_text(_tokens(case) // case.length * (case.length - 1)))
        return replace(config, train=str(folder / "text.txt"))
    records = (
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in _chats(case)
    )
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    load_tokenizer(None).save(folder / "tokenizer")
    (folder / "tokenizer" / "chat_template.jinja").write_text(TEMPLATE)
    return replace(config, train=str(folder / "chats.jsonl"), tokenizer=str(folder / "tokenizer"))
