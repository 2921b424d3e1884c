import pytest

from tests.broker.server import running_broker
from tests.sources.pulsar.support import Topic

AS_A_PEER = [pytest.mark.peers, pytest.mark.timeout(func_only=True)]  # It may be downloaded first.


@pytest.fixture(scope="package")
def serve(tmp_path_factory):
    with running_broker(tmp_path_factory.mktemp("broker")) as process:
        yield process


@pytest.fixture(params=["serve", pytest.param("real_pulsar", marks=AS_A_PEER)])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def topic(broker):
    with Topic(broker) as topic:
        yield topic
