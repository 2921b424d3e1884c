"""The one form of a key: 17, "17" and b"17" are the same."""

import operator
from typing import Any

from keyshared.selection import is_integer


def key_bytes(key: object) -> bytes:
    if isinstance(key, str):
        return key.encode()
    if isinstance(key, bytes):
        return key
    if is_integer(key):
        return b"%d" % operator.index(key)
    raise TypeError(f"a key must be str, bytes or int, not {type(key).__name__}")


def original_key(key: bytes | None, kind: type) -> Any:
    """Undo `key_bytes`, given the type that the key had."""
    if key is None or issubclass(kind, bytes):
        return key
    return key.decode() if issubclass(kind, str) else int(key)
