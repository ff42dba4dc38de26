"""From the `model` and `lora` keys to a module, for training and for using the result."""

import inspect
import pkgutil
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.config import ModelConfig, TrainConfig
from stretto.data import Tokenizer, load_tokenizer
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained
from stretto.models.config import GPTConfig, RopeScaling
from stretto.models.language_model import LanguageModel
from stretto.nn import Fill, Shard, add_lora, initializer

FREE_OF_WEIGHTS = {"dropout", "attention_dropout", "embedding_dropout"}
# The keywords by which a job configures the built-in model. A user's class accepts those that it can use.
OPTIONS = frozenset({"slices", "wire", "recompute", "compiled", "fp8", "sparse_embedding"})


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build a run's model again. Checkpoints carry it."""

    architecture: GPTConfig
    pretrained: str | None = None
    lora: tuple[int, float] | None = None  # rank and alpha
    target: str | None = None
    args: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, config: TrainConfig, tokenizer: Tokenizer, stored: "Blueprint | None" = None) -> "Blueprint":
        """`stored` is that of the run being resumed, which keeps what was chosen for it."""
        model, lora = config.model, config.lora
        if model._target_ and model.pretrained:
            raise StrettoError("model._target_ and model.pretrained each name a model. Set only one.")
        if model.args and not model._target_:
            raise StrettoError("model.args are for your own class. Name it with model._target_.")
        base = Pretrained(model.pretrained) if model.pretrained else None
        factors = (lora.rank, lora.alpha or 2.0 * lora.rank) if lora.rank else None
        blueprint = cls(
            _architecture(model, base, tokenizer),
            base.path if base else None,
            factors,
            model._target_,
            model.args,
        )
        blueprint.check_fits(tokenizer, config.data.seq_len)
        return blueprint

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Blueprint":
        architecture, lora = _gpt_config(**saved["architecture"]), saved["lora"]
        return cls(**{**saved, "architecture": architecture, "lora": lora and tuple(lora)})

    @property
    def has_dropout(self) -> bool:
        return any(getattr(self.architecture, name) > 0 for name in FREE_OF_WEIGHTS)

    def keys(self) -> dict[str, Any]:
        """Its values under the names that users know."""
        rank, alpha = self.lora or (0, None)
        model = {"pretrained": self.pretrained, "_target_": self.target, "args": self.args}
        model |= asdict(self.architecture)
        return {f"model.{key}": value for key, value in model.items()} | {
            "lora.rank": rank,
            "lora.alpha": alpha,
        }

    def check_fits(self, tokenizer: Tokenizer, seq_len: int) -> None:
        shape = self.architecture
        if tokenizer.vocab_size > shape.vocab_size:
            raise StrettoError(
                f"The tokenizer has {tokenizer.vocab_size} tokens and the model only {shape.vocab_size}. "
                "Set data.tokenizer to the model's own, or raise model.vocab_size."
            )
        if shape.positions == "learned" and seq_len > shape.max_positions:
            raise StrettoError(
                f"data.seq_len={seq_len} is more than the model's {shape.max_positions} learned positions. "
                "Lower data.seq_len, or raise model.max_positions."
            )

    def build(self, group: ProcessGroup | None, **options: Any) -> nn.Module:
        """The built-in model on the meta device, or the user's class with the values it gives itself."""
        if self.target:
            model = _build_own(self.target, self.architecture, group, options, self.args)
        else:
            model = GPT(self.architecture, group=group, device="meta", **options)
        if self.lora:
            add_lora(model, *self.lora)
        return model

    def adapt_blocks(self, decoder: nn.Module) -> None:
        """Give a decoder that stands in for the model's the same kind of LoRA, if there is any."""
        if self.lora:
            add_lora(decoder, *self.lora)

    def base(self) -> Pretrained | None:
        """The model that the run starts from."""
        return Pretrained(self.pretrained) if self.pretrained else None

    def build_on_meta(self, tp: int, **options: Any) -> nn.Module:
        """The first of `tp` ranks' share of the model, without memory and without a world."""
        # A group without a back end has a rank and a size, and cannot talk.
        group = ProcessGroup(0, tp) if tp > 1 else None  # type: ignore[call-arg]
        with torch.device("meta"):
            return self.build(group, **options)

    def accepted_options(self) -> frozenset[str]:
        """Those of `OPTIONS` that the model's class can be given, and that `args` do not give already."""
        if not self.target:
            return OPTIONS
        parameters = inspect.signature(_import_class(self.target)).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return frozenset(name for name in OPTIONS if takes_any or name in parameters) - set(self.args)

    def start(self, model: nn.Module, seed: int) -> Fill:
        """The values that a new run starts from."""
        random = initializer(model, seed)
        base = Pretrained(self.pretrained).fill if self.pretrained else random

        def fill(shard: Shard, values: Tensor) -> None:
            (random if shard.name.endswith(("lora_a", "lora_b")) else base)(shard, values)

        return fill


def tokenizer_of(config: TrainConfig, stored: Blueprint | None = None) -> Tokenizer:
    """The job's tokenizer, checked against its model. `stored` is the blueprint of the run being resumed."""
    return load_tokenizer(config.tokenizer, config.data.chat_template, config.data.new_tokens)


def position_limit(model: ModelConfig) -> int:
    """The longest sequence that the model is meant for. No weights are read."""
    if model.pretrained:
        return Pretrained(model.pretrained).config.max_positions
    return model.max_positions or GPTConfig.max_positions


def _architecture(model: ModelConfig, base: Pretrained | None, tokenizer: Tokenizer) -> GPTConfig:
    given = model.given()
    if base:
        if fixed := [name for name in given if name not in FREE_OF_WEIGHTS]:
            raise StrettoError(
                f"model.pretrained brings its architecture, so model.{fixed[0]} cannot be set. "
                "Remove that key, or the preset that sets it."
            )
        return replace(base.config, **given)
    if missing := [name for name in ("hidden_size", "layers", "heads") if name not in given]:
        raise StrettoError(f"model.{missing[0]} is not set. Set it, a model preset or model.pretrained.")
    return _gpt_config(**{"vocab_size": tokenizer.vocab_size, **given})


def _gpt_config(rope_scaling: dict[str, Any] | None = None, **others: Any) -> GPTConfig:
    names = [key.name for key in fields(RopeScaling)]
    if rope_scaling and not (isinstance(rope_scaling, dict) and set(rope_scaling) == set(names)):
        raise StrettoError(f"model.rope_scaling needs exactly these keys: {', '.join(names)}.")
    return GPTConfig(rope_scaling=RopeScaling(**rope_scaling) if rope_scaling else None, **others)


def _import_class(target: str) -> type[nn.Module]:
    try:
        kind = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise StrettoError(
            f"model._target_={target} cannot be imported ({error}). "
            "Write it as module.Class, with the module in this folder or on PYTHONPATH."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise StrettoError(f"model._target_={target} is not a subclass of torch.nn.Module. Name one that is.")
    return kind


def _build_own(
    target: str, shape: GPTConfig, group: ProcessGroup | None, options: dict[str, Any], args: dict[str, Any]
) -> nn.Module:
    kind = _import_class(target)
    signature = inspect.signature(kind)
    # A class gets the options that it names. Any other is passed only if it differs from the layers'
    # default, so a class needs to name just those that its jobs use.
    named = signature.parameters.keys() - args.keys()
    defaults = {name: each.default for name, each in inspect.signature(LanguageModel).parameters.items()}
    defaults["slices"] = 1 if group is None else 2
    asked = {name: value for name, value in options.items() if name in named or value != defaults[name]}
    try:
        call = signature.bind(shape, group=group, **asked, **args)
    except TypeError as error:
        raise StrettoError(
            f"{target} cannot be built ({error}). It is called with a GPTConfig and with the keywords "
            f"{', '.join(['group', *asked, *args])}. Accept them, or unset what asks for them."
        ) from None
    return kind(*call.args, **call.kwargs)
