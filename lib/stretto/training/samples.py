"""Text in, text out, printed as it comes: for a run's closing sample, and for `stretto.generate`."""

from typing import Any

from stretto.data import Tokenizer


def encode_prompts(tokenizer: Tokenizer, prompts: list[str], chat: bool | None) -> list[list[int]]:
    return [tokenizer.encode_prompt(prompt, _is_chat(tokenizer, chat)) for prompt in prompts]


def _is_chat(tokenizer: Tokenizer, asked: bool | None) -> bool:
    return tokenizer.has_chat_template if asked is None else asked


def complete(
    model: Any, tokenizer: Tokenizer, prompts: list[str], chat: bool | None, show: bool, **sampling: Any
) -> list[str]:
    """Continue or answer all prompts in one batch. With `show`, the first streams and the others follow."""

    def say(text: str) -> None:
        if show:
            print(text, end="", flush=True)

    ids = encode_prompts(tokenizer, prompts, chat)
    openings = [f"> {prompt}\n" if _is_chat(tokenizer, chat) else prompt for prompt in prompts]
    decoders, texts = [tokenizer.stream() for _ in prompts], [""] * len(prompts)
    for decode, prompt in zip(decoders, ids, strict=True):
        for token in prompt:  # some tokenizers spell a token by what comes before it
            decode(token)
    steps = model.generate(ids, stop_ids=tokenizer.stop_ids, vocab_limit=tokenizer.vocab_size, **sampling)
    say(openings[0])
    for tokens in steps:
        pieces = [
            "" if token is None or token in tokenizer.stop_ids else decode(token)
            for decode, token in zip(decoders, tokens, strict=True)
        ]
        texts = [text + piece for text, piece in zip(texts, pieces, strict=True)]
        say(pieces[0])
    for opening, text in zip(openings[1:], texts[1:], strict=True):
        say(f"\n\n{opening}{text}")
    say("\n")
    return texts
