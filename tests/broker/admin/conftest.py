import uuid

import pytest

from tests.broker.admin.rest import Rest
from tests.broker.clients import connect
from tests.broker.server import running_broker


@pytest.fixture(scope="session")
def shared_broker(tmp_path_factory):
    """One for this whole folder, since each test has a tenant of its own."""
    with running_broker(tmp_path_factory.mktemp("broker")) as process:
        yield process


class Place:
    """A new namespace in a new tenant, and a client that finds its topics by HTTP lookup."""

    def __init__(self, broker):
        self.rest = Rest(broker)
        self.tenant = f"tenant-{uuid.uuid4().hex[:8]}"
        self.name = f"{self.tenant}/space"
        self.path = f"namespaces/{self.name}"
        self.rest.ok("PUT", f"tenants/{self.tenant}", {"allowedClusters": ["standalone"]})
        self.rest.ok("PUT", self.path)
        self.client = connect(broker.http_url)

    def topic(self, local="orders"):
        """Its full name, and its path."""
        return f"persistent://{self.name}/{local}", f"persistent/{self.name}/{local}"

    def filled(self, count):
        """A topic whose subscription `s` has a backlog, and the ids of its messages."""
        name, path = self.topic()
        self.rest.ok("PUT", f"{path}/subscription/s")
        producer = self.client.create_producer(name)
        ids = [producer.send(b"%d" % n, partition_key=f"key-{n % 2}") for n in range(count)]
        producer.close()
        return name, path, ids

    def backlog(self, path, subscription="s"):
        return self.rest.get(f"{path}/stats")["subscriptions"][subscription]["msgBacklog"]


@pytest.fixture
def place(either_broker):
    """On our broker, and then on Pulsar."""
    made = Place(either_broker)
    yield made
    made.client.close()


@pytest.fixture
def own_place(shared_broker):
    """Only on ours, for where the two differ."""
    made = Place(shared_broker)
    yield made
    made.client.close()
