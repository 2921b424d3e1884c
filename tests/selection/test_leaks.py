"""Each way through the C core, failures included, gives back every reference and every byte."""

import copy
import gc
import sys
import tracemalloc
from array import array
from contextlib import suppress

import pytest

from .test_lookups import Index, Worker

pytestmark = pytest.mark.parametrize("selection", ["c"], indirect=True)

ROUNDS = 300


def test_nothing_leaks(selection):
    core, types = selection._backend, selection._types
    worker, visitor = Worker(), Worker()
    ring, balanced = selection.HashRing(points=5, size=1000), selection.Balanced(size=64)
    ring.add(worker)
    table = ring._table
    good = [f"order-{ROUNDS}", f"é{ROUNDS}", b"%d" % ROUNDS, ROUNDS**3, ROUNDS**30]
    good.append(Index(lambda: good[3]))
    bad = [ROUNDS / 7, f"\ud800{ROUNDS}", Index(lambda: 1 // 0)]
    lists = [good, tuple(good), *([*good, key] for key in bad), *([good[0], key] for key in bad)]
    data, bits, offsets = bytes(ROUNDS), bytes([255, 255]), memoryview(array("i", [0, 5, 9]))
    columns = [
        types.Column(types.Layout.OFFSETS, offsets, False, buffers, bits, first_bit)
        for buffers in [(data,), (bits,), (data, worker)]
        for first_bit in (0, 99)
    ]
    calls = [
        *((lookup, key) for lookup in (ring.select, ring.slot, ring.owner) for key in good + bad),
        *((lookup, keys) for lookup in (ring.select_many, ring.indexes) for keys in lists + good),
        *((core.hash_column, column, 0) for column in columns),
        *((change, visitor) for change in (ring.add, ring.remove, balanced.add, balanced.remove)),
        (ring.owner, 999),
        (ring.ranges,),
        (copy.copy, ring),
        (table.with_cells, data),
        (table.patched, table.members, table.owners, [(1, 2, 1), (1, 2, 9)]),
        (table.diff, core.Table(1, 1000), lambda start, end: 1 // 0),
    ]
    del table  # The ring moves on from it, and the calls keep it.
    watched = [worker, visitor, ring, data, bits, offsets, *good, *bad, *lists, *columns]

    def measure_after(rounds):
        for _ in range(rounds):
            for call, *arguments in calls:
                with suppress(TypeError, ValueError, ZeroDivisionError):
                    call(*arguments)
        gc.collect()
        return list(map(sys.getrefcount, watched)), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        references, memory = measure_after(20)
        references_after, memory_after = measure_after(ROUNDS)
    finally:
        tracemalloc.stop()
    assert references_after == references
    assert memory_after - memory < ROUNDS * 16  # Less than the smallest object in each round.
