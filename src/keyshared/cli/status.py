"""How a command ends."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


class CommandError(Exception):
    """Ends a command with `Status.BAD_INPUT`. Its text is the one line that the user sees."""
