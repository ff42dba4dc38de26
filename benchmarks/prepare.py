"""Times data preparation against the tokenizer alone, and shows that its memory does not grow with the data.

    python -m benchmarks.prepare --sizes 50 500

The baseline is the tokenizer's fastest batch call, on text that is already in memory and cut into records.
Preparation also hashes, reads, checks, writes and packs. Each row of the table comes from a fresh process.
A record of 2,000 characters is four messages as a "chat", and twenty as "turns".
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

MB = 10**6
RECORD = 2000  # characters
BASELINE_BATCH = 1000  # records
BASELINE_MB = 10  # timed once before and once after preparation


def texts(megabytes):
    """Python's language reference, over and over."""
    corpus = "\n".join(topics.values())
    records = [corpus[start : start + RECORD] for start in range(0, len(corpus) - RECORD, RECORD)]
    return itertools.islice(itertools.cycle(records), max(1, int(megabytes * MB / RECORD)))


def conversation(text, messages=4):
    size = RECORD // messages
    turns = zip(itertools.cycle(["user", "assistant"]), range(0, RECORD, size))
    return [{"role": role, "content": text[start : start + size]} for role, start in turns]


KINDS = {
    "txt": ("data.txt", lambda text: text),
    "jsonl": ("data.jsonl", lambda text: json.dumps({"text": text}) + "\n"),
    "chat": ("data.jsonl", lambda text: json.dumps({"messages": conversation(text)}) + "\n"),
    "turns": ("data.jsonl", lambda text: json.dumps({"messages": conversation(text, 20)}) + "\n"),
}


def tokenizer_rate(backend, megabytes):
    records = list(texts(megabytes))
    start = time.perf_counter()
    for first in range(0, len(records), BASELINE_BATCH):
        batch = backend.encode_batch_fast(records[first : first + BASELINE_BATCH], add_special_tokens=False)
        [encoded.ids for encoded in batch]
    return megabytes / (time.perf_counter() - start)


def measure(name, template, kind, megabytes):
    """(preparation's MB/s, the tokenizer's MB/s, peak resident MB)"""
    # Imported here because a new process starts with its parent's peak memory as its own.
    from stretto.data import DataConfig, load_tokenizer, prepare

    tokenizer = load_tokenizer(name, template)
    file_name, line = KINDS[kind]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file_name)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(map(line, texts(megabytes)))
        before = tokenizer_rate(tokenizer.backend, min(megabytes, BASELINE_MB))
        start = time.perf_counter()
        prepare(DataConfig(train=str(path), seq_len=1024, cache_dir=folder), tokenizer)
        rate = megabytes / (time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MB
    after = tokenizer_rate(tokenizer.backend, min(megabytes, BASELINE_MB))
    return rate, (before + after) / 2, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", help="as data.chat_template")
    parser.add_argument("--sizes", type=float, nargs="+", default=[10, 50], help="MB of text")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["txt", "jsonl"])
    args = parser.parse_args()

    print("| Data | Text (MB) | Preparing (MB/s) | Tokenizer alone (MB/s) | Ratio | Peak memory (MB) |")
    print("|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for kind, size in itertools.product(args.kinds, args.sizes):
            rate, alone, peak = pool.submit(measure, args.tokenizer, args.template, kind, size).result()
            print(
                f"| {kind} | {size:g} | {rate:.2f} | {alone:.2f} | {rate / alone:.0%} | {peak:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
