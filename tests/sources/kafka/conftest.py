import contextlib

import pytest
from confluent_kafka import Producer

from tests.pool.support import PATIENCE
from tests.sources.kafka.support import PROTOCOLS, Topic, fresh

MOCK_PARTITIONS = 4

# A consumer that closes waits for its fetch, which an idle broker holds for half a second.
PROMPT_FETCH = {"fetch.wait.max.ms": 20}


@pytest.fixture(scope="session")
def mock_address():
    """librdkafka's mock cluster, which lives as long as the client that made it."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 2})
    (broker,) = host.list_topics(timeout=PATIENCE).brokers.values()
    yield f"{broker.host}:{broker.port}"
    del host


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def mock_topic(mock_address, closing):
    """Makes topics. The mock cluster takes seconds to form a group, unless by KIP-848."""
    config = PROTOCOLS["kip-848"] | PROMPT_FETCH
    return lambda: closing(Topic(mock_address, fresh("topic"), MOCK_PARTITIONS, config))


@pytest.fixture
def real_topic(kafka, closing):
    """Makes topics on the real Kafka, with settings as `Kafka.create_topic` takes them."""

    def make(partitions=1, protocol="cooperative", server=kafka, **settings):
        name = server.create_topic(partitions, **settings)
        return closing(Topic(server.address, name, partitions, PROTOCOLS[protocol] | PROMPT_FETCH))

    return make


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.peers)])
def make_topic(request):
    make = request.getfixturevalue(f"{request.param}_topic")
    return make if request.param == "mock" else lambda: make(MOCK_PARTITIONS)


@pytest.fixture
def topic(make_topic):
    """Four partitions, first on the mock cluster and then on the real Kafka."""
    return make_topic()


@pytest.fixture
def frequent_commits(monkeypatch):
    monkeypatch.setattr("keyshared.pool.commits.COMMIT_INTERVAL", 0.1)


@pytest.fixture
def small_buffer(monkeypatch):
    """Has partitions paused after a thousand unread records, not a hundred thousand."""
    monkeypatch.setattr("keyshared.sources.kafka.flow.BUFFERED_RECORDS", 1000)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
