"""Two reader threads against one. selection.py runs this in a free-threaded Python."""

import json
import platform
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from keyshared import HashRing

ROUNDS = 25
PASSES = 40


def new_ring(make_consumer=str):
    ring = HashRing(points=100)
    for number in range(50):
        ring.add(make_consumer(f"consumer-{number}"))
    return ring


def select(ring, keys):
    for key in keys:
        ring.select(key)


def select_many(ring, keys):
    ring.select_many(keys)


def keys_per_second(threads, lookup, get_ring):
    ready = threading.Barrier(threads)

    def reader(_):
        ring, keys = get_ring(), [f"order-{number}" for number in range(10_000)]
        ready.wait()
        began = time.perf_counter()
        for _ in range(PASSES):
            lookup(ring, keys)
        return began, time.perf_counter(), PASSES * len(keys)

    with ThreadPoolExecutor(threads) as executor:
        began, ended, done = zip(*executor.map(reader, range(threads)), strict=True)
    return sum(done) / (max(ended) - min(began))


def main():
    if sys._is_gil_enabled():
        sys.exit("the GIL is on")
    shared, immortal = new_ring(), new_ring(sys.intern)
    cases = {
        "select, one ring": (select, lambda: shared),
        "select_many, one ring": (select_many, lambda: shared),
        # Interned strings have no reference count to fight over.
        "select, one ring of interned names": (select, lambda: immortal),
        # Nothing is shared here, so this is as well as the machine can scale.
        "select, a ring for each thread": (select, new_ring),
    }
    best = {row: [0.0, 0.0] for row in cases}
    for _ in range(ROUNDS):
        for row, case in cases.items():
            rates = [keys_per_second(threads, *case) for threads in (1, 2)]
            best[row] = list(map(max, best[row], rates))
    print(json.dumps({"python": platform.python_version(), "rates": best}))


if __name__ == "__main__":
    main()
