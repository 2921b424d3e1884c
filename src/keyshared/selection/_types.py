"""The type names that this package shares."""

from collections.abc import Hashable
from typing import Any, SupportsIndex, TypeAlias

from typing_extensions import TypeVar

Consumer = TypeVar("Consumer", bound=Hashable, default=Any)

Key: TypeAlias = str | bytes | SupportsIndex

Run: TypeAlias = tuple[int, int, int]
"""A first slot, a last slot, and the owner index that they and all between are to have."""

NOBODY = 0
"""The owner index of a slot with no owner."""
