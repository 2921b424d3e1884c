"""Puts the client's messages back together into entries, and gives them their positions."""

from typing import Any

import msgspec
import pulsar  # type: ignore[import-untyped]

from keyshared.sources.pulsar.raw import RawMessage

# A position reads in decimal as the ledger, 12 digits of entry, and 7 of index in the batch.
ENTRIES_PER_LEDGER = 10**12
MESSAGES_PER_ENTRY = 10**7

_BATCH_SIZE_TAG = 6 << 3


class Delivery(msgspec.Struct, gc=False):
    """The messages of one entry that came together.

    A batch comes in part if its connection broke, or another kind of client has acked the rest.

    Attributes:
        entry: The ledger and the entry, as one number.
        batch_size: 0 for an entry that is no batch.
    """

    entry: int
    batch_size: int
    first_id: Any
    indexes: list[int]
    raws: list[RawMessage]

    @property
    def is_whole(self) -> bool:
        return len(self.raws) >= self.batch_size

    def ids(self) -> list[object]:
        """What acks these messages, and no others."""
        if not self.batch_size:
            return [self.first_id]  # That of a chunked message names all its chunks.
        if not self.is_whole:
            return [raw.message_id() for raw in self.raws]
        return [
            pulsar.MessageId(self.first_id.partition(), *divmod(self.entry, ENTRIES_PER_LEDGER))
        ]


class Assembler:
    def __init__(self) -> None:
        self._begun: Delivery | None = None

    def add(self, raws: list[Any]) -> list[Delivery]:
        """Return the deliveries that these messages end."""
        ended, begun = [], self._begun
        for raw in raws:
            raw.__class__ = RawMessage
            message_id = raw.message_id()
            entry, index = entry_of(message_id), message_id.batch_index()
            if begun is not None and (entry != begun.entry or index <= begun.indexes[-1]):
                ended.append(begun)
                begun = None
            if index < 0:
                ended.append(Delivery(entry, 0, message_id, [0], [raw]))
                continue
            if begun is None:
                begun = Delivery(entry, _batch_size(message_id), message_id, [], [])
            begun.indexes.append(index)
            begun.raws.append(raw)
            if index == begun.batch_size - 1:
                ended.append(begun)
                begun = None
        self._begun = begun
        return ended

    def flush(self) -> list[Delivery]:
        """The client has nothing more, so a batch that has begun will not go on."""
        begun, self._begun = self._begun, None
        return [] if begun is None else [begun]


def entry_of(message_id: Any) -> int:
    entry: int = message_id.ledger_id() * ENTRIES_PER_LEDGER + message_id.entry_id()
    return entry


def _batch_size(message_id: Any) -> int:
    """The client shows it only in an id's protobuf form: for a batch, a row of tagged varints."""
    numbers: list[int] = []
    number = shift = 0
    for byte in message_id.serialize():
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return dict(zip(numbers[::2], numbers[1::2], strict=True))[_BATCH_SIZE_TAG]
