"""The judge of the churn tests finds each fault that it is there for."""

from types import SimpleNamespace

import pytest

from tests.sources.churn import Call, judge

A, B, KILLED = (SimpleNamespace(was_killed=killed) for killed in (False, False, True))


def verdict_on(*steps, seconds=0.5):
    calls = [Call(0, n, at, at + seconds, member) for at, (member, n) in enumerate(steps)]
    return judge(calls, published=3, keys=1)


def test_a_suffix_may_repeat_after_a_kill():
    verdict = verdict_on((KILLED, 0), (KILLED, 1), (A, 0), (A, 1), (B, 2))
    verdict.assert_promises_kept()
    assert verdict.repeats == 2


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("lost", verdict_on((A, 0), (A, 1))),
        ("overlaps", verdict_on((A, 0), (B, 1), (B, 2), seconds=1.5)),
        ("out_of_order", verdict_on((KILLED, 0), (KILLED, 1), (A, 0), (A, 2))),
        ("out_of_order", verdict_on((KILLED, 1), (A, 0), (A, 1), (A, 2))),
        ("rewound_without_a_kill", verdict_on((A, 0), (A, 1), (B, 1), (B, 2))),
    ],
)
def test_a_broken_promise_is_named(fault, verdict):
    with pytest.raises(AssertionError, match=fault):
        verdict.assert_promises_kept()
