import itertools
import queue
import threading

import pytest

from keyshared import Message, Pool, Stats
from tests.pool.support import pause, round_robin, running, until, wait_until


async def as_async(pairs):
    for pair in pairs:
        yield pair


every_kind = pytest.mark.parametrize("kind", [list, iter, as_async])


@every_kind
def test_pairs_become_messages(kind):
    seen = []
    Pool(seen.append, workers=1).run(kind([("a", {"n": 1}), [b"b", None], ("", 3)]))
    assert seen == [Message("a", {"n": 1}, 0), Message(b"b", None, 1), Message("", 3, 2)]


@every_kind
def test_an_empty_source_is_a_finished_run(kind):
    assert Pool(print).run(kind([])) == Stats()


@every_kind
@pytest.mark.parametrize(
    ("item", "error", "complaint"),
    [
        ("ab", TypeError, "not a .key, value. pair"),
        ({"id": 1, "name": 2}, TypeError, "not a .key, value. pair"),
        ((1, 2, 3), TypeError, "not a .key, value. pair"),
        ((1.5, "v"), TypeError, "not float"),
        ((True, "v"), TypeError, "not bool"),
        (("\ud800", "v"), ValueError, "no UTF-8 form"),
    ],
)
def test_a_bad_item_is_named_after_earlier_ones_have_finished(kind, item, error, complaint):
    pool = Pool(lambda message: None)
    with pytest.raises(error, match=f"position 6.*{complaint}"):
        pool.run(kind([*round_robin(2, 3), item, ("later", 0)]))
    assert pool.stats() == Stats(finished=6)


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("rows.csv", "FileSource"),
        ({"a": 1}, "items"),
        (queue.Queue(), "queue.get"),
        (7, "iterable"),
    ],
)
def test_what_is_no_source_gets_a_hint(source, hint):
    with pytest.raises(TypeError, match=hint):
        Pool(print).run(source)


def test_the_sources_own_error_comes_after_earlier_messages():
    def pairs():
        yield from round_robin(2, 3)
        raise OSError("the connection broke")

    pool = Pool(lambda message: None)
    with pytest.raises(OSError, match="the connection broke"):
        pool.run(pairs())
    assert pool.stats().finished == 6


def test_a_slow_source_delays_neither_results_nor_a_stop(handler_from):
    results, silence = [], threading.Event()

    def pairs():
        for n in range(3):
            yield "k", n
            wait_until(lambda n=n: n in results)
        silence.wait()

    async def handle(message):
        return message.value

    pool = Pool(handler_from(handle), on_result=lambda _, result: results.append(result))
    with running(pool, pairs()) as run:
        wait_until(lambda: len(results) == 3)
        pool.stop()
        assert run.result() == Stats(finished=3)
    silence.set()


def test_a_stop_ends_the_wait_for_an_async_source():
    async def pairs():
        yield "k", 0
        await until(lambda: False)

    pool = Pool(lambda message: None, on_result=lambda *_: pool.stop())
    assert pool.run(pairs()) == Stats(finished=1)


@pytest.mark.parametrize("kind", [iter, as_async])
@pytest.mark.parametrize("window", [1, 7, 100])
def test_reading_never_runs_ahead_of_the_window(kind, window):
    read, finished, ahead = itertools.count(1), [], []

    def pairs():
        for pair in round_robin(50, 6):
            ahead.append(next(read) - len(finished))
            yield pair

    async def handle(message):
        await until(lambda: len(ahead) >= window)
        await pause()

    Pool(handle, workers=4, window=window, on_result=lambda m, _: finished.append(m)).run(
        kind(pairs())
    )
    assert max(ahead) == window
