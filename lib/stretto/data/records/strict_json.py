"""JSON in which no key may repeat. Python's own reader keeps the last value, and so loses the others."""

import json
from collections import Counter
from typing import Any


class RepeatedKey(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key!r} appears twice in one object. Remove or rename one of them.")
        self.key = key


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return values


DECODER = json.JSONDecoder(object_pairs_hook=_object)
loads = DECODER.decode
