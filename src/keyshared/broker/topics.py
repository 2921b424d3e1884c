"""All of a broker's topics, loaded at the start and made on first use."""

import msgspec

from keyshared.broker.context import Context
from keyshared.broker.folder import StorageError
from keyshared.broker.names import full_topic_name
from keyshared.broker.protocol import Error, Refusal
from keyshared.broker.subscription import Subscription
from keyshared.broker.topic import Topic

TOPICS_MAX = 100_000


class Topics:
    def __init__(self, context: Context) -> None:
        self.context = context
        try:
            by_id = {
                topic_id: Topic(context, topic_id, name, saved)
                for topic_id, name, saved in context.database.topics()
            }
            for topic_id, name, saved in context.database.subscriptions():
                topic = by_id[topic_id]
                topic.subscriptions[name] = Subscription.from_bytes(topic, name, saved)
        except (msgspec.DecodeError, ValueError, TypeError, KeyError) as error:
            raise StorageError(f"{context.database.name} is damaged: {error}") from error
        self._by_name = {topic.name: topic for topic in by_id.values()}
        self._next_id = max(by_id, default=0) + 1
        for topic in by_id.values():
            if topic.may_have_acked_entries:  # The last run may have ended in the middle of a trim.
                context.journal.note_change(topic)
        context.journal.on_failure = self._trim_all

    def get(self, given_name: object, *, may_create: bool = True) -> Topic:
        name = full_topic_name(given_name)
        if name not in self._by_name:
            if not may_create:
                raise Refusal(Error.TOPIC_NOT_FOUND, f"there is no topic {name!r}")
            if len(self._by_name) >= TOPICS_MAX:
                raise Refusal(Error.NOT_ALLOWED, f"the broker already has {TOPICS_MAX:,} topics")
            self._by_name[name] = Topic(self.context, self._next_id, name, None)
            self._next_id += 1
        return self._by_name[name]

    def _trim_all(self) -> None:
        """Idle topics, too, must give up their acked tails when the disk is full."""
        for topic in self._by_name.values():
            self.context.journal.note_change(topic)
