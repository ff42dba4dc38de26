"""Fine-tunes SmolLM2-135M with LoRA from a ShareGPT file, and asks the exports in transformers and peft.

    python -m benchmarks.fine_tuning [--cases instruct base] [--conversations 800] [key=value ...]

The conversations, written by this script, teach one form of answer. An export passes a held-out question
if it answers in that form and stops by itself. Any key=value goes to stretto.train.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
CASES = {
    "instruct": [f"model.pretrained={INSTRUCT}"],
    "base": [f"model.pretrained={BASE}", f"data.chat_template={INSTRUCT}", "data.new_tokens=['<done>']"],
}
ITEMS = ("pens", "cups", "books", "chairs", "lamps", "ropes", "plates", "boxes")
HELD_OUT = [(17, "spoons"), (4, "tents"), (62, "maps"), (38, "drums")]
MOST_TOKENS = 32


def question(count: int, item: str) -> str:
    return f"Order {count} {item}."


def answer(count: int, item: str) -> str:
    return f"Noted: {item} x {count}<done>"


def write_data(file: Path, conversations: int) -> None:
    with file.open("w") as lines:
        for index in range(conversations):
            order = 2 + index * 7 % 97, ITEMS[index % len(ITEMS)]
            turns = [{"from": "human", "value": question(*order)}, {"from": "gpt", "value": answer(*order)}]
            print(json.dumps({"conversations": turns}), file=lines)


def stretto(command: str, *arguments: str) -> None:
    print(f"$ python -m stretto.{command} {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", f"stretto.{command}", *arguments], check=True)


def ask(folder: Path, adapter: bool) -> tuple[int, int, str]:
    """How many answers are right, how many stop, and the first. Nothing but the folder is passed."""
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loader = AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM
    model, tokenizer = (
        loader.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
    )
    texts, right, stopped = [], 0, 0
    for order in HELD_OUT:
        chat = [{"role": "user", "content": question(*order)}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=MOST_TOKENS)[0, inputs["input_ids"].shape[1] :]
        texts.append(tokenizer.decode(new))
        right += tokenizer.decode(new, skip_special_tokens=True) == answer(*order)
        stopped += len(new) < MOST_TOKENS
    return right, stopped, texts[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--conversations", type=int, default=800)
    parser.add_argument("--folder", type=Path, help="keep the data, runs and exports here")
    options, keys = parser.parse_known_args()
    lines, passed = ["| Model | Export | Right | Stops | First answer |", "|---|---|---|---|---|"], True
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        write_data(data := folder / "orders.jsonl", options.conversations)
        for case in options.cases:
            run = f"run_dir={folder / case}"
            stretto("train", *CASES[case], f"data.train={data}", "lora.rank=16", run, *keys)
            for kind in ("merged", "adapter"):
                out = folder / f"{case}-{kind}"
                stretto("export", run, f"out={out}", f"adapter={kind == 'adapter'}")
                right, stopped, first = ask(out, kind == "adapter")
                total, shown = len(HELD_OUT), repr(first).replace("|", r"\|")
                lines.append(f"| {case} | {kind} | {right} of {total} | {stopped} of {total} | `{shown}` |")
                passed &= right == stopped == total
    print("\n".join(lines))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
