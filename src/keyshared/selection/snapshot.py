"""The read path that every selector shares with its snapshots."""

from typing import final

from ._backend import Reader, Table
from ._types import Consumer
from .ranges import Range, impact_between


class View(Reader[Consumer]):
    """Adds the reports to the core's lookups. Each method reads `_table` once, with no lock."""

    __slots__ = ("__weakref__",)

    def ranges(self) -> dict[Consumer, list[Range]]:
        """Return each consumer's slots as ascending runs. One that owns nothing is left out."""
        table = self._table
        return impact_between(Table(table.first_slot, table.size), table).gained

    def snapshot(self) -> "Snapshot[Consumer]":
        """Return the table as it is now, which no later change affects. Nothing is copied."""
        return Snapshot(self._table)

    def __len__(self) -> int:
        return len(self._table.members)

    def __contains__(self, consumer: object) -> bool:
        return consumer in self._table.members

    def __repr__(self) -> str:
        count = len(self)
        return f"<{type(self).__name__} of {count} consumer{'' if count == 1 else 's'}>"


@final
class Snapshot(View[Consumer]):
    """One immutable slot-to-consumer table, from a selector's `snapshot()`."""

    __slots__ = ()

    def __init__(self, table: Table[Consumer], /) -> None:
        if not isinstance(table, Table):
            raise TypeError("a Snapshot comes from a selector's snapshot()")
        self._table = table

    @property
    def consumers(self) -> tuple[Consumer, ...]:
        """The members, in the order in which they joined."""
        return tuple(self._table.members)
