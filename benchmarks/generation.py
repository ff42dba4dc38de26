"""Greedy generation beside transformers: the same weights and prompts, taking turns, prompt time included."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.one_device.cases import Case
from benchmarks.one_device.hf import build
from stretto.hf import GPT

type Tokens = list[list[int]]


def ours(model: GPT, prompts: Tokens, count: int) -> Tokens:
    return [list(row) for row in zip(*model.generate(prompts, max_new_tokens=count), strict=True)]


# On an H100 SDPA would choose cuDNN, which builds a plan for each new length, so for each token.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
def theirs(model: PreTrainedModel, prompts: Tokens, count: int) -> Tokens:
    longest = max(map(len, prompts))
    padded = torch.tensor(
        [[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device
    )
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    made = model.generate(padded.clamp(min=0), attention_mask=padded >= 0, use_cache=True, **options)
    return made[:, longest:].tolist()


def race(contenders: list[Callable[[], Tokens]], rounds: int) -> tuple[list[float], list[Tokens]]:
    """Each one's median seconds and its tokens. Both return lists, so the device has finished by then."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        outputs = []
        for times, contender in zip(seconds, contenders, strict=True):
            start = time.perf_counter()
            outputs.append(contender())
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds], outputs


def load(args: argparse.Namespace, device: str, dtype: torch.dtype) -> tuple[GPT, PreTrainedModel, list[int]]:
    """Both models, and the tokens from which prompts are cut."""
    text = " ".join(topics.values())
    with tempfile.TemporaryDirectory() as folder:
        source = folder if args.preset else args.model
        if args.preset:
            torch.manual_seed(0)
            case = Case(args.preset, args.preset, 1, 1, {"vocab_size": 257} if args.preset == "tiny" else {})
            build(replace(case, device=device), frozen=True, attention="sdpa").save_pretrained(folder)
        tokens = (
            text.encode()
            if args.preset
            else AutoTokenizer.from_pretrained(source).encode(text, verbose=False)
        )
        model = GPT.from_pretrained(source, device=device, dtype=dtype)
        return model, AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device), list(tokens)


def parse(arguments: list[str]) -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    source.add_argument("--preset", help="such as llama-1b, with random weights, which need no download")
    parser.add_argument(
        "--lengths", nargs="+", type=int, default=[16, 2048 if gpu else 256], help="of prompts"
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16 if gpu else 4])
    parser.add_argument("--new-tokens", type=int, default=128 if gpu else 32)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    args = parse(arguments)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model, peer, text = load(args, device, dtype)
    contenders = partial(ours, model), partial(theirs, peer)

    name = f"{args.preset} with random weights" if args.preset else args.model
    print(f"{name}, in {dtype} on {device}; {args.new_tokens} new tokens for each prompt.")
    if dtype == torch.bfloat16:
        print("In bf16, rounding decides between near-equal logits, so the tokens may differ.")
    print()
    print("| Prompts | Prompt tokens | Stretto, new tokens/s | transformers | Speed-up | Same tokens |")
    print("|--:|--:|--:|--:|--:|---|")
    for batch in args.batches:
        for length in args.lengths:
            lengths = [max(1, length * (batch - i) // batch) for i in range(batch)]
            prompts = [text[i * length :][:size] for i, size in enumerate(lengths)]
            for generate in contenders:
                generate(prompts, 2)
            seconds, outputs = race(
                [partial(run, prompts, args.new_tokens) for run in contenders], args.rounds
            )
            rates = " | ".join(f"{batch * args.new_tokens / taken:,.1f}" for taken in seconds)
            sizes = f"{lengths[-1]} to {length}" if batch > 1 else length
            same = sum(a == b for a, b in zip(*outputs, strict=True))
            print(
                f"| {batch} | {sizes} | {rates} | {seconds[1] / seconds[0]:.2f} | {same} of {batch} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
