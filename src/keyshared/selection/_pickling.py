"""The state by which selectors and snapshots are pickled and copied, alike on both backends.

It is a stored format, and the names and shapes of a selector's `__slots__` are part of it. A
change to one needs a new VERSION, and a step in `restore` that converts the older states.
"""

import sys
from array import array
from typing import Any

from ._backend import Reader, Table

VERSION = 1


def state_of(view: Reader[Any]) -> dict[str, Any]:
    """Return a state that shares the consumers with the view, and nothing that a change alters."""
    table = view._table
    state: Any = object.__getstate__(view)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return {
        "version": VERSION,
        "first_slot": table.first_slot,
        "size": table.size,
        "members": list(table.members.items()),
        "owner_count": len(table.owners),
        "cells": _little_endian(table.cells()),
        "overhang": table.overhang,
        "slots": {
            name: _detached(slots[name]) for name in slots if name not in ("_lock", "_table")
        },
        "attributes": dict(attributes or {}),
    }


def restore(view: Reader[Any], state: dict[str, Any]) -> None:
    """Fill in a blank view."""
    if state["version"] != VERSION:
        raise ValueError(
            f"this {type(view).__name__} was pickled in format {state['version']}, and this release"
            f" of keyshared reads format {VERSION}: upgrade it"
        )
    owners = [None] * state["owner_count"]
    for consumer, index in state["members"]:
        owners[index] = consumer
    members = dict(state["members"])
    if len(members) != len(state["members"]):
        raise ValueError(f"two consumers of this {type(view).__name__} have become equal")

    table: Table[Any] = Table(state["first_slot"], state["size"])
    table = table.patched(members, tuple(owners), (), state["overhang"])
    view._table = table.with_cells(_little_endian(state["cells"]))
    for name, value in (state["slots"] | state["attributes"]).items():
        object.__setattr__(view, name, value)


def _detached(value: Any) -> Any:
    """Copy built-in mutable containers, to any depth, and share all else."""
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    if type(value) is list:
        return [_detached(item) for item in value]
    return value.copy() if type(value) in (set, bytearray) else value


def _little_endian(cells: bytes) -> bytes:
    """Convert cells to or from the byte order in which they are stored."""
    if sys.byteorder == "little":
        return cells
    swapped = array("H", cells)
    swapped.byteswap()
    return swapped.tobytes()
