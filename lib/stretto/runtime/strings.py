"""What Python's strings lack."""

from collections.abc import Sequence


def common_prefix(texts: Sequence[str]) -> str:
    """The longest start that all `texts` share. `os.path.commonprefix` is deprecated."""
    # What the first and the last in sorted order share, all between them do.
    first, last = min(texts, default=""), max(texts, default="")
    differences = (index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differences, len(first))]
