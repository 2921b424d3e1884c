import mmap
import random
import sys
from pathlib import Path

import pytest

from keyshared.dispatch.cursor import Cursor


def cursor_over(positions, finished):
    cursor = Cursor()
    for position in positions:
        assert cursor.admit(position)
    for position in finished:
        cursor.finish(position)
    return cursor


def restarted(cursor):
    return Cursor.from_bytes(cursor.to_bytes())


def test_the_mark_never_passes_an_open_position():
    cursor = cursor_over(range(10), finished=range(1, 10))
    assert cursor.mark == 0
    cursor.finish(0)
    assert cursor.mark == 10


def test_ack_holes_survive_a_restart():
    """Pulsar 25540."""
    cursor = restarted(cursor_over(range(30_000), finished=range(0, 30_000, 2)))
    assert [p for p in range(30_000) if cursor.admit(p)] == list(range(1, 30_000, 2))


def test_gaps_count_as_finished():
    """Parallel Consumer 329."""
    offsets = [0, 1, 3, 4, 6, 7]
    assert cursor_over(offsets, finished=offsets).mark == 8


def test_an_open_position_that_reading_passes_over_is_gone():
    """Parallel Consumer 329: 3 was saved as open, then compacted away."""
    cursor = restarted(cursor_over([0, 1, 3, 4, 6, 7], finished=[0, 1, 4, 6, 7]))
    assert cursor.mark == 3
    assert not cursor.admit(4)
    assert cursor.mark == 8


def test_a_stuck_position_keeps_the_cursor_small_however_far_the_stream_runs():
    later = range(2**40, 2**40 + 100_000)
    assert len(cursor_over([5, *later], finished=later).to_bytes()) < 64


@pytest.mark.parametrize("seed", range(20))
def test_across_restarts_exactly_the_unfinished_positions_return(seed):
    rng = random.Random(seed)
    stream = sorted(rng.sample(range(1_000), 400))
    cursor, finished = Cursor(), set()
    for _ in range(8):
        start = rng.choice([0, cursor.mark])
        read = [p for p in stream if p >= start][: rng.randrange(400)]
        assert [p for p in read if cursor.admit(p)] == [p for p in read if p not in finished]
        for position in rng.sample(read, len(read) // 3):
            cursor.finish(position)
            finished.add(position)
        cursor = restarted(cursor)
        assert {p for p in stream if cursor.is_finished(p)} == finished


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:4], "cut short"),
        (lambda data: b"\x09" + data[1:], "version 9"),
        (lambda data: data[:-3], "damaged"),
        (lambda data: data[:1] + bytes(8) + data[9:], "past its end"),
    ],
)
def test_a_damaged_cursor_is_refused(damage, complaint):
    data = cursor_over(range(10), finished=[2, 5]).to_bytes()
    with pytest.raises(ValueError, match=complaint):
        Cursor.from_bytes(damage(data))


def test_a_cursor_over_a_whole_log():
    cursor = Cursor(5)
    cursor.extend_to(20)
    cursor.finish_below(8)
    cursor.finish(11)
    assert (cursor.mark, cursor.end) == (8, 20)
    assert cursor.open_from(10, 3) == restarted(cursor).open_from(10, 3) == [10, 12, 13]


def test_it_finds_only_what_every_other_cursor_has_finished():
    kept = cursor_over(range(10), finished=[])
    others = [cursor_over(range(10), [0, 2, 3, 5, 8]), cursor_over(range(7), [1, 2, 3, 5])]
    untouched = kept.copy()
    assert kept.finished_by(others, below=10, limit=2) == [2, 3]
    assert kept.finished_by(others, below=5, limit=9) == [2, 3]
    kept.finish_all([2, 3])
    assert kept.finished_by(others, below=10, limit=9) == [5]
    assert list(kept.open_positions()) == [0, 1, 4, 5, 6, 7, 8, 9]
    assert list(untouched.open_positions()) == list(range(10))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_finding_nothing_leaks_nothing():
    def pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    empty, short, before = Cursor(), cursor_over(range(3), finished=[]), pages()
    for _ in range(100_000):
        assert not [*short.open_from(9, 1), *empty.open_positions(), *empty.finished_by([], 9, 1)]
    assert (pages() - before) * mmap.PAGESIZE < 10 * 2**20
