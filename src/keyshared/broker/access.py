"""The producers of one topic: unique names, and who may write alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from keyshared.broker.wire.protocol import AccessMode, Error, Refusal

if TYPE_CHECKING:
    from keyshared.broker.producer import Producer
    from keyshared.broker.topic import Topic


class Producers:
    """
    Attributes:
        connected: By name, those that may send.
        waiting: Those that wait to be exclusive, first come first.
    """

    def __init__(self, topic: Topic) -> None:
        self._topic = topic
        self.connected: dict[str, Producer] = {}
        self.waiting: dict[Producer, None] = {}

    def all(self) -> list[Producer]:
        return [*self.connected.values(), *self.waiting]

    def add(self, producer: Producer, *, may_replace: bool) -> None:
        """Admit it, queue it, or refuse it. It `may_replace` an earlier self of the same name."""
        if self._topic.saved.is_terminated:
            raise Refusal(Error.TOPIC_TERMINATED, f"{self._topic.name} has been terminated")
        self._check_epoch(producer)
        mode, rival = producer.mode, self.connected.get(producer.name)
        if rival is not None and may_replace and producer.epoch > rival.epoch:
            del self.connected[rival.name]
            rival.close()  # It was on a connection that has died.
        if mode == AccessMode.EXCLUSIVE_WITH_FENCING:
            self._fence_all()
        if mode == AccessMode.WAIT_FOR_EXCLUSIVE and self.connected:
            self.waiting[producer] = None
            return
        if mode == AccessMode.EXCLUSIVE and self.connected:
            raise Refusal(Error.PRODUCER_FENCED, f"{self._topic.name} already has a producer")
        if (first := next(iter(self.connected.values()), None)) and first.mode != AccessMode.SHARED:
            raise Refusal(Error.PRODUCER_BUSY, f"{first.name!r} is the topic's exclusive producer")
        if self.waiting:  # Or producers that overlap would keep it out for ever.
            raise Refusal(Error.PRODUCER_BUSY, "a producer is waiting to be the topic's only one")
        if producer.name in self.connected:
            raise Refusal(Error.PRODUCER_BUSY, f"producer {producer.name!r} is already connected")
        self._admit(producer)

    def remove(self, producer: Producer) -> None:
        self.waiting.pop(producer, None)
        if self.connected.get(producer.name) is not producer:
            return
        del self.connected[producer.name]
        while self.waiting and not self.connected:
            successor = next(iter(self.waiting))
            del self.waiting[successor]
            try:
                self._check_epoch(successor)
            except Refusal as refusal:
                successor.refuse(refusal)
            else:
                self._admit(successor)

    def evict_all(self) -> None:
        for producer in reversed(self.all()):  # Those that wait first, so that none is admitted.
            producer.evict()

    def _fence_all(self) -> None:
        for producer in list(self.waiting):
            producer.refuse(_fenced())
        self.evict_all()

    def _check_epoch(self, producer: Producer) -> None:
        """One that was exclusive before cannot return once another has been."""
        theirs, ours = producer.topic_epoch, self._topic.saved.epoch
        if producer.mode != AccessMode.SHARED and theirs is not None and theirs < (ours or 0):
            raise _fenced()

    def _admit(self, producer: Producer) -> None:
        if producer.mode != AccessMode.SHARED:
            saved = self._topic.saved
            if saved.epoch is None or producer.topic_epoch != saved.epoch:  # It is not returning.
                saved.epoch = producer.topic_epoch = 0 if saved.epoch is None else saved.epoch + 1
            self._topic.note_change()
        self.connected[producer.name] = producer
        producer.confirm()


def _fenced() -> Refusal:
    return Refusal(Error.PRODUCER_FENCED, "another producer has taken the topic for itself")
