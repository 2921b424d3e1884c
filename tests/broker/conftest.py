import pytest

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
