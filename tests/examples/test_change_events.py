import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "change_events.py"


def test_the_script_agrees_with_a_serial_run():
    done = subprocess.run([sys.executable, "-W", "error", EXAMPLE], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "20,000 changes" in done.stdout
    assert "rows equal those of a serial run" in done.stdout


def test_batches_mix_keys_and_each_worker_keeps_one_connection(example, tmp_path):
    apply, uses, key_counts = example.apply, set(), []

    def watched(messages, database):
        uses.add((threading.current_thread(), database))
        key_counts.append(len({message.key for message in messages}))
        apply(messages, database)

    example.apply = watched
    assert example.compare(tmp_path)
    threads, connections = map(set, zip(*uses, strict=True))
    assert 1 < len(uses) == len(threads) == len(connections) <= example.WORKERS
    assert max(key_counts) > 1


def test_a_batch_that_fails_halfway_leaves_the_same_table(example, tmp_path):
    apply, failures = example.apply, []

    def first_half_then_fail(messages):
        yield from messages[: len(messages) // 2]
        failures.append(messages)
        raise sqlite3.OperationalError("database is locked")

    def flaky(messages, database):
        doomed = not failures and any(m.position == example.CHANGES - 1 for m in messages)
        apply(first_half_then_fail(messages) if doomed else messages, database)

    example.apply = flaky
    assert example.compare(tmp_path)
    assert len(failures) == 1


def test_the_check_fails_when_a_row_is_not_kept_in_order(example, tmp_path, capsys):
    run_pool = example.run_pool
    example.run_pool = lambda path, changes: run_pool(path, reversed(list(changes)))
    assert not example.compare(tmp_path)
    assert "FAILED" in capsys.readouterr().out
