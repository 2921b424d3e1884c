import pytest

from tests.broker.security.support import token_flags
from tests.broker.server import running_broker


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """A broker that wants tokens, without TLS."""
    folder = tmp_path_factory.mktemp("guarded")
    with running_broker(folder, *token_flags(folder)) as broker:
        yield broker
    assert "eyJ" not in broker.log, "every token starts so"
