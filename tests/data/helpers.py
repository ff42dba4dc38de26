"""Makes small data files and tokenizers, and looks at rows only through the batches that a model gets."""

import itertools
import json

from stretto.data import DataConfig, load_tokenizer, prepare
from stretto.data.tokens.tokenizer import HubTokenizer

BYTES = load_tokenizer(None)
END = 256


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def rows_of(train, tokenizer=BYTES, **keys):
    return prepare(DataConfig(train=train, **keys), tokenizer)


def pieces(rows):
    """(ids, labels) of each stretch between two offsets, filler left out."""
    batch = rows.batch(range(len(rows)), len(rows))
    ids, labels = batch.ids.flatten().tolist(), batch.labels.flatten().tolist()
    spans = itertools.pairwise(batch.offsets.tolist())
    return [(ids[a:b], labels[a:b]) for a, b in spans if max(labels[a:b]) >= 0]


def targets(rows):
    return [label for _, labels in pieces(rows) for label in labels if label >= 0]


def texts(path, **keys):
    """The documents of a small file."""
    return [BYTES.decode(ids) for ids, _ in pieces(rows_of(path, seq_len=512, **keys))]


def wrap(backend, **options):
    from transformers import PreTrainedTokenizerFast

    return HubTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **options))


def small_tokenizer(template=None, specials=()):
    """Bytes, with a BOS token that the tokenizer adds by itself, as Llama's and Mistral's do."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *specials])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return wrap(backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template)


def shown(rows, tokenizer):
    """Each piece as text, with its runs of targets in ⟦brackets⟧; sorted."""

    def show(ids, labels):
        for trained, run in itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] >= 0):
            text = tokenizer.wrapped.decode([token for token, _ in run])
            yield f"⟦{text}⟧" if trained else text

    return sorted("".join(show(*piece)) for piece in pieces(rows))
