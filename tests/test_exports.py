import subprocess
import sys

import pytest

import keyshared


@pytest.mark.parametrize("name", keyshared.__all__)
def test_every_public_name_is_there(name):
    assert getattr(keyshared, name).__name__ == name
    assert name in dir(keyshared)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(keyshared, "Poool")


def test_the_broker_starts_without_the_pool():
    code = (
        "import sys, keyshared.cli, keyshared.broker.server; print('keyshared.pool' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
