"""Which consumer owns a key: key -> slot -> consumer.

A selector's whole answer is one immutable table, with a cell for each slot. Writers take a lock,
build the next table, and publish it by one reference store. Readers take no lock: they load that
reference once, so they see a whole old table or a whole new one.
"""

from ._backend import BACKEND
from ._types import Key, is_integer
from .auto_split import AutoSplit
from .balanced import Balanced
from .ranges import Impact, Range
from .ring import HashRing
from .selector import Selector
from .snapshot import Snapshot
from .sticky import StickyRanges

__all__ = [
    "BACKEND",
    "AutoSplit",
    "Balanced",
    "HashRing",
    "Impact",
    "Key",
    "Range",
    "Selector",
    "Snapshot",
    "StickyRanges",
    "is_integer",
]
