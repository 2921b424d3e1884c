"""The real Kafka and Pulsar. A test that uses either gets the mark `peers`."""

import os
import shutil

import pytest

from tests.peers import running_kafka, running_pulsar
from tests.peers.jvm import TOOLS

# Here, so that it comes before any test imports one of them.
pytest.register_assert_rewrite(
    "tests.broker.remote_scenarios",
    "tests.broker.why.scene",
    "tests.cli.driver",
    "tests.sources.churn",
    "tests.sources.kafka.support",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "peers: needs a real Kafka or Pulsar")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "peers" in item.fixturenames:
            item.add_marker("peers")
            # The first start downloads the server, which may take longer than a test may.
            if not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(func_only=True))


@pytest.fixture(scope="session")
def peers():
    """Ask for this before starting a Kafka or Pulsar of your own."""
    if os.environ.get("CI") != "true" and os.environ.get("KEYSHARED_PEERS") != "1":
        pytest.skip("a real Kafka or Pulsar takes minutes: run `make test-peers`")
    for tool in TOOLS:
        if not shutil.which(tool):
            pytest.fail(f"{tool} is not installed")


@pytest.fixture(scope="session")
def kafka(peers, tmp_path_factory):
    with running_kafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def real_pulsar(peers, tmp_path_factory):
    with running_pulsar(tmp_path_factory.mktemp("pulsar")) as server:
        yield server
