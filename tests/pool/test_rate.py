import time

import pytest

from keyshared import Batch, Pool, Retry
from tests.pool.support import round_robin, running, wait_until


@pytest.mark.parametrize("batch", [None, Batch(size=2)])
def test_calls_and_retries_start_no_faster_than_the_rate(handler_from, batch):
    starts = []

    async def handle(argument):
        starts.append(time.monotonic())
        if len(starts) % 4 == 0:
            raise OSError

    began = time.monotonic()
    retry = Retry(attempts=None, delay=0)
    stats = Pool(handler_from(handle), rate=200, batch=batch, retry=retry).run(round_robin(10, 4))
    assert stats.finished == 40
    assert all(start - began >= n / 200 for n, start in enumerate(sorted(starts)))


def test_a_message_that_waits_for_the_rate_takes_no_worker_and_delays_no_stop(handler_from):
    async def handle(message):
        pass

    pool = Pool(handler_from(handle), rate=0.001)
    with running(pool, round_robin(5, 1)) as run:
        wait_until(lambda: pool.stats().finished)
        pool.stop()
        stats = run.result()
    assert (stats.finished, stats.in_flight, stats.waiting) == (1, 0, 4)
