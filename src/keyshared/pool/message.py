"""What a handler receives."""

from typing import Any, Generic

import msgspec
from typing_extensions import TypeVar

Value_co = TypeVar("Value_co", covariant=True, default=Any)


class Message(msgspec.Struct, Generic[Value_co], frozen=True):
    """One message of the stream.

    Attributes:
        key: The `str`, `bytes` or `int` that the source gave, or `None` for no order to keep.
        value: The payload. A file's row is a dict.
        position: The message's place in its source, counted from 0.
        attempt: 1 at the first call, and one more after each failure.
        raw: The source's own record, where it has one.
    """

    key: Any
    value: Value_co
    position: int = 0
    attempt: int = 1
    raw: Any = None
