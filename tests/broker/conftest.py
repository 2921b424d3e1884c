import pytest

from tests.broker.clients import Topic
from tests.broker.server import running_broker


@pytest.fixture
def broker(tmp_path):
    """A broker of the test's own."""
    with running_broker(tmp_path) as process:
        yield process


@pytest.fixture(scope="module")
def shared_broker(tmp_path_factory):
    """One broker for a module, for tests that need only a topic of their own."""
    with running_broker(tmp_path_factory.mktemp("broker")) as process:
        yield process


_REAL = pytest.param("pulsar", marks=[pytest.mark.peers, pytest.mark.timeout(func_only=True)])


@pytest.fixture(scope="module", params=["keyshared", _REAL])
def either_broker(request):
    """Ours, and then the real one, which shows that the test expects what Pulsar does."""
    return request.getfixturevalue("real_pulsar" if request.param == "pulsar" else "shared_broker")


@pytest.fixture
def topic(either_broker):
    with Topic(either_broker) as topic:
        yield topic
