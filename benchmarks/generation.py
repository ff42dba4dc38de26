"""Greedy generation beside transformers: the same weights and prompts, taking turns, prompt time included."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from stretto.hf import GPT

Tokens = list[list[int]]


def ours(model: GPT, prompts: Tokens, count: int) -> Tokens:
    return [list(row) for row in zip(*model.generate(prompts, max_new_tokens=count), strict=True)]


def theirs(model: PreTrainedModel, prompts: Tokens, count: int) -> Tokens:
    longest = max(map(len, prompts))
    padded = torch.tensor(
        [[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device
    )
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(padded.clamp(min=0), attention_mask=padded >= 0, **options)[:, longest:].tolist()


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


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument(
        "--lengths", nargs="+", type=int, default=[16, 2048 if gpu else 256], help="of prompts"
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16 if gpu else 4])
    parser.add_argument("--new-tokens", type=int, default=128 if gpu else 32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    model = GPT.from_pretrained(args.model, device=device, dtype=dtype)
    peer = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    text = AutoTokenizer.from_pretrained(args.model)(" ".join(topics.values()), verbose=False).input_ids
    contenders = partial(ours, model), partial(theirs, peer)

    print(f"{args.model} in {dtype} on {device}; {args.new_tokens} new tokens for each prompt.\n")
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
    main()
