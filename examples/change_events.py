"""Apply a stream of row changes to a SQLite table: in parallel, and in order for each row.

    python examples/change_events.py

Each worker has its own connection, and applies a batch of many rows' changes in one transaction.
SQLite admits one writer at a time, so the gain here is fewer commits; with a database server, the
transactions would overlap too. The changes are made up, from a fixed seed.
"""

import contextlib
import random
import sqlite3
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from keyshared import Batch, Message, Pool, Retry, Stats

CHANGES = 20_000
ACCOUNTS = 500
WORKERS = 4

# Each sets values and adds to none, so the suffix that a key repeats after a crash does no harm.
STATEMENTS = {
    "insert": "INSERT OR REPLACE INTO accounts VALUES (:id, :plan, :balance)",
    "set_plan": "UPDATE accounts SET plan = :plan WHERE id = :id",
    "set_balance": "UPDATE accounts SET balance = :balance WHERE id = :id",
    "delete": "DELETE FROM accounts WHERE id = :id",
}


class Change(NamedTuple):
    operation: str
    id: int
    plan: str
    balance: int


def apply(messages: list[Message[Change]], database: sqlite3.Connection) -> None:
    with database:  # All or nothing, so that a failed batch can be tried again.
        for message in messages:
            database.execute(STATEMENTS[message.value.operation], message.value._asdict())


def connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """A connection's own `with` ends a transaction and leaves it open, hence `closing`."""
    return contextlib.closing(sqlite3.connect(path, timeout=30))


def run_pool(path: Path, changes: Iterable[Change]) -> Stats:
    pool = Pool(
        apply,
        workers=WORKERS,
        resource=partial(connect, path),
        batch=Batch(size=200, linger=0.05, mix_keys=True),
        retry=Retry(on=sqlite3.OperationalError),  # A busy database, but not a broken constraint.
    )
    return pool.run((change.id, change) for change in changes)


def run_serially(path: Path, changes: Iterable[Change]) -> None:
    with connect(path) as database, database:
        for change in changes:
            database.execute(STATEMENTS[change.operation], change._asdict())


def make_changes() -> Iterator[Change]:
    rng = random.Random(0)
    existing: set[int] = set()
    for _ in range(CHANGES):
        account = rng.randrange(ACCOUNTS)
        if account in existing:
            [operation] = rng.choices(["set_balance", "set_plan", "delete"], weights=[7, 2, 1])
        else:
            operation = "insert"
        (existing.discard if operation == "delete" else existing.add)(account)
        yield Change(operation, account, rng.choice(["free", "team", "pro"]), rng.randrange(10**6))


def create_table(path: Path) -> Path:
    with connect(path) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE accounts (id INTEGER PRIMARY KEY, plan TEXT, balance INT)")
    return path


def read_table(path: Path) -> list[tuple[int, str, int]]:
    with connect(path) as database:
        return database.execute("SELECT * FROM accounts ORDER BY id").fetchall()


def compare(folder: Path) -> bool:
    pooled, serial = create_table(folder / "pooled.db"), create_table(folder / "serial.db")
    stats = run_pool(pooled, make_changes())
    print(f"Pool      {stats.finished:,} changes to {ACCOUNTS} accounts, on {WORKERS} connections")
    run_serially(serial, make_changes())
    rows = read_table(pooled)
    if rows != read_table(serial):
        print("Check     FAILED: the table differs from that of a serial run")
        return False
    print(f"Check     all {len(rows)} rows equal those of a serial run")
    return True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if compare(Path(scratch)) else 1)
