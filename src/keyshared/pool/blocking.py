"""Drives a run to its end from plain code."""

import asyncio
import contextvars
import threading
from concurrent.futures import Future

from keyshared.pool.run import Run


def run_blocking(run: Run) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside_a_loop(run)
    return _run_here(run)


def _run_here(run: Run) -> None:
    # Runner.run would install a SIGINT handler, so the runner only makes and cleans up the loop.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        try:
            loop.run_until_complete(run.work())
        finally:
            # A task of its own: a KeyboardInterrupt may have struck any of the others.
            run.stopping = True
            loop.run_until_complete(run.close())


def _run_beside_a_loop(run: Run) -> None:
    """In a notebook this thread already runs a loop, so ours needs another thread."""
    outcome: Future[None] = Future()

    def drive() -> None:
        try:
            _run_here(run)
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(drive,), name="keyshared-run", daemon=True).start()
    try:
        outcome.result()
    finally:
        if not outcome.done():  # Interrupted: have the cursor saved first.
            run.stop(grace=0)
            outcome.exception()
