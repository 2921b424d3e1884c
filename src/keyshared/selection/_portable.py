"""The portable twin of the C core: the same two types, with the same answers."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from itertools import groupby
from operator import index as as_int
from typing import Generic, TypeVar

import mmh3

from ._types import NOBODY, Consumer, Key, Run

_Range = TypeVar("_Range")

# Most cells are equal after a change, so tables are compared this many at a time.
_STRIDE = 64


class Table(Generic[Consumer]):
    """An immutable slot-to-consumer table, with a cell for each slot from 0 to `size`.

    A cell holds an owner index. `owners` turns that into a consumer, and `members` turns it back.
    A consumer keeps its index while it is a member, so a change rewrites only the cells that move.
    """

    __slots__ = ("_cells", "_first_slot", "_size", "members", "owners")

    def __init__(self, first_slot: int, size: int, /) -> None:
        self.members: Mapping[Consumer, int] = {}
        self.owners: tuple[Consumer | None, ...] = (None,)
        self._first_slot = first_slot
        self._size = size
        self._cells = array("H", [NOBODY]) * (size + 1)

    def patched(
        self,
        members: dict[Consumer, int],
        owners: tuple[Consumer | None, ...],
        runs: Iterable[Run],
        /,
    ) -> "Table[Consumer]":
        """Return a copy with these members, in which the runs have their new owners."""
        if not len(self.owners) <= len(owners) <= 2**16:
            raise ValueError(f"{len(owners)} owners do not fit the table")
        table = copy(self)
        table.members, table.owners, table._cells = members, owners, self._cells[:]
        for run in runs:
            start, end, index = run
            if not (0 <= start <= end <= self._size and 0 <= index < len(owners)):
                raise ValueError(f"the run {run} does not fit the table")
            table._cells[start : end + 1] = array("H", [index]) * (end + 1 - start)
        return table

    def ranges(
        self, make_range: Callable[[int, int], _Range], other: "Table[Consumer] | None", /
    ) -> dict[int, list[_Range]]:
        """Return the slots that each owner index has here, and not in the other table."""
        if other is not None and other._size != self._size:
            raise ValueError("only tables of one size can be compared")
        ranges: dict[int, list[_Range]] = {}
        for slot, cells in [(0, self._cells)] if other is None else self._differences(other):
            for index, run in groupby(cells):
                start, slot = slot, slot + len(list(run))
                if index != NOBODY:
                    ranges.setdefault(index, []).append(make_range(start, slot - 1))
        return ranges

    def _differences(self, other: "Table[Consumer]") -> Iterator[tuple[int, list[int]]]:
        """Yield each stretch that differs: its start, and its cells with the equal ones blank."""
        cells: list[int] = []
        for slot in range(0, len(self._cells) + _STRIDE, _STRIDE):
            ours, theirs = self._cells[slot : slot + _STRIDE], other._cells[slot : slot + _STRIDE]
            if ours != theirs:
                if not cells:
                    start = slot
                cells += [NOBODY if a == b else a for a, b in zip(ours, theirs, strict=True)]
            elif cells:
                yield start, cells
                cells = []

    def _slot_of(self, key: Key) -> int:
        key_hash = mmh3.mmh3_32_uintdigest(_key_bytes(key)) & 0x7FFFFFFF
        return self._first_slot + key_hash % self._size or 1  # Pulsar keeps 0 for "not computed".


class Reader(Generic[Consumer]):
    """Lookups in whichever table was last stored in `_table`. Each reads it exactly once."""

    __slots__ = ("_table",)
    _table: Table[Consumer]

    def select(self, key: Key, /) -> Consumer | None:
        """Return the consumer that owns the key, or None."""
        table = self._table
        return table.owners[table._cells[table._slot_of(key)]]

    def select_many(self, keys: Iterable[Key], /) -> list[Consumer | None]:
        """Return the owner of each key, all from one snapshot."""
        if isinstance(keys, str | bytes):
            raise _wrong_type("select_many takes a collection of keys", keys)
        keys = tuple(keys)
        table = self._table
        return [table.owners[table._cells[table._slot_of(key)]] for key in keys]

    def slot(self, key: Key, /) -> int:
        """Return the key's slot."""
        return self._table._slot_of(key)

    def owner(self, slot: int, /) -> Consumer | None:
        """Return the consumer that owns the slot, or None."""
        table = self._table
        if not _is_integer(slot):
            raise _wrong_type("a slot must be an int", slot)
        slot = as_int(slot)
        first, last = table._first_slot, table._first_slot + table._size - 1
        if not first <= slot <= last:
            raise ValueError(f"a slot must be from {first} to {last}, not {slot}")
        return table.owners[table._cells[slot]]


def _key_bytes(key: Key) -> bytes:
    if isinstance(key, str):
        return str.encode(key)
    if isinstance(key, bytes):
        return key
    if _is_integer(key):
        return b"%d" % as_int(key)
    raise _wrong_type("a key must be str, bytes or int", key)


def _is_integer(value: object) -> bool:
    return hasattr(type(value), "__index__") and not isinstance(value, bool)


def _wrong_type(expectation: str, value: object) -> TypeError:
    return TypeError(f"{expectation}, not {type(value).__name__}")
