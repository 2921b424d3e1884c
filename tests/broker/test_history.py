"""The checker passes what a broker may do, and catches each thing that it may not."""

import pytest

from tests.broker.history import History


def faults_in(keys, story):
    """Each letter of `keys` is a message's key: a capital has no receipt, and "-" no key."""
    history = History()
    for key in keys:
        number = history.sent(None if key == "-" else key.lower())
        if not key.isupper():
            history.confirmed(number)
    for step in story.split(", "):
        match step.split():
            case ["crash"]:
                history.crashed()
            case [consumer, "leaves"]:
                history.left(consumer)
            case [consumer, verb, *numbers]:
                notes = {
                    "gets": [history.received],
                    "acks": [history.acked],
                    "nacks": [history.nacked],
                    "does": [history.received, history.acked],
                }[verb]
                for number in numbers:
                    for note in notes:
                        note(consumer, int(number))
    return [(fault.kind, fault.number) for fault in history.faults()]


@pytest.mark.parametrize(
    ("keys", "story"),
    [
        pytest.param("kkk", "a gets 0 1 2, a acks 2 0 1", id="many in flight at one consumer"),
        pytest.param("kj", "b gets 1, a gets 0, a acks 0, b acks 1", id="keys pass each other"),
        pytest.param("--", "b gets 1, a gets 0, a acks 0, b acks 1", id="keyless"),
        pytest.param("kk", "a does 0, b does 1", id="a key moves after its ack"),
        pytest.param("kk", "a gets 0 1, a leaves, b does 0 1", id="a key moves after a leave"),
        pytest.param("kk", "a gets 0, a nacks 0, b does 0 1", id="a key moves after a nack"),
        pytest.param("kkk", "a does 0 1, a gets 2, crash, b does 1 2", id="a suffix repeats"),
        pytest.param("kKk", "a does 0 2", id="no receipt and not stored"),
        pytest.param("kKk", "a does 0 1 2", id="no receipt but stored"),
    ],
)
def test_a_sound_history_has_no_faults(keys, story):
    assert faults_in(keys, story) == []


@pytest.mark.parametrize(
    ("keys", "story", "fault"),
    [
        ("kk", "a gets 0, b does 1, a acks 0", ("exclusivity", 1)),
        ("k", "a gets 0, b does 0", ("exclusivity", 0)),
        ("kkk", "a gets 0 1, a acks 1, b does 2, a acks 0", ("exclusivity", 2)),
        ("kk", "a gets 0, c leaves, b does 1, a acks 0", ("exclusivity", 1)),
        ("kk", "a does 1 0", ("order", 1)),
        ("kk", "a gets 0, a leaves, b does 1 0", ("order", 1)),
        ("kk", "a gets 0, a nacks 0, a does 1 0", ("order", 1)),
        ("kk", "a gets 0, crash, a does 1 0", ("order", 1)),
        ("kkk", "a does 0 1, crash, a does 0 2", ("order", 2)),
        ("Kk", "a does 1 0", ("order", 1)),
        ("kj", "a does 0", ("loss", 1)),
        ("k", "a gets 0, a leaves", ("loss", 0)),
        ("k-", "a does 0, crash", ("loss", 1)),
        ("k", "a does 0, a leaves, b does 0", ("repeat", 0)),
        ("k", "a gets 0, a does 0", ("repeat", 0)),
        ("k", "a does 0, crash, a does 0 0", ("repeat", 0)),
        ("k", "a does 0 7", ("invention", 7)),
    ],
)
def test_each_kind_of_fault_is_caught(keys, story, fault):
    assert faults_in(keys, story) == [fault]
