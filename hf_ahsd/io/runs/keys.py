"""Knows a row by its content, wherever it stands in the data."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

#: The field of an entry that holds its key.
KEY = "ahsd_key"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def content_keys(contents: Iterable[Any]) -> list[str]:
    """Equal contents are told apart by their order."""
    seen: Counter[str] = Counter()
    keys = []
    for content in map(digest, contents):
        keys.append(digest(content, seen[content]))
        seen[content] += 1
    return keys
