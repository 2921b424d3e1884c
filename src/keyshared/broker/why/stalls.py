"""Names the rule that keeps a key's next message back, from what the dispatcher has in memory."""

from keyshared.broker.consumer import Consumer
from keyshared.broker.delivery.shared import SharedDelivery
from keyshared.broker.subscription import Subscription
from keyshared.broker.why.facts import Cause


def holder_of(delivery: SharedDelivery, key: bytes) -> Consumer | None:
    lane = delivery.dispatcher.lanes.get(key)
    return None if lane is None or lane.holder is None else lane.holder.consumer


def is_not_reading(consumer: Consumer) -> bool:
    return consumer.has_unsent and not consumer.link.is_writable


def stall_of_consumer(delivery: SharedDelivery, consumer: Consumer) -> Cause | None:
    if is_not_reading(consumer):
        return Cause.NOT_READING
    if delivery.is_blocked:
        return Cause.SUBSCRIPTION_UNACKED_LIMIT
    if delivery.accounts[consumer].is_blocked:
        return Cause.CONSUMER_UNACKED_LIMIT
    return Cause.NO_PERMITS if consumer.permits <= 0 else None


def stall_of_key(subscription: Subscription, key: bytes) -> Cause:
    """Why a waiting message of this key does not go out on a Key_Shared subscription."""
    delivery, context = subscription.delivery, subscription.topic.context
    if delivery is None:
        return Cause.NO_CONSUMERS
    assert isinstance(delivery, SharedDelivery)
    assert delivery.selector is not None
    if (owner := delivery.selector.select(key)) is None:
        return Cause.NO_OWNER
    lane = delivery.dispatcher.lanes.get(key)
    if lane is not None and lane.holder is not None:
        if lane.holder.consumer is not owner:
            return Cause.DRAINING
        if lane.in_flight >= context.in_flight_per_key:
            return Cause.IN_FLIGHT_LIMIT
    if cause := stall_of_consumer(delivery, owner):
        return cause
    room = context.look_ahead.room(delivery.waiting, len(delivery.accounts), subscription.pump_soon)
    return Cause.MOVING if room else Cause.LOOK_AHEAD_FULL
