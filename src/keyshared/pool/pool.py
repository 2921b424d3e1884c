"""The public face of the pool."""

import contextlib
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any, SupportsIndex

from keyshared._checks import check_count, check_number
from keyshared.dispatch.retry import Retry
from keyshared.pool.backlog import Stats
from keyshared.pool.driver import run_blocking, run_on_this_loop
from keyshared.pool.iterables import as_source
from keyshared.pool.message import Message
from keyshared.pool.run import Run
from keyshared.pool.settings import MAX_WORKERS, OnFailure, Settings
from keyshared.pool.source import Source
from keyshared.selection import Selector

Pair = tuple[str | bytes | SupportsIndex | None, Any]
AnySource = Source | Iterable[Pair] | AsyncIterable[Pair]

_DEFAULT_RETRY = Retry()


class Pool:
    """Calls `handler` on many messages at once, and on one message of each key at a time.

    Args:
        handler: Takes a `Message`. An async one runs on tasks, a plain one on threads.
        workers: The most calls at once.
        selector: An empty selector, to pin each key to one worker.
        retry: How often and how soon a failed call is made again.
        timeout: Seconds after which a call counts as failed. It keeps its key until it ends.
        on_failure: What follows the last attempt. "stop" ends the run with `HandlerError`, "hold"
            leaves the key's messages open and goes on with other keys, and "skip" dead-letters
            the message and goes on with its key.
        on_result: Gets each message and its result, before the key's next call.
        dead_letter: Gets each skipped message and its error.
        before_commit: Called before the source's cursor is saved. Flush your output here.
        window: The most messages kept in memory.

    Callbacks may be async, and run one at a time. An exception in one stops the pool.
    """

    def __init__(
        self,
        handler: Callable[[Message], object],
        *,
        workers: int = 64,
        selector: Selector[Any] | None = None,
        retry: Retry = _DEFAULT_RETRY,
        timeout: float | None = None,
        on_failure: OnFailure = "stop",
        on_result: Callable[[Message, Any], object] | None = None,
        dead_letter: Callable[[Message, BaseException], object] | None = None,
        before_commit: Callable[[], object] | None = None,
        window: int = 10_000,
    ) -> None:
        check_count("workers", workers, most=MAX_WORKERS)
        self._workers = workers
        self._settings = Settings(
            handler=handler,
            selector=selector,
            retry=retry,
            timeout=timeout,
            on_failure=on_failure,
            on_result=on_result,
            dead_letter=dead_letter,
            before_commit=before_commit,
            window=window,
        )
        self._busy = threading.Lock()
        self._run: Run | None = None  # The current run or, for its figures, the last one.
        self._stopped_early = False

    def run(self, source: AnySource) -> Stats:
        """Work until the source is spent and only held keys remain, or until `stop`.

        The source is one of `keyshared.sources`, or an iterable or async iterable of
        `(key, value)`. However the run ends, the source's cursor is saved first.
        """
        with self._running(source) as run:
            run_blocking(run)
        return run.backlog.stats()

    async def run_async(self, source: AnySource) -> Stats:
        """Like `run`, on the caller's event loop."""
        with self._running(source) as run:
            await run_on_this_loop(run)
        return run.backlog.stats()

    def stop(self, grace: float | None = None) -> None:
        """Start no more calls, and end the run once the running ones have ended.

        Calls that outlast `grace` seconds stay open. This returns at once, and is safe from any
        thread or signal handler. A stop that comes before the pool's first run ends that run.
        """
        if grace is not None:
            check_number("grace", grace)
        if self._run is None:
            self._stopped_early = True
        if self._run is not None:  # Not `else`: the run may have begun between the two tests.
            self._run.stop(grace)

    def resize(self, workers: int) -> None:
        """Change the number of workers. Those that go finish their calls first."""
        check_count("workers", workers, most=MAX_WORKERS)
        self._workers = workers
        if self._run is not None:
            self._run.resize(workers)

    def stats(self) -> Stats:
        """The figures of the current run, or of the last one."""
        return Stats() if self._run is None else self._run.backlog.stats()

    @contextlib.contextmanager
    def _running(self, source: AnySource) -> Iterator[Run]:
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("this pool is already running")
        try:
            self._settings.check_selector()
            run = self._run = Run(self._settings, as_source(source), self._workers)
            run.resize(self._workers)  # In case another thread has just changed it.
            if self._stopped_early:
                self._stopped_early = False
                run.stop(grace=None)
            yield run
            if run.error is not None:
                raise run.error
        finally:
            self._busy.release()
