"""AutoSplit and StickyRanges, in what Pulsar's vectors do not cover."""

import pytest


@pytest.mark.parametrize("size", [1, 3, 65535])
def test_auto_split_needs_a_power_of_two(selection, size):
    with pytest.raises(ValueError, match=f"a power of two and at least 2, not {size}$"):
        selection.AutoSplit(size=size)


def test_a_conflict_names_both_consumers_and_both_ranges(selection):
    sticky = selection.StickyRanges()
    sticky.add("a", ranges=[selection.Range(10, 19)])
    with pytest.raises(ValueError, match=r"'b' .* \[19, 30\], .* \[10, 19\] of consumer 'a'$"):
        sticky.add("b", ranges=[(0, 5), (19, 30)])
    assert sticky.ranges() == {"a": [selection.Range(10, 19)]}


@pytest.mark.parametrize(
    "ranges", [(0, 9), [(1, 2, 3)], [(1.0, 2)], [(False, True)], ["12"], [b"12"], [range(0, 9, 5)]]
)
def test_a_range_must_be_a_pair_of_ints(selection, ranges):
    with pytest.raises(TypeError, match="a pair of ints"):
        selection.StickyRanges().add("a", ranges=ranges)


def test_missing_ranges_are_refused(selection):
    with pytest.raises(ValueError, match="no ranges"):
        selection.StickyRanges().add("a", ranges=None)


def test_ranges_outside_the_slots_are_reported_whole_and_frozen_in_a_snapshot(selection):
    sticky = selection.StickyRanges(size=10)
    impact = sticky.add("a", ranges=iter([(8, 11), (-5, 2), (12, 2**70), (-9, -7)]))
    view = sticky.snapshot()
    owned = {"a": [selection.Range(-9, -7), selection.Range(-5, 2), selection.Range(8, 2**70)]}
    assert impact == selection.Impact(lost={}, gained=owned)
    assert sticky.remove("a") == selection.Impact(lost=owned, gained={})
    assert (view.ranges(), sticky.ranges()) == (owned, {})
