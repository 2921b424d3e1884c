"""Compare HashRing.select with uhashring's get_node on mmh3, as a ratio in one run.

Run it with `python benchmarks/selection.py`. It exits with status 1 if the target is missed.
"""

import platform
import sys
import time
from importlib.metadata import version

import mmh3
import uhashring

from keyshared.selection import BACKEND, HashRing

CONSUMERS = [f"consumer-{number}" for number in range(50)]
POINTS = 100
KEYS = [f"order-{number}" for number in range(10_000)]
ROUNDS = 200
TARGET = 10


def time_select(ring):
    start = time.perf_counter_ns()
    for key in KEYS:
        ring.select(key)
    return (time.perf_counter_ns() - start) / len(KEYS)


def time_get_node(ring):
    start = time.perf_counter_ns()
    for key in KEYS:
        ring.get_node(key)
    return (time.perf_counter_ns() - start) / len(KEYS)


def main():
    ring = HashRing(points=POINTS)
    for consumer in CONSUMERS:
        ring.add(consumer)
    peer = uhashring.HashRing(CONSUMERS, vnodes=POINTS, hash_fn=mmh3.hash)

    # The two take turns and each keeps its best round, so that a busy machine favours neither.
    rounds = [(time_select(ring), time_get_node(peer)) for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    ratio = theirs / ours

    print(f"Python {platform.python_version()} on {platform.machine()}, {BACKEND} backend")
    print(f"{len(CONSUMERS)} consumers, {POINTS} points, {len(KEYS):,} str keys")
    print(f"Best of {ROUNDS} rounds, for each key, with the calling loop included:")
    print(f"{ours:7.0f} ns  keyshared select")
    print(f"{theirs:7.0f} ns  uhashring {version('uhashring')} get_node on mmh3")
    print(f"select is {ratio:.1f} times as fast (target: {TARGET})")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
