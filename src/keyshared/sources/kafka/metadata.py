"""What a commit says about the offsets above its mark, and its form as commit metadata.

Version 1 is `keyshared:1:` and then Base64 of zlib of the MessagePack array `_Version1`. The zlib
stream carries the checksum. Deflated steps take about a bit for each offset where the open ones
are dense, and stay small where they are far apart, which plain bits would not.
"""

import base64
import zlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import sub
from typing import Annotated, NamedTuple

import msgspec

TAG = "keyshared:1:"
MOST_LISTED = 100_000  # Of open offsets.
_MOST_INFLATED = 10 * MOST_LISTED

_Offset = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Saved(NamedTuple):
    """Every offset below `end` is finished, unless it is listed or belongs to a long lane.

    Attributes:
        listed: Open offsets, ascending.
        lanes: By a key's hash, the offset of a record of that key after which all its records are
            open. That record itself is open if it is listed; if not, it is read to check the key.
        keyed_by: A checksum of the way in which records got their keys.
    """

    end: int
    listed: Sequence[int] = ()
    lanes: Mapping[int, int] = {}
    keyed_by: int = 0

    @property
    def mark(self) -> int:
        return min([self.end, *self.listed[:1], *self.lanes.values()])

    def cut_at(self, end: int) -> "Saved":
        """Forget what is finished from `end` on. Each key's finished records remain a prefix."""
        lanes = {key_hash: first for key_hash, first in self.lanes.items() if first < end}
        return Saved(end, self.listed[: bisect_left(self.listed, end)], lanes, self.keyed_by)


class _Version1(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """Offsets count from the mark, and each step from the listed offset before it."""

    mark: _Offset
    end: _Offset
    steps: list[_Offset]
    lanes: dict[int, _Offset]
    keyed_by: int


def encode(saved: Saved, room: int) -> str:
    """At most `room` characters, which say as much from the bottom up as they can."""
    while saved.mark < saved.end:
        text = _encode_whole(saved)
        if len(text) <= room:
            return text
        starts = sorted([*saved.listed, *saved.lanes.values()])
        saved = saved.cut_at(starts[int(len(starts) * 0.97 * room / len(text))])
    return ""


def _encode_whole(saved: Saved) -> str:
    mark, listed = saved.mark, saved.listed
    steps = list(map(sub, listed, [mark, *listed]))
    lanes = {key_hash: first - mark for key_hash, first in saved.lanes.items()}
    packed = msgspec.msgpack.encode(_Version1(mark, saved.end - mark, steps, lanes, saved.keyed_by))
    without_repeats = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # Better on random steps.
    forms = zlib.compress(packed), without_repeats.compress(packed) + without_repeats.flush()
    return TAG + base64.b64encode(min(forms, key=len)).decode()


def decode(text: str, committed: int) -> Saved:
    """Raises ValueError, with a phrase that says what is wrong with the text."""
    if not text:
        return Saved(committed)
    if not text.startswith(TAG):
        is_ours = text.startswith("keyshared:")
        raise ValueError(f"was written by {'a later release' if is_ours else 'another program'}")
    try:
        inflater = zlib.decompressobj()
        packed = inflater.decompress(base64.b64decode(text[len(TAG) :]), _MOST_INFLATED)
        stored = msgspec.msgpack.decode(packed, type=_Version1)
    except (ValueError, zlib.error, msgspec.DecodeError):
        raise ValueError("is damaged") from None
    mark = stored.mark
    saved = Saved(
        mark + stored.end,
        list(accumulate(stored.steps, initial=mark))[1:],
        {key_hash: mark + first for key_hash, first in stored.lanes.items()},
        stored.keyed_by,
    )
    highest = max([mark, *saved.listed[-1:], *saved.lanes.values()])
    if not inflater.eof or saved.mark != mark or not highest < saved.end < 2**63:
        raise ValueError("is damaged")
    if mark != committed:
        raise ValueError(f"is for offset {mark}")
    return saved
