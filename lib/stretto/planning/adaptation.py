"""From the `lora` keys to the parameters that a run trains."""

from contextlib import suppress
from dataclasses import replace

from stretto.config import TrainConfig
from stretto.config.model import LoraConfig
from stretto.data.tokens.loading import token_list
from stretto.errors import StrettoError
from stretto.hf import Pretrained
from stretto.hf.config import write_config
from stretto.hf.names import Names
from stretto.models.config import GPTConfig
from stretto.nn.lora import Lora
from stretto.planning.vocabulary import Vocabulary


def choose_modules(config: TrainConfig, shape: GPTConfig, base: Pretrained | None) -> Lora:
    """The layers that get factors, and the modules that are trained whole."""
    keys = config.lora
    targets, whole = keys.listed("targets"), keys.listed("also_train") or []
    if (targets or whole) and (names := _names(config, shape, base)):
        targets, whole = targets and names.targets(targets), names.whole(whole)
    if base and base.adapter:
        return _continued(keys, base, targets, whole)
    alpha = keys.alpha or 2.0 * keys.rank
    sizes = dict.fromkeys(targets, (keys.rank, alpha)) if targets else None
    return Lora(keys.rank, alpha, keys.dropout or 0.0, sizes, tuple(whole))


def with_tokens(lora: Lora, config: TrainConfig, vocabulary: Vocabulary) -> Lora:
    """Also train the rows of the tokens that the base has not learned, or it could never write them."""
    base, tokenizer = vocabulary.base, vocabulary.tokenizer
    if vocabulary.is_foreign:
        return _with_whole(lora, "embedding", "head")
    tokens = {*lora.tokens, *(token for token, _ in vocabulary.new_rows())}
    if config.lora.tokens is None:
        tokens |= vocabulary.unlearned(config.data, read_weights=not config.dry_run)
    for text in token_list("lora.tokens", config.lora.tokens):
        if len(ids := tokenizer.encode(text)) != 1:
            raise StrettoError(
                f"lora.tokens names {text!r}, which is not one token. Add it to data.new_tokens."
            )
        tokens.update(ids)
    lora = replace(lora, tokens=tuple(sorted(tokens)))
    # peft has no place for single values of a bias, nor for rows of a head that an adapter has untied.
    if tokens and base.config.tied != base.weights.config.tied:
        return _with_whole(lora, "embedding", "head")
    return _with_whole(lora, "head") if tokens and base.config.head_bias else lora


def _with_whole(lora: Lora, *modules: str) -> Lora:
    return replace(lora, also_train=tuple(dict.fromkeys([*lora.also_train, *modules])))


def _names(config: TrainConfig, shape: GPTConfig, base: Pretrained | None) -> Names | None:
    """None for a model that transformers has no names for. The keys then hold its own."""
    if base:
        return base.names
    if not config.model._target_:
        with suppress(StrettoError):
            return Names(write_config(shape)[0], shape)
    return None


def _continued(keys: LoraConfig, base: Pretrained, targets: list[str] | None, whole: list[str]) -> Lora:
    lora = base.lora()
    assert base.adapter
    otherwise = (
        f"For a new adapter on top of it, run `python -m stretto.export model.pretrained={base.path} "
        "out=FOLDER` and name that folder."
    )
    for key, given, its in (("rank", keys.rank, lora.rank), ("alpha", keys.alpha, lora.alpha)):
        if given not in (None, its):
            raise StrettoError(
                f"lora.{key}={given}, but the adapter {base.path} has {its}. Set lora.{key}={its} to "
                f"train it on. {otherwise}"
            )
    if targets and targets != base.names.targets(base.adapter.updates.keys() & base.names.adaptable):
        raise StrettoError(
            f"lora.targets are not those of the adapter {base.path}. Remove that key to train it on. "
            + otherwise
        )
    return replace(_with_whole(lora, *whole), dropout=lora.dropout if keys.dropout is None else keys.dropout)
