"""Lines in which users' text stays text; on standard error, above an optional status."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator

from typing_extensions import Buffer

from keyshared.cli.status import CommandError

_STDERR = 2
_ERASE_BELOW = b"\r\x1b[J"
_LINE_UP = b"\x1b[A"
_KEY_WIDTH = 60


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and whatever else a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def quote_key(key: object) -> str:
    """A key of bytes is quoted as text where it is UTF-8."""
    if isinstance(key, bytes):
        try:
            key = key.decode()
        except UnicodeDecodeError:
            return shorten(repr(key), _KEY_WIDTH)
    return repr(shorten(key, _KEY_WIDTH) if isinstance(key, str) else key)


def count_of(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def write_line(text: str) -> None:
    # With standard error closed or full there is nobody left to tell; the exit status remains.
    with contextlib.suppress(OSError):
        sys.stderr.write(printable(text) + "\n")


def say(text: str) -> None:
    write_line(f"keyshared: {text}")


def print_lines(lines: Iterable[str]) -> None:
    # Not through sys.stdout, which would keep what it could not write and fail again at exit.
    try:
        with open(sys.stdout.fileno(), "w", encoding=sys.stdout.encoding, closefd=False) as output:
            output.writelines(line + "\n" for line in lines)
    except BrokenPipeError:
        pass  # The reader has seen enough, as with `| head`.
    except OSError as error:
        raise CommandError(f"cannot write to standard output: {error.strerror}") from None


def check_utf8(role: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        shown = quote_key(text.encode(errors="surrogateescape"))
        raise CommandError(f"{role} must be UTF-8 text, not {shown}") from None


class Screen(io.RawIOBase):
    """Standard error, whose last lines on a terminal may be a status that other output lifts."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._status_shown = False
        self._mid_line = False

    def capture_prints(self) -> None:
        """Send all that Python code prints through here, a line at a time."""
        sys.stdout = sys.stderr = io.TextIOWrapper(
            self,
            encoding=sys.stderr.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )

    def show_status(self, lines: list[bytes]) -> None:
        """The cursor rests on the first line, so erasing works after a resize too."""
        with self._lock:
            if not self._mid_line:
                self._emit(_ERASE_BELOW + b"\n".join(lines) + b"\r" + _LINE_UP * (len(lines) - 1))
                self._status_shown = True

    def erase_status(self) -> None:
        with self._lock:
            if self._status_shown:
                self._status_shown = False
                self._emit(_ERASE_BELOW)

    @contextlib.contextmanager
    def without_status(self) -> Iterator[None]:
        with self._lock:
            self.erase_status()
            yield

    def write(self, data: Buffer) -> int:
        data = bytes(data)
        if data:
            with self.without_status():
                self._mid_line = not data.endswith(b"\n")
                self._emit(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STDERR

    def isatty(self) -> bool:
        return os.isatty(_STDERR)

    @staticmethod
    def _emit(data: bytes) -> None:
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(_STDERR, data) :]
