"""A connected producer: checks each entry, and answers in order once it is on disk."""

import logging
from functools import partial

from keyshared.broker.entries import read_entry
from keyshared.broker.frames import frame, framed
from keyshared.broker.journal import CANNOT_SAVE, ROW_OVERHEAD, Append
from keyshared.broker.link import Link
from keyshared.broker.protocol import Command, Error, Refusal, Type, Wire
from keyshared.broker.topic import Topic

log = logging.getLogger("keyshared.broker")

_SEQUENCE_MAX = 2**63 - 1


class Producer:
    def __init__(self, link: Link, producer_id: int, topic: Topic, name: str, epoch: int) -> None:
        self.link = link
        self.id = producer_id
        self.topic = topic
        self.name = name
        self.epoch = epoch
        self.last_sequence: int | None = None  # Known once it has been told that it may send.
        self._has_failed = False
        self._has_been_logged = False
        self._receipt = Command(type=Type.SEND_RECEIPT.value)
        self._receipt.send_receipt.producer_id = producer_id

    def send(self, send: Wire, tail: bytes) -> None:
        journal, weight = self.topic.context.journal, len(tail) + ROW_OVERHEAD
        sequence, highest = send.sequence_id, send.highest_sequence_id
        try:
            entry = self._entry(send, tail)
        except Refusal as error:
            refusal = error
            journal.in_turn(lambda _: self._refuse(weight, sequence, refusal))
        else:
            answer = partial(self._answer, weight, sequence, highest)
            if entry is None:
                journal.in_turn(answer)
            else:
                journal.append(entry, answer)
        self.link.hold(weight)

    def _entry(self, send: Wire, tail: bytes) -> Append | None:
        """None for a duplicate."""
        assert self.last_sequence is not None
        context = self.topic.context
        if self._has_failed or context.journal.failure is not None:
            raise self._storage_refusal()
        if send.txnid_least_bits or send.txnid_most_bits:
            raise Refusal(Error.NOT_ALLOWED, "keyshared does not support transactions")
        header, data = read_entry(tail)
        # Chunks share one sequence number, so only the last is tested.
        if not context.deduplication or header.chunk < header.chunks - 1:
            return Append(self.topic, header, data, None)
        if send.sequence_id <= self.last_sequence:
            return None
        highest = send.highest_sequence_id if send.highest_sequence_id <= _SEQUENCE_MAX else 0
        self.last_sequence = min(max(send.sequence_id, highest), _SEQUENCE_MAX)
        return Append(self.topic, header, data, (self.name, self.last_sequence))

    def _answer(self, weight: int, sequence: int, highest: int, position: int | None) -> None:
        if position is None:
            return self._refuse(weight, sequence, self._storage_refusal())
        receipt = self._receipt.send_receipt
        receipt.sequence_id, receipt.highest_sequence_id = sequence, highest
        receipt.message_id.ledgerId = -1 if position < 0 else self.topic.id
        receipt.message_id.entryId = position
        self.link.send(framed(self._receipt))
        return self.link.release(weight)

    def _refuse(self, weight: int, sequence: int, refusal: Refusal) -> None:
        code = refusal.code
        if code == Error.NOT_ALLOWED:
            if not self._has_been_logged:
                self._has_been_logged = True
                log.warning(
                    "refusing a message of %r on %r: %s", self.name, self.topic.name, refusal
                )
            # At any other code, C++ and Python reconnect and send everything again, for ever.
            if self.link.client.startswith("Pulsar-CPP"):
                code = Error.CHECKSUM
        self.link.send(
            frame(
                Type.SEND_ERROR,
                producer_id=self.id,
                sequence_id=sequence,
                error=code,
                message=str(refusal),
            )
        )
        self.link.release(weight)

    def _storage_refusal(self) -> Refusal:
        # Its client will reconnect and send again. Until then nothing may overtake what failed.
        self._has_failed = True
        return Refusal(Error.PERSISTENCE, CANNOT_SAVE)
