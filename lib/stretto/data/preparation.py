"""From a config to rows, doing only the work that the cache does not already hold."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from stretto.data import cache
from stretto.data.config import DataConfig
from stretto.data.documents import write_documents
from stretto.data.packing import write_rows
from stretto.data.records import Fields
from stretto.data.rows import Rows
from stretto.data.sources import find_sources
from stretto.data.tokenizer import Tokenizer
from stretto.errors import StrettoError


def prepare(
    config: DataConfig,
    tokenizer: Tokenizer,
    split: str = "train",
    progress: bool = True,
    *,
    limit: int | None = None,
    origin: dict[str, Any] | None = None,
) -> Rows | None:
    """The rows of "train" or "valid"; None if there is no validation data.

    Every rank may call this at once: the first to arrive does the work while the others wait, so
    `progress` can be true on all of them and there is still one bar.
    """
    sources, ignored_files = find_sources(config, split)
    if not sources:
        return None

    def tokenise(folder: Path) -> dict[str, Any]:
        size = sum(source.size for source in sources)
        hidden = None if progress else True  # None: unless on a terminal
        with tqdm(desc=f"Tokenising {split}", total=size, unit="B", unit_scale=True, disable=hidden) as bar:
            records = (record for source in sources for record in source.read(bar.update))
            return write_documents(records, tokenizer, folder)

    reading = Fields(config).kinds, config.encoding, config.delimiter
    key = cache.key([source.identity for source in sources], reading, tokenizer.fingerprint)
    tokens = cache.ensure(cache.root(config) / f"data-{cache.FORMAT}" / key, tokenise)
    cache.describe(tokens)  # a damaged entry must not be packed
    seq_len = config.seq_len or (origin or {}).get("seq_len") or min(128, limit or 128)
    folder = cache.ensure(tokens / f"rows-{seq_len}", lambda folder: write_rows(tokens, seq_len, folder))
    rows = Rows(folder, {source.identity for source in sources}, ignored_files)
    if origin and origin["fingerprint"] != rows.fingerprint:
        raise StrettoError(
            f"data.{split} has other contents than the run began with, or is read with another tokenizer or "
            "other fields. To resume the run, undo that change. To start a new run, set another run_dir."
        )
    return rows
