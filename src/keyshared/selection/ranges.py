"""Runs of slots, and the report of which ones moved."""

from dataclasses import dataclass
from typing import Generic, cast, final

import msgspec

from ._backend import Table
from ._types import Consumer, Run


@final
class Range(msgspec.Struct, frozen=True, order=True, gc=False):
    """The slots from `start` to `end`, both included. Ranges sort by start, then by end."""

    start: int
    end: int

    def __post_init__(self) -> None:
        if type(self.start) is not int or type(self.end) is not int:
            raise TypeError(f"the ends of a range must be ints, not {self.start!r}, {self.end!r}")
        if self.start > self.end:
            raise ValueError(f"a range cannot start at {self.start}, after its end {self.end}")

    def __len__(self) -> int:
        return self.end - self.start + 1

    def __contains__(self, slots: "int | Range") -> bool:
        if isinstance(slots, Range):
            return self.start <= slots.start and slots.end <= self.end
        return self.start <= slots <= self.end

    def intersection(self, other: "Range", /) -> "Range | None":
        """Return the slots that both ranges have, or None. `a & b` is the same."""
        if not isinstance(other, Range):
            raise TypeError(f"a range intersects another Range, not {type(other).__name__}")
        start, end = max(self.start, other.start), min(self.end, other.end)
        return Range(start, end) if start <= end else None

    __and__ = intersection


@dataclass(frozen=True)
class Impact(Generic[Consumer]):
    """The slots that each consumer lost and gained in one change, shaped like `ranges()`."""

    lost: dict[Consumer, list[Range]]
    gained: dict[Consumer, list[Range]]


def impact_between(before: Table[Consumer], after: Table[Consumer]) -> Impact[Consumer]:
    """Return what moved from one table to the next.

    They are compared by owner index, so one change must not free an index and use it again.
    """
    lost, gained = before.diff(after, Range)
    if before.overhang != after.overhang:
        _add_runs(lost, set(before.overhang) - set(after.overhang))
        _add_runs(gained, set(after.overhang) - set(before.overhang))
    return Impact(_by_consumer(lost, before), _by_consumer(gained, after))


def _add_runs(report: dict[int, list[Range]], runs: set[Run]) -> None:
    """Add runs to a report that has none of their slots, keeping its ranges maximal."""
    for start, end, index in runs:
        report.setdefault(index, []).append(Range(start, end))
    for index in {index for _, _, index in runs}:
        merged: list[Range] = []
        for slots in sorted(report[index]):
            touches = merged and merged[-1].end + 1 == slots.start
            merged.append(Range(merged.pop().start, slots.end) if touches else slots)
        report[index] = merged


def _by_consumer(
    report: dict[int, list[Range]], table: Table[Consumer]
) -> dict[Consumer, list[Range]]:
    owners = cast("tuple[Consumer, ...]", table.owners)  # An index with slots has a consumer.
    return {owners[index]: ranges for index, ranges in report.items()}
