"""KafkaSource on a real Kafka, as ratios within one run. It needs Java and Maven.

Name the cases to run, or none for all. The exit status is 1 if a target is missed.
"""

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from _kafka_runs import record
from _pyrallel import RELEASE, Unavailable, pyrallel_python
from _running import report, run_cases
from confluent_kafka import Producer

ROOT = Path(__file__).resolve().parents[1]
RUNS = Path(__file__).with_name("_kafka_runs.py")
ROUNDS = 3
PARTITIONS = 4
PAUSE = 0.005
RECORDS = 20_000
RECORDS_PUBLISHED = 2_000  # What pyrallel-consumer's own figure is for.
PATIENCE = 60

# Its max_in_flight also bounds what it has read, and it pauses the client past that.
PEER_SETUPS = {
    "its defaults": {},
    "a window as large as ours": {"max_in_flight": 10_000},
    "that window, no strict monitor": {"max_in_flight": 10_000, "strict_monitor": False},
}

servers = contextlib.ExitStack()


@functools.cache
def kafka():
    sys.path.append(str(ROOT))
    from tests.peers import running_kafka

    (ROOT / "build").mkdir(exist_ok=True)
    folder = servers.enter_context(tempfile.TemporaryDirectory(dir=ROOT / "build"))
    return servers.enter_context(running_kafka(Path(folder)))


@functools.cache
def topic_of(count):
    """Keys take turns, and the producer's own partitioner places them."""
    topic = kafka().create_topic(PARTITIONS)
    config = {"enable.idempotence": True, "queue.buffering.max.messages": count, "log_level": 3}
    producer = Producer({"bootstrap.servers": kafka().address, **config})
    for number in range(count):
        key, value = record(number)
        producer.produce(topic, value, key)
    if left := producer.flush(PATIENCE):
        raise RuntimeError(f"Kafka did not take {left:,} records")
    return topic


def rate(consumer, count, pause, python=sys.executable, **options):
    """Records a second. A run fails unless it handled them all, and each key's in order."""
    arguments = json.dumps([consumer, kafka().address, topic_of(count), count, pause, options])
    done = subprocess.run(
        [python, RUNS, arguments], capture_output=True, text=True, timeout=PATIENCE
    )
    if done.returncode:
        raise RuntimeError(f"the run of {consumer} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def medians(consumers, count, pause):
    """Taken in turns, so that a change in the machine's load falls on all alike."""
    rounds = [[rate(consumer, count, pause) for consumer in consumers] for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def best_of_pyrallel():
    """Each setup on its own short topic, then the best on ours. The fastest of all counts."""
    python, rates = pyrallel_python(), {}

    def measure(setup, count):
        rates[setup, count] = found = rate("pyrallel", count, PAUSE, python, **PEER_SETUPS[setup])
        print(f"  pyrallel-consumer, {setup}, {count:,} records: {found:,.0f}/s", flush=True)
        return found

    best = max(PEER_SETUPS, key=lambda setup: measure(setup, RECORDS_PUBLISHED))
    try:
        measure(best, RECORDS)
    except subprocess.TimeoutExpired:
        print(f"  pyrallel-consumer, {best}, {RECORDS:,} records: not done in {PATIENCE} s")
    return max(rates.values())


def slow_handler():
    ours, unordered = medians(["keyshared", "no_broker"], RECORDS, PAUSE)
    met = report(
        "a 5 ms handler, rate against no broker and no ordering",
        f"{ours / unordered:.2f} ({ours:,.0f}/s, {unordered:,.0f}/s)",
        "at least 0.85",
        ours / unordered >= 0.85,
    )
    serial = rate("serial", 500, PAUSE)
    print(
        f"a 5 ms handler, rate against a serial loop: {ours / serial:.0f} ({serial:,.0f}/s)",
        flush=True,
    )
    what = f"a 5 ms handler, rate against pyrallel-consumer {RELEASE} at its best"
    try:
        peer = best_of_pyrallel()
    except Unavailable as error:
        return report(what, f"not measured: {error}", "at least 3", met=False)
    figure = f"{ours / peer:.1f} ({ours:,.0f}/s, {peer:,.0f}/s)"
    return met & report(what, figure, "at least 3", ours / peer >= 3)


def empty_handler():
    ours, bare = medians(["keyshared", "bare_client"], 300_000, 0)
    return report(
        "an empty handler, rate against the bare client",
        f"{ours / bare:.2f} ({ours:,.0f}/s, {bare:,.0f}/s)",
        "60,000/s or half the bare client's rate, whichever is lower",
        ours >= min(60_000, bare / 2),
    )


CASES = {"slow_handler": slow_handler, "empty_handler": empty_handler}


if __name__ == "__main__":
    with servers:
        sys.exit(run_cases(CASES, __doc__))
