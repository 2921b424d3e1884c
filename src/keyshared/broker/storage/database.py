"""Every SQL statement of the broker. One connection reads on the loop, and one writes off it."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from keyshared.broker.storage.folder import DataFolder, StorageError
from keyshared.broker.wire.entries import Header

VERSION = 2
SEQUENCE_LIFETIME = 7 * 86_400  # How long deduplication remembers a silent producer.

_APPLICATION_ID = int.from_bytes(b"KSHD")
_POSITION_BITS = 40  # An entry's row id is its topic's id, then its position.
_SCHEMA = f"""
    CREATE TABLE topics (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, state BLOB NOT NULL);
    CREATE TABLE subscriptions (
        topic INTEGER, name TEXT, state BLOB NOT NULL, PRIMARY KEY (topic, name));
    CREATE TABLE sequences (
        topic INTEGER, producer TEXT, sequence INTEGER NOT NULL, seen INTEGER NOT NULL,
        PRIMARY KEY (topic, producer));
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY, key BLOB NOT NULL, messages INTEGER NOT NULL,
        size INTEGER NOT NULL, deliver_at INTEGER, chunk_of BLOB, chunk INTEGER NOT NULL,
        chunks INTEGER NOT NULL, mixed_by TEXT, data BLOB NOT NULL);
    CREATE INDEX delayed ON entries (id >> {_POSITION_BITS}, deliver_at)
        WHERE deliver_at IS NOT NULL;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = 1;
"""
# Each takes the format one version on. A new database goes through all of them too.
_MIGRATIONS = {
    1: "CREATE TABLE records (kind TEXT, name TEXT, value BLOB NOT NULL, PRIMARY KEY (kind, name))",
}
TOPIC_ID_MAX = 2 ** (63 - _POSITION_BITS) - 2
_HEADER = ", ".join(Header.__struct_fields__)
_POSITION = f"id & {2**_POSITION_BITS - 1}"
_AMONG = "id IN (SELECT ? + value FROM json_each(?))"
_PLAIN_ROW = "(?, ?, ?, ?, NULL, NULL, 0, 0, NULL, ?)"
_ANY_ROW = f"({', '.join('?' * (len(Header.__struct_fields__) + 2))})"
_ROWS_PER_INSERT_MAX = 1024
_SPARE_PAGES = 2048  # Free pages that are kept for reuse, and the most given back at one time.


@dataclass
class State:
    """Changes other than new entries. A subscription or record that is None is deleted."""

    topics: dict[int, tuple[str, bytes]] = field(default_factory=dict)
    subscriptions: dict[tuple[int, str], bytes | None] = field(default_factory=dict)
    trimmed: list[tuple[int, list[int]]] = field(default_factory=list)
    deleted_topics: set[int] = field(default_factory=set)
    records: dict[tuple[str, str], bytes | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.topics or self.deleted_topics or self.records)


NewEntry = tuple[int, int, Header, bytes]  # topic, position, header, data
Sequences = dict[tuple[int, str], int]  # by topic and producer


class Database:
    def __init__(self, path: Path) -> None:
        self._folder = DataFolder(path)
        self.name = self._folder.database
        self._next_expiry = 0.0
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._folder.close)
            try:
                self._writer = on_failure.enter_context(contextlib.closing(self._connect()))
                self._prepare()
                self._reader = self._connect()
            except (sqlite3.Error, OSError) as error:
                raise StorageError(f"cannot open {self.name}: {error}") from error
            on_failure.pop_all()
        self._folder.size_reserve()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        self._folder.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.name, isolation_level=None, check_same_thread=False)

    def _prepare(self) -> None:
        if sqlite3.sqlite_version_info < (3, 32):  # Older ones take only 999 values in a statement.
            raise StorageError(f"the broker needs SQLite 3.32, and has {sqlite3.sqlite_version}")
        self._writer.execute("SELECT * FROM json_each('[]')")  # Some builds lack it.
        is_new = not self._writer.execute("SELECT 1 FROM sqlite_master").fetchall()
        if not is_new and self._pragma("application_id") != _APPLICATION_ID:
            raise StorageError(f"{self.name} is not a keyshared database; choose another folder")
        if not is_new and not 1 <= (version := self._pragma("user_version")) <= VERSION:
            raise StorageError(
                f"{self.name} has version {version}, and this release reads up to {VERSION}; "
                "upgrade keyshared"
            )
        if is_new:
            self._writer.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self._writer.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;
            PRAGMA secure_delete = OFF;
            PRAGMA journal_size_limit = {8 * 2**20};
        """)
        if is_new:
            self._writer.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
            self._folder.sync()
        for version in range(self._pragma("user_version"), VERSION):
            self._writer.executescript(
                f"BEGIN; {_MIGRATIONS[version]}; PRAGMA user_version = {version + 1}; COMMIT;"
            )

    # Reading, on the loop

    def topics(self) -> list[tuple[int, str, bytes]]:
        return self._read("SELECT id, name, state FROM topics")

    def subscriptions(self) -> list[tuple[int, str, bytes]]:
        return self._read("SELECT topic, name, state FROM subscriptions")

    def records(self, kind: str) -> list[tuple[str, bytes]]:
        return self._read("SELECT name, value FROM records WHERE kind = ?", kind)

    def size_from(self, topic: int, start: int) -> int:
        query = "SELECT total(size) FROM entries WHERE id >= ? AND id < ?"
        return int(self._read(query, _first_id(topic) + start, _first_id(topic + 1))[0][0])

    def size_of(self, topic: int, positions: Sequence[int]) -> int:
        query = f"SELECT total(size) FROM entries WHERE {_AMONG}"
        return int(self._read(query, _first_id(topic), json.dumps(positions))[0][0])

    def first_from(self, topic: int, start: int) -> tuple[int, bytes] | None:
        """The position and data of the first entry that is stored at or after `start`."""
        query = (
            f"SELECT {_POSITION}, data FROM entries WHERE id >= ? AND id < ? ORDER BY id LIMIT 1"
        )
        rows = self._read(query, _first_id(topic) + start, _first_id(topic + 1))
        return rows[0] if rows else None

    def end_of(self, topic: int) -> int:
        """One past the position of the topic's last stored entry."""
        query = f"SELECT {_POSITION} FROM entries WHERE id >= ? AND id < ? ORDER BY id DESC LIMIT 1"
        rows = self._read(query, _first_id(topic), _first_id(topic + 1))
        return int(rows[0][0]) + 1 if rows else 0

    def last_sequence(self, topic: int, producer: str) -> int:
        query = "SELECT sequence FROM sequences WHERE topic = ? AND producer = ?"
        rows = self._read(query, topic, producer)
        return int(rows[0][0]) if rows else -1

    def headers(self, topic: int, positions: Sequence[int]) -> dict[int, Header]:
        query = f"SELECT {_POSITION}, {_HEADER} FROM entries WHERE {_AMONG} ORDER BY id"
        return _by_position(self._read(query, _first_id(topic), json.dumps(positions)))

    def may_hold(self, topic: int, key: bytes, start: int, end: int) -> dict[int, Header]:
        """The entries in a span that have this key, or are batches with several keys."""
        query = f"""
            SELECT {_POSITION}, {_HEADER} FROM entries
            WHERE id >= ? AND id < ? AND (key = ? OR mixed_by IS NOT NULL) ORDER BY id"""
        first = _first_id(topic)
        return _by_position(self._read(query, first + start, first + end, key))

    def data(self, topic: int, positions: Sequence[int]) -> dict[int, bytes]:
        query = f"SELECT {_POSITION}, data FROM entries WHERE {_AMONG}"
        return dict(self._read(query, _first_id(topic), json.dumps(positions)))

    def delayed(self, topic: int, after: tuple[int, int], limit: int) -> dict[int, Header]:
        """Delayed entries in order of time and position, from after one such pair."""
        # Two seeks: given a pair, SQLite would scan all the entries that share its time.
        query = f"""
            SELECT {_POSITION}, {_HEADER} FROM entries INDEXED BY delayed
            WHERE id >> {_POSITION_BITS} = ? AND {{}} ORDER BY deliver_at, id LIMIT ?"""
        at, row_id = after[0], _first_id(topic) + after[1]
        rows = self._read(query.format("deliver_at = ? AND id > ?"), topic, at, row_id, limit)
        rows += self._read(query.format("deliver_at > ?"), topic, at, limit - len(rows))
        return _by_position(rows)

    def _read(self, query: str, *parameters: object) -> list[Any]:
        try:
            return self._reader.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise StorageError(f"cannot read {self.name}: {error}") from error

    # Writing, on the journal's thread

    def commit(self, entries: list[NewEntry], sequences: Sequences, state: State) -> None:
        """All of it is on disk when this returns, or it raises StorageError."""
        try:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                self._save_state(state)
                self._insert(entries)
                self._save_sequences(sequences)
        except sqlite3.Error as error:
            self._folder.give_up_reserve()
            raise StorageError(f"cannot write {self.name}: {error}") from error

    def shrink(self) -> bool:
        """Give some free pages back to the disk if most are free. True if it should go on."""
        with contextlib.suppress(sqlite3.Error):  # The next commit will report it.
            free = self._pragma("freelist_count")
            if free > max(_SPARE_PAGES, self._pragma("page_count") // 2):
                self._writer.executescript(
                    f"PRAGMA incremental_vacuum({_SPARE_PAGES}); PRAGMA wal_checkpoint;"
                )
                return True
        return False

    def recover(self) -> bool:
        """After a failed commit, free what can be freed. True if there is room again."""
        try:
            self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            for _ in range(16):
                self._writer.executescript(
                    f"PRAGMA incremental_vacuum({_SPARE_PAGES // 4});"
                    "PRAGMA wal_checkpoint(TRUNCATE);"
                )
        except sqlite3.Error:
            return False
        return self._folder.take_reserve()

    def _insert(self, entries: list[NewEntry]) -> None:
        # Binding None is slow, and most entries have it in every column that may have it.
        plain: list[object] = []
        special: list[object] = []
        for topic, position, header, data in entries:
            row_id = topic << _POSITION_BITS | position
            if header.deliver_at is None and header.chunk_of is None and header.mixed_by is None:
                plain += (row_id, header.key, header.messages, header.size, data)
            else:
                special += (row_id, *astuple(header), data)
        self._insert_rows(_PLAIN_ROW, plain)
        self._insert_rows(_ANY_ROW, special)

    def _insert_rows(self, row: str, values: list[object]) -> None:
        # Many rows to a statement, since each statement must win the GIL back from a busy loop.
        # Only powers of two, so that the statements stay prepared.
        width, done = row.count("?"), 0
        while left := (len(values) - done) // width:
            count = min(_ROWS_PER_INSERT_MAX, 1 << left.bit_length() - 1)
            # REPLACE, because a commit that reported failure may have reached the disk.
            query = f"REPLACE INTO entries VALUES {', '.join([row] * count)}"
            self._writer.execute(query, values[done : done + count * width])
            done += count * width

    def _save_state(self, state: State) -> None:
        execute = self._writer.execute
        for identity, value in state.records.items():
            if value is None:
                execute("DELETE FROM records WHERE kind = ? AND name = ?", identity)
            else:
                execute("REPLACE INTO records VALUES (?, ?, ?)", (*identity, value))
        for topic, (name, saved) in state.topics.items():
            execute("REPLACE INTO topics VALUES (?, ?, ?)", (topic, name, saved))
        for owner, cursor in state.subscriptions.items():
            if cursor is None:
                execute("DELETE FROM subscriptions WHERE topic = ? AND name = ?", owner)
            else:
                execute("REPLACE INTO subscriptions VALUES (?, ?, ?)", (*owner, cursor))
        for topic, positions in state.trimmed:
            execute(
                f"DELETE FROM entries WHERE {_AMONG}", (_first_id(topic), json.dumps(positions))
            )
        for topic in state.deleted_topics:
            span = _first_id(topic), _first_id(topic + 1)
            execute("DELETE FROM entries WHERE id >= ? AND id < ?", span)
            execute("DELETE FROM topics WHERE id = ?", (topic,))
            execute("DELETE FROM subscriptions WHERE topic = ?", (topic,))
            execute("DELETE FROM sequences WHERE topic = ?", (topic,))

    def _save_sequences(self, sequences: Sequences) -> None:
        now = int(time.time())
        for identity, sequence in sequences.items():
            query = "REPLACE INTO sequences VALUES (?, ?, ?, ?)"
            self._writer.execute(query, (*identity, sequence, now))
        if sequences and now >= self._next_expiry:
            self._next_expiry = now + 3_600
            self._writer.execute("DELETE FROM sequences WHERE seen < ?", (now - SEQUENCE_LIFETIME,))

    def _pragma(self, name: str) -> int:
        return int(self._writer.execute(f"PRAGMA {name}").fetchall()[0][0])


def _first_id(topic: int) -> int:
    return topic << _POSITION_BITS


def _by_position(rows: Iterable[Sequence[Any]]) -> dict[int, Header]:
    return {row[0]: Header(*row[1:]) for row in rows}
