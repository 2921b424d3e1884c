"""The file of messages that were given up on. `FileSource` reads it back.

A file's letter holds its `row`. A broker's holds its `partition` and its `record`: the key and the
value as they came, each null, text, or {"base64": ...} where it is not UTF-8.
"""

import base64
import errno
import fcntl
import io
import json
import mmap
import os
import re
from pathlib import Path
from typing import Any, Self

import msgspec

from keyshared.pool.message import Message
from keyshared.sources.disk import sync_folder, write_all
from keyshared.sources.errors import SourceError, trying_to
from keyshared.sources.records import CsvRecord, JsonRecord

MARK = "keyshared_dead_letter"
START = b'{"%s":' % MARK.encode()
_VERSION = 1
_ERROR_CHARS_MAX = 10_000
_HEAD_BYTES = 64 * 1024


class BrokerRecord(msgspec.Struct, frozen=True, gc=False):
    """A record as its broker had it, out of reach of a handler that changes the decoded value."""

    key: bytes | None
    value: bytes | None
    partition: str | None

    @property
    def text(self) -> str:
        """Checkpoints store its checksum."""
        return repr((self.key, self.value))


class DeadLetterFile:
    """Appends one line for each message. The file is created at the first."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._action = f"write dead letters to {self._path}"
        self._file: io.FileIO | None = None
        self._is_regular = True  # Not a device or a pipe, which can only be written to.
        self._unsynced = False

    def __enter__(self) -> Self:
        with trying_to(self._action):
            if self._path.exists():
                self._is_regular = self._path.is_file()
                self._open()
            else:
                folder = self._path.resolve().parent
                os.close(os.open(folder, os.O_DIRECTORY))
                if not os.access(folder, os.W_OK):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self.sync()
        except SourceError:
            if error_type is None:  # Otherwise the first error is the one to tell.
                raise
        finally:
            if self._file is not None:
                self._file.close()
                self._file = None

    def write(self, message: Message, error: BaseException) -> None:
        line = _wrap(message, error)
        with trying_to(self._action):
            file = self._file or self._open()
            if self._is_regular:
                _append(file, line)
                self._unsynced = True
            else:
                write_all(file, line)

    def sync(self) -> None:
        if self._file is not None and self._unsynced:
            with trying_to(self._action):
                os.fsync(self._file.fileno())
                sync_folder(self._path.resolve().parent)
            self._unsynced = False

    def _open(self) -> io.FileIO:
        if self._path.is_file():
            with self._path.open("rb") as existing:
                first = existing.read(_HEAD_BYTES).decode("utf-8-sig", "replace").lstrip()
            if first and not is_dead_letter(first):
                raise SourceError(f"{self._path} is not a dead-letter file; choose another name")
        self._file = io.FileIO(self._path, "a+" if self._is_regular else "a")
        return self._file


def is_dead_letter(text: str) -> bool:
    """Whether the first line of `text` is a dead letter, or what a crash left of one."""
    return bool(re.match(rf'\{{.*"{MARK}"\s*:', text)) or START.decode().startswith(text)


def is_from_broker(text: str) -> bool:
    """Whether `text` starts with the letter of a broker's record."""
    return bool(re.match(rf'\{{\s*"{MARK}"\s*:\s*\d+\s*,\s*"partition"', text))


def is_torn(line: str) -> bool:
    """Whether a crash cut `line` short. Such a message never counted as finished."""
    start = START.decode()
    if line.endswith(("\n", "\r")) or not (line.startswith(start) or start.startswith(line)):
        return False
    if re.search(r'"attempts":\d+\}$', line):  # It has its end, so the fault is from an edit.
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def unwrap(letter: dict[str, Any]) -> Any:
    """The letter's row. That of a broker's record is its value, read as JSON."""
    _check_version(letter)
    if "row" in letter:
        return letter["row"]
    if "record" not in letter:
        raise ValueError("the dead letter has no field 'row'")
    try:
        return json.loads(read_record(letter).value or b"")
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError("the dead letter's record has no JSON value to serve as a row") from None


def read_record(letter: Any) -> BrokerRecord:
    """The letter's record. That of a file's row has the row as its value, in JSON."""
    if not isinstance(letter, dict) or MARK not in letter:
        raise ValueError("this is not a dead letter")
    _check_version(letter)
    match letter:
        case {"record": {"key": key, "value": value}}:
            return BrokerRecord(_from_json(key), _from_json(value), letter.get("partition"))
        case {"key": key, "row": row}:
            return BrokerRecord(_from_json(key), json.dumps(row).encode(), None)
    raise ValueError("the dead letter has no field 'record' with a key and a value")


def record_of(message: Message) -> BrokerRecord | None:
    """What the broker sent, or None if the message is not a broker's."""
    raw = message.raw
    if isinstance(raw, BrokerRecord):
        return raw
    if message.partition is None:
        return None
    if message.value is None or isinstance(message.value, bytes):  # Nothing was decoded.
        return BrokerRecord(message.key, message.value, message.partition)
    if hasattr(raw, "partition_key"):  # Pulsar's, so its client is installed.
        from keyshared.sources.pulsar.raw import key_of

        return BrokerRecord(key_of(raw), raw.data(), message.partition)
    return BrokerRecord(raw.key(), raw.value(), message.partition)


def as_json(value: Any) -> Any:
    """Bytes as text where they are UTF-8, and otherwise in a form that no text can be taken for."""
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _from_json(value: object) -> bytes | None:
    match value:
        case None:
            return None
        case str() | int():
            return str(value).encode()
        case {"base64": str(text)}:
            return base64.b64decode(text, validate=True)
    raise ValueError('a record\'s key and value must each be text, null or {"base64": ...}')


def _check_version(letter: dict[str, Any]) -> None:
    if letter[MARK] != _VERSION:
        raise ValueError(
            f"the dead letter has version {letter[MARK]!r}; this release reads {_VERSION}"
        )


def _wrap(message: Message, error: BaseException) -> bytes:
    if (record := record_of(message)) is not None:
        origin = {"partition": record.partition, "key": as_json(message.key)}
        content = {"record": {"key": as_json(record.key), "value": as_json(record.value)}}
    else:
        from_file = isinstance(message.raw, CsvRecord | JsonRecord)
        origin = {"key": message.key}
        content = {"row": message.raw.row() if from_file else message.value}
    letter = {
        MARK: _VERSION,
        **origin,
        "position": message.position,
        "error": f"{type(error).__name__}: {error}".removesuffix(": ")[:_ERROR_CHARS_MAX],
        **content,
        "attempts": message.attempt,
    }
    # ASCII, so that a torn line never ends inside a character.
    text = json.dumps(
        letter,
        separators=(",", ":"),
        default=lambda value: msgspec.to_builtins(value, str_keys=True, enc_hook=repr),
    )
    return text.encode() + b"\n"


def _append(file: io.FileIO, line: bytes) -> None:
    """Add the whole line or nothing."""
    fcntl.flock(file, fcntl.LOCK_EX)  # Runs may share the file.
    try:
        _mend_last_line(file)
        size = file.seek(0, os.SEEK_END)
        try:
            write_all(file, line)
        except OSError:
            file.truncate(size)
            raise
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def _mend_last_line(file: io.FileIO) -> None:
    size = file.seek(0, os.SEEK_END)
    if size == 0 or os.pread(file.fileno(), 1, size - 1) == b"\n":
        return
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content:
        start = content.rfind(b"\n") + 1
        last_line = content[start:].decode(errors="replace")
    if is_torn(last_line):
        file.truncate(start)
    else:
        write_all(file, b"\n")
