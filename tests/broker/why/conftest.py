import pytest

from tests.broker.why.scene import Scene


@pytest.fixture
def scene(shared_broker):
    with Scene(shared_broker) as scene:
        yield scene
