"""From the `model` and `lora` keys to a module, for training and for using the result."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.config import ModelConfig, TrainConfig
from stretto.data import Tokenizer, load_tokenizer
from stretto.data.tokens.tokenizer import HubTokenizer
from stretto.errors import StrettoError
from stretto.hf import GPT, Pretrained, files
from stretto.hf.config import DROPOUT_KEYS, overridden
from stretto.models.config import GPTConfig
from stretto.models.language_model import LanguageModel
from stretto.models.pipeline.crosstalk import why_entangled
from stretto.nn import Fill, Shard, initializer
from stretto.nn.lora import Lora, adapted_layers, is_lora
from stretto.planning import adaptation, vocabulary
from stretto.planning.own_class import build_own, import_class
from stretto.planning.vocabulary import NewRows, Vocabulary
from stretto.runtime.signatures import signature_of

# The keywords by which a job configures the built-in model. A user's class accepts those that it can use.
OPTIONS = frozenset({"slices", "wire", "recompute", "compiled", "fp8", "sparse_embedding"})
_NAMING_KEYS = ("targets", "also_train", "tokens")


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build a run's model again. Checkpoints carry it."""

    architecture: GPTConfig
    pretrained: str | None = None
    lora: Lora | None = None
    target: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    lora_names: dict[str, Any] = field(default_factory=dict)  # those of `_NAMING_KEYS` that the user set
    new_rows: NewRows = ()
    foreign_tokenizer: bool = False
    closing_id: int | None = None  # the tokenizer's
    applies_adapter: bool = True  # one that lies beside the pretrained weights
    adapter_rank: int | None = None  # of the adapter that the run starts from

    @classmethod
    def of(cls, config: TrainConfig, tokenizer: Tokenizer, stored: "Blueprint | None" = None) -> "Blueprint":
        """`stored` is that of the run being resumed, which keeps what was chosen for it."""
        model, keys = config.model, config.lora
        if model._target_ and model.pretrained:
            raise StrettoError("model._target_ and model.pretrained each name a model. Set only one.")
        if model.args and not model._target_:
            raise StrettoError("model.args are for your own class. Name it with model._target_.")
        base = _pretrained(model, stored)
        shape = _architecture(config, base, tokenizer)
        names = {
            "targets": keys.listed("targets"),
            "also_train": keys.listed("also_train") or None,
            "tokens": keys.tokens,
        }
        blueprint = cls(
            shape,
            base.path if base else None,
            adaptation.choose_modules(config, shape, base) if keys.rank else None,
            model._target_,
            model.args,
            {key: value for key, value in names.items() if value is not None},
            closing_id=tokenizer.closing_id,
            adapter_rank=base.adapter.rank if base and base.adapter else None,
        )
        if stored:
            blueprint = blueprint._keeping(stored)
        elif base:
            blueprint = blueprint._with_vocabulary(config, Vocabulary.of(base, tokenizer, config.data))
        if not base and keys.tokens:
            raise StrettoError("lora.tokens is for a pretrained model. Remove it, or set model.pretrained.")
        assert config.data.seq_len
        blueprint.check_fits(tokenizer, config.data.seq_len, can_grow=not base)
        return blueprint

    def _with_vocabulary(self, config: TrainConfig, tokens: Vocabulary) -> "Blueprint":
        lora = self.lora and adaptation.with_tokens(self.lora, config, tokens)
        return replace(self, lora=lora, new_rows=tokens.new_rows(), foreign_tokenizer=tokens.is_foreign)

    def _keeping(self, stored: "Blueprint") -> "Blueprint":
        lora = self.lora
        if lora and stored.lora:
            lora = replace(lora, tokens=stored.lora.tokens, also_train=stored.lora.also_train)
        kept = ("new_rows", "foreign_tokenizer", "applies_adapter")
        return replace(self, lora=lora, **{name: getattr(stored, name) for name in kept})

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Blueprint":
        parsed = {
            "architecture": GPTConfig.from_dict(saved["architecture"]),
            "lora": saved["lora"] and Lora.from_json(saved["lora"]),
            "new_rows": tuple((token, tuple(sources)) for token, sources in saved.get("new_rows", ())),
            "applies_adapter": saved.get("applies_adapter", False),  # a run without this field ignored it
        }
        return cls(**saved | parsed)

    @property
    def has_dropout(self) -> bool:
        rates = [getattr(self.architecture, name) for name in DROPOUT_KEYS]
        return any(rates) or bool(self.lora and self.lora.dropout)

    def keys(self) -> dict[str, Any]:
        """Its values under the names that users know."""
        model = {"pretrained": self.pretrained, "_target_": self.target, "args": self.args}
        model |= asdict(self.architecture)
        lora: dict[str, Any] = {"rank": 0, "alpha": None, "dropout": 0.0}
        lora = {key: getattr(self.lora, key, default) for key, default in lora.items()}
        lora |= {key: self.lora_names.get(key) for key in _NAMING_KEYS}
        return {f"model.{key}": value for key, value in model.items()} | {
            f"lora.{key}": value for key, value in lora.items()
        }

    def notes(self) -> list[str]:
        """What a summary should say of the choices that were made for the user."""
        notes = []
        if self.adapter_rank and self.lora:
            notes.append("its adapter is trained on")
        elif self.adapter_rank:
            notes.append(
                f"its adapter is merged and all weights are trained; lora.rank={self.adapter_rank} trains "
                "only the adapter"
            )
        if self.new_rows:
            notes.append(
                f"a vocabulary of {self.architecture.vocab_size:,}, of which {len(self.new_rows):,} new"
            )
        if self.lora and self.lora.also_train:
            whole = dict.fromkeys(
                re.sub(r"^decoder\.blocks\.\d+\.", "", path) for path in self.lora.also_train
            )
            notes.append(f"trained whole: {', '.join(whole)}")
        if self.lora and (ids := self.lora.tokens):
            notes.append(
                f"LoRA trains the rows of the tokens {', '.join(map(str, ids[:8]))}"
                + (f" and {len(ids) - 8:,} more" if len(ids) > 8 else "")
            )
        if self.closing_id is not None:
            notes.append(
                f"token {self.closing_id} is taught after each conversation, since peft stops only where "
                "the base model does"
            )
        return notes

    def check_fits(self, tokenizer: Tokenizer, seq_len: int, can_grow: bool = False) -> None:
        """`can_grow` says that the model is a new one, whose sizes the user may still set."""
        shape = self.architecture
        if tokenizer.text_vocab_size > shape.vocab_size:
            remedy = (
                f"Set model.vocab_size={tokenizer.vocab_size} or more."
                if can_grow
                else "Use the model's own tokenizer. Only stretto.train can add tokens to a model."
            )
            raise StrettoError(
                f"The tokenizer has {tokenizer.vocab_size} tokens and the model only {shape.vocab_size}. "
                + remedy
            )
        if shape.positions == "learned" and seq_len > shape.max_positions:
            raise StrettoError(
                f"data.seq_len={seq_len} is more than the model's {shape.max_positions} learned positions. "
                f"Set data.seq_len={shape.max_positions} or less"
                + (f", or model.max_positions={seq_len}." if can_grow else ".")
            )

    def build(self, group: ProcessGroup | None, **options: Any) -> nn.Module:
        """The built-in model on the meta device, or the user's class with the values it gives itself."""
        if self.target:
            model = build_own(self.target, self.architecture, group, options, self.args)
        else:
            model = GPT(self.architecture, group=group, device="meta", **options)
        if self.lora:
            self.lora.apply(model)
        return model

    def base(self) -> Pretrained | None:
        """The model that the run starts from."""
        return Pretrained(self.pretrained, self.applies_adapter) if self.pretrained else None

    def build_on_meta(self, tp: int, **options: Any) -> nn.Module:
        """The first of `tp` ranks' share of the model, without memory and without a world."""
        # A group without a back end has a rank and a size, and cannot talk.
        group = ProcessGroup(0, tp) if tp > 1 else None
        with torch.device("meta"):
            return self.build(group, **options)

    def why_entangled(self) -> str | None:
        """How the parts of a user's class talk past the residual stream, which a pipeline cannot follow."""
        model = self.build_on_meta(1) if self.target else None
        return why_entangled(model) if isinstance(model, LanguageModel) else None

    def accepted_options(self) -> frozenset[str]:
        """Those of `OPTIONS` that the model's class can be given, and that `args` do not give already."""
        if not self.target:
            return OPTIONS
        parameters = signature_of(import_class(self.target)).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return frozenset(name for name in OPTIONS if takes_any or name in parameters) - set(self.args)

    def start(self, model: nn.Module, seed: int) -> Fill:
        """The values that a new run starts from."""
        random, base, adapted = initializer(model, seed), self.base(), adapted_layers(model)
        if base is None:
            return random

        def fill(shard: Shard, values: Tensor) -> None:
            if base.adapter and self.lora:
                base.fill_unmerged(shard, values, adapted)
            else:
                (random if is_lora(shard.name) else base.fill)(shard, values)
            vocabulary.start_new_rows(base, self.new_rows, shard, values)

        return fill


def tokenizer_of(config: TrainConfig, stored: Blueprint | None = None) -> Tokenizer:
    """The job's tokenizer, checked against its model. `stored` is the blueprint of the run being resumed."""
    data, base = config.data, _pretrained(config.model, stored)
    source = data.tokenizer or (base.tokenizer_source if base else None)
    tokenizer = load_tokenizer(source, data.chat_template, data.new_tokens)
    if base and base.family.needs_bos:
        tokenizer.require_start()
    closing_id = stored.closing_id if stored else None
    if base and not stored:
        is_foreign = False
        if data.tokenizer:
            tokens = Vocabulary.of(base, tokenizer, data)
            vocabulary.require_own_vocabulary(tokens.plain, tokens.own, data, base.config.vocab_size)
            is_foreign = data.foreign_tokenizer and tokens.is_foreign
        if config.lora.rank and not is_foreign:
            closing_id = vocabulary.closing_id(base, tokenizer)
    if isinstance(tokenizer, HubTokenizer):
        tokenizer.close_with(closing_id)
    return tokenizer


def position_limit(model: ModelConfig) -> int:
    """The longest sequence that the model is meant for. No weights are read."""
    if model.pretrained:
        return model.max_positions or Pretrained(model.pretrained).config.max_positions
    return model.max_positions or GPTConfig.max_positions


def _pretrained(model: ModelConfig, stored: Blueprint | None) -> Pretrained | None:
    if not model.pretrained:
        return None
    # A run that ignored an adapter goes on without it. Another model is refused later, by its name.
    is_whole = Path(model.pretrained, files.CONFIG).expanduser().exists()
    return Pretrained(model.pretrained, stored is None or stored.applies_adapter or not is_whole)


def _architecture(config: TrainConfig, base: Pretrained | None, tokenizer: Tokenizer) -> GPTConfig:
    given = config.model.given()
    if base:
        shape = overridden(base.family, base.config, given, "model.")
        return replace(shape, vocab_size=max(shape.vocab_size, tokenizer.text_vocab_size))
    if missing := [name for name in ("hidden_size", "layers", "heads") if name not in given]:
        raise StrettoError(f"model.{missing[0]} is not set. Set it, a model preset or model.pretrained.")
    if config.data.new_tokens or config.data.chat_template:  # a preset's size cannot know of these
        given["vocab_size"] = max(given.get("vocab_size", 0), tokenizer.vocab_size)
    return GPTConfig.from_dict({"vocab_size": tokenizer.vocab_size, **given})
