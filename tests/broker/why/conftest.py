import pytest

pytest.register_assert_rewrite("tests.broker.why.scene")

from tests.broker.why.scene import Scene  # noqa: E402


@pytest.fixture
def scene(shared_broker):
    with Scene(shared_broker) as scene:
        yield scene
