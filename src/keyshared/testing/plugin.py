"""The pytest plugin. Wherever keyshared is installed, every run of pytest loads it."""

import warnings
from collections.abc import Iterator

import pytest

from keyshared.testing.broker import Broker, MixedBatchWarning

_BROKER = pytest.StashKey[Broker]()


@pytest.fixture
def keyshared_broker(request: pytest.FixtureRequest) -> Iterator[Broker]:
    """A fresh broker for Pulsar clients, on free ports. See `keyshared.testing.Broker`."""
    broker = request.node.stash[_BROKER] = Broker()
    yield broker
    del request.node.stash[_BROKER]
    _warn(request.node, broker._stop())


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Follows a test that passed, so that a warning made an error fails it and not its teardown."""
    __tracebackhide__ = True
    if _BROKER in item.stash:
        _warn(item, item.stash[_BROKER]._take_warnings())


def _warn(test: pytest.Item, found: list[MixedBatchWarning]) -> None:
    __tracebackhide__ = True
    for warning in found:
        path, line, _ = test.reportinfo()
        warnings.warn_explicit(warning, MixedBatchWarning, str(path), (line or 0) + 1)
