import itertools
import pickle

import pytest

from keyshared.selection import Range


def slots_of(slots):
    return set() if slots is None else set(range(slots.start, slots.end + 1))


def test_ranges_behave_as_their_sets_of_slots():
    ranges = [Range(*ends) for ends in itertools.combinations_with_replacement(range(5), 2)]
    for a, b in itertools.product(ranges, repeat=2):
        assert len(a) == len(slots_of(a))
        assert {slot for slot in range(-1, 6) if slot in a} == slots_of(a)
        assert (a in b) == (slots_of(a) <= slots_of(b))
        assert slots_of(a & b) == slots_of(a.intersection(b)) == slots_of(a) & slots_of(b)


def test_ranges_sort_by_start_then_end():
    assert sorted([Range(2, 2), Range(1, 9), Range(1, 3)]) == [
        Range(1, 3),
        Range(1, 9),
        Range(2, 2),
    ]


def test_a_range_is_an_immutable_value():
    slots = Range(1, 3)
    assert {slots, Range(start=1, end=3), pickle.loads(pickle.dumps(slots))} == {slots}
    with pytest.raises(AttributeError):
        slots.end = 4


def test_bad_ranges_are_refused():
    with pytest.raises(ValueError, match="cannot start at 3, after its end 2"):
        Range(3, 2)
    with pytest.raises(TypeError, match="must be ints"):
        Range("1", "2")
    with pytest.raises(TypeError, match="another Range, not tuple"):
        Range(1, 2) & (1, 2)
