"""Consumers of the official client join and leave for half an hour, on one subscription."""

import random
import statistics
import subprocess
import time

from tests.broker.clients import Topic
from tests.broker.server import running_broker

SECONDS = 1_800
STRETCH = 20  # Seconds. Each is judged alone, so that the judge's memory stays flat too.
CONSUMERS_MAX = 6
GROWTH_MAX = 1.1


def churn(seed, scale, folder):
    chance, megabytes, messages, changes = random.Random(seed), [], 0, 0
    with running_broker(folder) as broker:
        deadline = time.monotonic() + SECONDS * scale
        while (left := deadline - time.monotonic()) > 0:
            with Topic(broker) as topic:
                topic.name = "churn"
                changes += _stretch(topic, chance, min(left, STRETCH), first_key=messages)
                messages += len(topic.receipts)
            megabytes.append(_resident_megabytes(broker.process.pid))
    # The first quarter fills SQLite's cache and the allocator's pools.
    quarter = max(1, len(megabytes) // 4)
    early = statistics.median(megabytes[quarter : 2 * quarter] or megabytes)
    late = statistics.median(megabytes[-quarter:])
    assert late <= early * GROWTH_MAX, f"the broker grew from {early:.0f} MB to {late:.0f} MB"
    return (
        f"{messages:,} messages, {changes:,} joins and leaves; "
        f"{early:.1f} MB in the second quarter, {late:.1f} MB in the last"
    )


def _stretch(topic, chance, seconds, first_key):
    """Names and keys are always new, so that anything kept for each of them shows as growth."""
    keys = [f"key-{first_key + number}" for number in range(200)]
    deadline, changes = time.monotonic() + seconds, 0
    consumers = [topic.subscribe(f"first-{first_key}")]
    while time.monotonic() < deadline:
        if len(topic.history.keys) - len(topic.receipts) < 1_000:
            topic.send(chance.choices(keys, k=40), size=200)
        for consumer in consumers:
            consumer.poll(100, wait=0.001)
            consumer.ack(*list(consumer.held)[: -chance.randint(1, 4)])
        if chance.random() < 0.3:
            changes += 1
            if len(consumers) >= chance.randint(2, CONSUMERS_MAX):
                consumers.pop(chance.randrange(len(consumers))).close()
            else:
                consumers.append(topic.subscribe(f"consumer-{first_key}-{changes}"))
    topic.publish(keys)
    topic.finish(*consumers)
    return changes


def _resident_megabytes(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1_000
