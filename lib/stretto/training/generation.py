"""Text in, text out, printed as it comes."""

from typing import Any

from stretto.data import Tokenizer
from stretto.errors import StrettoError
from stretto.training.config import GenerateConfig
from stretto.training.weights import Trained
from stretto.training.world import build_mesh


def complete(
    model: Any, tokenizer: Tokenizer, prompts: list[str], chat: bool | None, show: bool, **sampling: Any
) -> list[str]:
    """Continue or answer all prompts in one batch. With `show`, the first streams and the others follow."""

    def say(text: str) -> None:
        if show:
            print(text, end="", flush=True)

    chat = tokenizer.has_chat_template if chat is None else chat
    ids = [tokenizer.encode_prompt(prompt, chat) for prompt in prompts]
    openings = [f"> {prompt}\n" if chat else prompt for prompt in prompts]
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


def generate(config: GenerateConfig) -> list[str]:
    """Print and return what the model adds to each prompt. Further replicas only repeat the first's work."""
    mesh = build_mesh(config.device, config.parallel)
    trained = Trained.open(config)
    model = trained.load(mesh, config.train, config.parallel)
    if not hasattr(model, "generate"):
        raise StrettoError(
            f"{trained.blueprint.target} has no generate method. Give it one like stretto.GPT's."
        )
    sampling = {key: getattr(config, key) for key in ("max_new_tokens", "temperature", "top_p", "seed")}
    return complete(model, trained.tokenizer, config.prompts, config.chat, mesh.rank == 0, **sampling)
