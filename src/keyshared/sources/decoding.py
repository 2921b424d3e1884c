"""Turns a broker's record into a message, by the user's `key` and `decode`."""

import codecs
from collections.abc import Callable
from typing import Any

import msgspec

from keyshared._checks import check_callable
from keyshared.pool.message import Message, Unreadable
from keyshared.sources.keys import BadKey, KeySpec, check_key, key_reader

Decode = Callable[[bytes], Any]


class Decoder:
    """A tombstone has no value to look into, so it keeps the record's own key, as does a record
    that cannot be read. That puts it in the right lane wherever the two keys agree.
    """

    def __init__(self, key: KeySpec | None, decode: Decode | None) -> None:
        if decode is not None:
            check_callable("decode", decode)
        self._key_of = None if key is None else key_reader(check_key(key))
        self._decode = _from_json if decode is None and isinstance(key, str) else decode
        self._is_plain = key is None and decode is None

    def message(
        self, key: bytes | None, value: bytes | None, position: int, raw: object, partition: str
    ) -> Message:
        if self._is_plain or value is None:
            return Message(key, value, position, 1, raw, partition)
        try:
            decoded = value if self._decode is None else self._decode(value)
            found = key if self._key_of is None else self._key_of(decoded)
        except BadKey as error:
            reason = str(error)
        except Exception as error:
            if self._decode is _from_json:
                reason = f"its value is not JSON: {error}"
            else:
                reason = f"decode raised {type(error).__name__}: {error}"
        else:
            return Message(found, decoded, position, 1, raw, partition)
        return Unreadable(key, value, position, 1, raw, partition, reason=reason)


def _from_json(value: bytes) -> Any:
    return msgspec.json.decode(value.removeprefix(codecs.BOM_UTF8))
