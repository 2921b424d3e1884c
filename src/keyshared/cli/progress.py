"""The progress bar, drawn on a terminal only."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from keyshared import Pool, Stats
from keyshared.cli.signals import GRACE, StopOnSignals
from keyshared.cli.terminal import Screen, count_of

_REDRAW_INTERVAL = 0.2


@contextlib.contextmanager
def show_progress(
    screen: Screen, pool: Pool, share_of: Callable[[Stats], float | None], signals: StopOnSignals
) -> Iterator[None]:
    if not screen.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return

    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    console = Console(stderr=True)
    done = threading.Event()
    started = time.monotonic()

    def render() -> bytes:
        stats, elapsed = pool.stats(), time.monotonic() - started
        share = share_of(stats)
        line = Table.grid(padding=(0, 1))
        if signals.received:
            calls = count_of(stats.in_flight, "call")
            text = f"Waiting up to {GRACE:g} s for {calls} to end. Ctrl-C again stops at once."
            line.add_row(Text(text, no_wrap=True))
        else:
            bar = ProgressBar(None if share is None else 1.0, share or 0.0, width=20)
            line.add_column(width=20)
            line.add_column(no_wrap=True, max_width=max(1, console.width - 23))
            line.add_row(bar, Text(_describe(stats, share, elapsed)))
        with console.capture() as capture:
            console.print(line, width=console.width - 1)
        return capture.get().partition("\n")[0].encode(console.encoding, "replace")

    def redraw() -> None:
        while not done.wait(_REDRAW_INTERVAL):
            screen.show_status(render())

    # A thread, so that the bar moves even while a handler blocks the pool's loop.
    thread = threading.Thread(target=redraw, name="keyshared-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        screen.erase_status()


def share_done(stats: Stats, share_read: float | None, highest_position: int) -> float | None:
    """Reading runs a whole window ahead of the work, so a small file is all read at once."""
    if share_read is None:
        return None
    to_do = stats.waiting + stats.in_flight
    this_run = stats.finished + stats.skipped + stats.held + to_do
    rows_read = max(this_run, highest_position + 1)  # After a resume, positions say more.
    return share_read * (1 - to_do / rows_read)


def _describe(stats: Stats, share: float | None, elapsed: float) -> str:
    parts = [] if share is None else [f"{share:4.0%}"]
    parts += [
        f"{stats.finished:,} finished",
        f"{stats.finished / elapsed:,.0f}/s",
        str(timedelta(seconds=int(elapsed))),
    ]
    if stats.retries:
        parts.append(count_of(stats.retries, "retry", "retries"))
    if stats.skipped:
        parts.append(f"{stats.skipped:,} skipped")
    if stats.held:
        parts.append(f"{stats.held:,} held")
    return "  ".join(parts)
