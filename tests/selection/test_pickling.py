import copy
import pickle
from pathlib import Path

import pytest

import keyshared.selection

from .conftest import churned, import_portable, join

KEYS = range(300)
COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "oldest-pickle": lambda value: pickle.loads(pickle.dumps(value, protocol=0)),
}


def plain(report):
    return {owner: [(r.start, r.end) for r in ranges] for owner, ranges in report.items()}


def answers(view):
    consumers = view.snapshot().consumers
    return consumers, plain(view.ranges()), view.select_many(KEYS), view.indexes(KEYS)


def future(selector):
    """All that the selector says, now and through some more changes."""
    story = [answers(selector)]
    for number in 1, 6, 0, 4, 5, 1, 3:
        consumer = f"c{number}"
        impact = selector.remove(consumer) if consumer in selector else join(selector, number)
        story.append((plain(impact.lost), plain(impact.gained), answers(selector)))
    return story


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_goes_on_as_the_original_does_and_apart_from_it(selection, kind, copier):
    selector = churned(selection, kind)
    twin, view = COPIERS[copier](selector), COPIERS[copier](selector.snapshot())
    assert (type(twin), type(view)) == (type(selector), selection.Snapshot)
    assert answers(view) == answers(selector)
    assert future(twin) == future(selector) == future(churned(selection, kind))


def test_a_pickle_passes_between_the_backends(kind, monkeypatch):
    selector = churned(keyshared.selection, kind)
    pickled, expected = pickle.dumps([selector, selector.snapshot()]), future(selector)
    with monkeypatch.context() as patch:
        portable = import_portable(patch)
        selector, view = pickle.loads(pickled)
        assert isinstance(selector, portable.Selector)
        pickled = pickle.dumps([selector, view])
        assert (answers(view), future(selector)) == (expected[0], expected)
    selector, view = pickle.loads(pickled)
    assert (answers(view), future(selector)) == (expected[0], expected)


def test_the_first_format_still_opens(selection, kind):
    # Each kind's `churned` selector and its snapshot. This file must never be written again.
    stored = pickle.loads(Path(__file__).with_name("format-1.pickle").read_bytes())
    (selector, view), expected = stored[kind], future(churned(selection, kind))
    assert (answers(view), future(selector)) == (expected[0], expected)


def test_a_later_format_is_refused(selection):
    ring = selection.HashRing()
    with pytest.raises(ValueError, match=r"pickled in format 2.*upgrade"):
        ring.__setstate__(ring.__getstate__() | {"version": 2})


@pytest.mark.parametrize("cells", [b"", b"\0\0\0\0\1\0"])
def test_damaged_cells_are_refused(selection, cells):
    ring = selection.HashRing(size=2)
    with pytest.raises(ValueError, match="cells do not fit"):
        ring.__setstate__(ring.__getstate__() | {"cells": cells})


class Worker:
    pass


@pytest.mark.parametrize("copier", COPIERS)
def test_a_consumer_may_refer_to_its_selector(selection, copier):
    worker = Worker()
    worker.ring = selection.HashRing(size=8)
    worker.ring.add(worker)
    ring = COPIERS[copier](worker.ring)
    owner = ring.select("key")
    assert owner is worker if copier == "copy" else owner.ring is ring
    assert owner in ring.remove(owner).lost


def test_a_subclass_keeps_its_attributes(selection):
    class Labelled(selection.HashRing):
        def __init__(self, label):
            super().__init__()
            self.label = label

    assert copy.deepcopy(Labelled("billing")).label == "billing"
