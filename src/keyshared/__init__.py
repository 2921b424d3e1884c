"""Process a stream in parallel while each key stays in order."""

from keyshared.dispatch.retry import Retry
from keyshared.pool.backlog import Stats
from keyshared.pool.batch import Batch
from keyshared.pool.errors import HandlerError, RetryAfter, Skip
from keyshared.pool.executor import KeyedExecutor
from keyshared.pool.lanes import Lane
from keyshared.pool.lock import KeyedLock
from keyshared.pool.message import Message
from keyshared.pool.pool import Pool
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
