import email.utils
import subprocess
import sys
import time
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "webhooks.py"


def test_each_customer_gets_its_events_in_order(example):
    with example.serving() as endpoints:
        stats = example.send_all(endpoints)

    everything = list(range(10))
    assert endpoints.accepted == {
        "healthy": everything,
        "throttled": everything,
        "picky": [0, 1, 2, 3, 5, 6, 7, 8, 9],
        "down": everything,
    }
    # Nothing overtook the held event, and a retry before its time would have met a second 429.
    refused = [("down", 0, 503)] * 3 + [("picky", 4, 400), ("throttled", 2, 429)]
    assert sorted(endpoints.refused) == refused
    assert (stats.finished, stats.skipped, stats.held) == (39, 1, 0)


def test_the_script_shows_that_the_others_went_on():
    done = subprocess.run([sys.executable, "-W", "error", EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "10 events of 'down' after 3 attempts: 503 Service Unavailable" in done.stdout
    assert "29 events of other customers were delivered" in done.stdout
    assert "event 4 of 'picky': 400 Bad Request" in done.stdout


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("", 1), ("soon", 1), ("9" * 400, 3600)])
def test_retry_after_in_seconds(example, header, seconds):
    assert example.seconds_to_wait(header) == seconds


def test_retry_after_as_a_date(example):
    header = email.utils.formatdate(time.time() + 600, usegmt=True)
    assert example.seconds_to_wait(header) == pytest.approx(600, abs=30)
