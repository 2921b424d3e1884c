"""Cuts a byte stream into frames, and builds them: two sizes, a command, and maybe an entry."""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from keyshared.broker.protocol import Command, Type, Violation, Wire

MESSAGE_SIZE_MAX = 5 * 2**20
FRAME_SIZE_MAX = MESSAGE_SIZE_MAX + 10_240  # Clients allow this much for the command.

_SIZES = struct.Struct(">II")  # of all that follows the first, and of the command


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Wire, bytes]]:
        """Yield each whole frame's command and the bytes after it. May raise Violation."""
        buffer, start = self._buffer, 0
        buffer += data
        while len(buffer) - start >= 4:
            size = int.from_bytes(buffer[start : start + 4])
            if not 4 <= size <= FRAME_SIZE_MAX:
                raise Violation(f"a frame of {size:,} bytes, not 4 to {FRAME_SIZE_MAX:,}")
            if len(buffer) - start < _SIZES.size:
                break
            end = start + 4 + size
            command_end = start + _SIZES.size + _SIZES.unpack_from(buffer, start)[1]
            if command_end > end:
                raise Violation("a command that is longer than its frame")
            if end > len(buffer):
                break
            try:
                command = Command.FromString(bytes(buffer[start + _SIZES.size : command_end]))
            except DecodeError:
                raise Violation("a command that is not protobuf") from None
            yield command, bytes(buffer[command_end:end])
            start = end
        del buffer[:start]


def framed(command: Wire, tail_size: int = 0) -> bytes:
    """A frame, less the `tail_size` bytes that the caller sends after it."""
    body: bytes = command.SerializeToString()
    return _SIZES.pack(4 + len(body) + tail_size, len(body)) + body


def frame(kind: Type, **fields: object) -> bytes:
    command = Command(type=kind.value, **{kind.name.lower(): fields})
    getattr(command, kind.name.lower()).SetInParent()  # An empty body must be sent too.
    return framed(command)
