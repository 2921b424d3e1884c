"""Process a stream in parallel while each key stays in order."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from keyshared.selection import (
    AutoSplit,
    Balanced,
    HashRing,
    Impact,
    Range,
    Selector,
    Snapshot,
    StickyRanges,
)

if TYPE_CHECKING:
    from keyshared.dispatch.retry import Retry
    from keyshared.pool.backlog import Stats
    from keyshared.pool.batch import Batch
    from keyshared.pool.errors import HandlerError, RetryAfter, Skip
    from keyshared.pool.executor import KeyedExecutor
    from keyshared.pool.lanes import Lane
    from keyshared.pool.lock import KeyedLock
    from keyshared.pool.message import Message
    from keyshared.pool.pool import Pool

__all__ = [
    "AutoSplit",
    "Balanced",
    "Batch",
    "HandlerError",
    "HashRing",
    "Impact",
    "KeyedExecutor",
    "KeyedLock",
    "Lane",
    "Message",
    "Pool",
    "Range",
    "Retry",
    "RetryAfter",
    "Selector",
    "Skip",
    "Snapshot",
    "Stats",
    "StickyRanges",
]

# Loaded on first use, so that the broker and users of the selectors alone start without the pool.
_HOMES = {
    "Retry": "keyshared.dispatch.retry",
    "Stats": "keyshared.pool.backlog",
    "Batch": "keyshared.pool.batch",
    "HandlerError": "keyshared.pool.errors",
    "RetryAfter": "keyshared.pool.errors",
    "Skip": "keyshared.pool.errors",
    "KeyedExecutor": "keyshared.pool.executor",
    "Lane": "keyshared.pool.lanes",
    "KeyedLock": "keyshared.pool.lock",
    "Message": "keyshared.pool.message",
    "Pool": "keyshared.pool.pool",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'keyshared' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
