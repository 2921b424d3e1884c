import pytest

from keyshared import Retry
from keyshared.dispatch.retry import delay_after


def test_delays_grow_to_the_cap_until_the_attempts_are_spent():
    retry = Retry(attempts=5, delay=1, factor=3, max_delay=20)
    delays = [delay_after(retry, attempt, OSError(), jitter=0) for attempt in range(1, 6)]
    assert delays == [1, 3, 9, 20, None]


def test_jitter_takes_up_to_half_off():
    assert delay_after(Retry(delay=8), 1, OSError(), jitter=0.5) == 6


def test_retrying_for_ever_does_not_overflow():
    assert delay_after(Retry(attempts=None), 10**6, OSError(), jitter=0) == 60
    assert delay_after(Retry(attempts=None, delay=0), 10**6, OSError(), jitter=0) == 0


def test_only_the_named_errors_are_retried():
    retry = Retry(on=(OSError, KeyError))
    assert delay_after(retry, 1, ConnectionError(), jitter=0) == 0.1
    assert delay_after(retry, 1, ValueError(), jitter=0) is None


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("attempts", 0, ValueError),
        ("attempts", 2.5, TypeError),
        ("attempts", True, TypeError),
        ("delay", -1, ValueError),
        ("delay", float("nan"), ValueError),
        ("factor", 0.5, ValueError),
        ("max_delay", "60", TypeError),
        ("on", OSError(), TypeError),
        ("on", [OSError], TypeError),
    ],
)
def test_a_bad_option_is_named(option, value, error):
    with pytest.raises(error, match=option):
        Retry(**{option: value})
