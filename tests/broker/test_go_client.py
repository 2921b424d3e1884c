"""Pulsar's Go client against a real broker."""

import subprocess
from pathlib import Path

import pytest

from tests.broker.remote import built, give_up, require, running_client
from tests.broker.remote_scenarios import Scenarios

SOURCES = Path(__file__).with_name("go")

# The first build downloads the client, which may take longer than a test may.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(180, func_only=True)]


def build_commands(output):
    return [["go", "build", "-buildvcs=false", "-o", output / "remote"]]


@pytest.fixture(scope="module")
def client(either_broker):
    require("go")
    probe = subprocess.run(["go", "list", "-m"], cwd=SOURCES, capture_output=True, text=True)
    if probe.returncode:
        give_up(f"this Go is too old for the client: {probe.stderr}")
    output = built(SOURCES, build_commands)
    with running_client([output / "remote"], either_broker.url) as client:
        yield client


class TestGo(Scenarios):
    pass
