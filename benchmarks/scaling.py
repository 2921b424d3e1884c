"""The CPU for each message at ten times the keys, the consumers, or the backlog.

The broker's case needs Linux and Go. Name the cases to run, or none for all. The exit status is 1
if a target is missed.
"""

import asyncio
import sys
import time
from functools import partial

from _brokers import Keyshared, load_with_go
from _running import medians, report, run_cases

from keyshared import HashRing, Pool

BASE = {"keys": 1_000, "consumers": 10, "backlog": 30_000}


def cost_in_pool(keys, consumers, backlog, pinned):
    """No call ends until the whole backlog is in the window."""
    all_read = asyncio.Event()

    async def source():
        for number in range(backlog):
            yield f"key-{number % keys}", number
        all_read.set()

    async def handle(message):
        await all_read.wait()

    selector = HashRing() if pinned else None
    pool = Pool(handle, workers=consumers, window=2 * backlog, selector=selector)
    began = time.process_time()
    stats = pool.run(source())
    assert stats.finished == backlog, stats
    return (time.process_time() - began) / backlog


def cost_in_broker(keys, consumers, backlog):
    """The Go client publishes the backlog unbatched, and then consumes it."""
    with Keyshared.running() as broker:
        began = broker.cpu_seconds()
        load_with_go(broker, "benchmark", backlog, keys=keys, consumers=consumers)
        return (broker.cpu_seconds() - began) / backlog


def ten_times(what, cost):
    loads = [BASE, *(BASE | {name: 10 * size} for name, size in BASE.items())]
    base, *costs = medians(*(partial(cost, **load) for load in loads))
    met = [
        report(
            f"{what}, {name} from {size:,} to {10 * size:,}, CPU a message",
            f"{grown / base:.2f} ({base * 1e6:.1f} µs, {grown * 1e6:.1f} µs)",
            "at most 1.5",
            grown / base <= 1.5,
        )
        for (name, size), grown in zip(BASE.items(), costs, strict=True)
    ]
    return all(met)


CASES = {
    "pool": lambda: ten_times("pool", partial(cost_in_pool, pinned=False)),
    "pinned_pool": lambda: ten_times("pinned pool", partial(cost_in_pool, pinned=True)),
    "broker": lambda: ten_times("broker", cost_in_broker),
}


if __name__ == "__main__":
    sys.exit(run_cases(CASES, __doc__))
