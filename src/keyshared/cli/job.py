"""One `keyshared run`: joins the source, the handler, the pool and the outputs."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from keyshared import Balanced, HandlerError, HashRing, Message, Pool, Retry, Selector, Stats
from keyshared.cli import shell
from keyshared.cli.children import ChildHandler, relay_prints
from keyshared.cli.failures import describe_error, describe_failure, name_message
from keyshared.cli.handler import load_handler
from keyshared.cli.progress import share_done, show_progress
from keyshared.cli.report import write_report
from keyshared.cli.results import ResultWriter
from keyshared.cli.signals import StopOnSignals
from keyshared.cli.status import CommandError, Status
from keyshared.cli.stuck import StuckKeys
from keyshared.cli.tally import KeyTally
from keyshared.cli.terminal import Screen, say, shorten
from keyshared.sources import FileSource, SourceError
from keyshared.sources.dead_letters import DeadLetterFile

_SELECTORS: dict[str, Callable[[], Selector[Any]]] = {"ring": HashRing, "balanced": Balanced}
_FAILURES_NAMED = 10
_WARNING_WIDTH = 1000


@dataclass(frozen=True, kw_only=True)
class Job:
    source: str
    key: str
    file_format: str | None
    checkpoint: str | None
    handler: str | None
    command: str | None
    workers: int | None
    processes: bool
    pin: Literal["ring", "balanced"] | None
    attempts: int
    timeout: float | None
    rate: float | None
    on_failure: Literal["stop", "hold", "skip"]
    dead_letter: str | None
    metrics_host: str
    metrics_port: int | None


def run_job(job: Job) -> Status:
    # Before the handler is imported, since importing it may print.
    screen = Screen()
    results = ResultWriter(screen)
    screen.capture_prints()
    _show_pool_warnings()

    try:
        source = FileSource(
            job.source, key=job.key, format=job.file_format, checkpoint=job.checkpoint
        )
    except SourceError as error:
        raise CommandError(str(error)) from error

    handler: Callable[[Message], Any]
    command = shell.ShellCommand(job.command or "")
    if job.handler is not None:
        handler = ChildHandler(job.handler) if job.processes else load_handler(job.handler)
        retry = Retry(attempts=job.attempts)
    else:
        handler, retry = command.handle, Retry(attempts=job.attempts, on=shell.RETRIED)

    outcomes = _Outcomes(job, results)
    pool = Pool(
        handler,
        workers=job.workers,
        processes=job.processes,
        selector=_SELECTORS[job.pin]() if job.pin else None,
        retry=retry,
        timeout=job.timeout,
        rate=job.rate,
        on_failure=job.on_failure,
        on_result=outcomes.on_result,
        dead_letter=outcomes.dead_letter,
        before_commit=outcomes.before_commit,
    )
    signals = StopOnSignals(pool, last_act=command.kill_all)

    def share_of(stats: Stats) -> float | None:
        return share_done(stats, source._progress(), outcomes.highest_position)

    stuck = StuckKeys(pool)
    fault: Exception | None = None
    with _metrics(job, pool, stuck):
        started = time.monotonic()
        try:
            with (
                outcomes.opened(),
                relay_prints(screen) if job.processes else contextlib.nullcontext(),
                show_progress(screen, pool, stuck, share_of, signals),
            ):
                pool.run(source)
        # The last two: a worker could not start, or the spill could not be read.
        except (HandlerError, SourceError, CommandError, RuntimeError, OSError) as error:
            fault = error
        finally:
            command.kill_all()
        seconds = time.monotonic() - started

    return _conclude(job, pool, outcomes.tally, seconds, fault, interrupted=signals.received)


def _metrics(job: Job, pool: Pool, stuck: StuckKeys) -> contextlib.AbstractContextManager[None]:
    if job.metrics_port is None:
        return contextlib.nullcontext()
    from keyshared.cli.metrics import serve_metrics

    return serve_metrics(job.metrics_host, job.metrics_port, pool, stuck)


def _conclude(
    job: Job,
    pool: Pool,
    tally: KeyTally,
    seconds: float,
    fault: Exception | None,
    *,
    interrupted: bool,
) -> Status:
    """Write the report, unless nothing ran, and then the line that says how the run ended."""
    stats = pool.stats()
    failed = int(isinstance(fault, HandlerError) and job.on_failure == "stop")
    if stats.finished or stats.skipped or stats.held or failed or fault is None:
        write_report(stats, tally, failed=failed, seconds=seconds)

    for lane in pool.lanes(state="held", limit=_FAILURES_NAMED) if stats.held else ():
        if lane.error is not None:
            say(describe_failure(lane, lane.error))

    if isinstance(fault, HandlerError):
        say(describe_failure(fault.message, fault.__cause__ or fault) if failed else str(fault))
        return Status.FAILED
    if fault is not None:
        raise CommandError(str(fault)) from fault
    if interrupted:
        say(f"interrupted; {_how_to_resume(job)}")
        return Status.INTERRUPTED
    if stats.held:
        say(f"some keys are held; {_how_to_resume(job)}")
    elif stats.skipped and job.dead_letter:
        say(f"the skipped rows are in {job.dead_letter}; give it as SOURCE to try them again")
    elif job.checkpoint and not (stats.finished or stats.skipped):
        say(f"nothing was left to do; to start again, delete {job.checkpoint}")
    return Status.FAILED if stats.held or stats.skipped else Status.OK


class _Outcomes:
    """The pool's callbacks: where results and skipped rows go."""

    def __init__(self, job: Job, results: ResultWriter) -> None:
        self.tally = KeyTally()
        self.highest_position = 0
        self._job = job
        self._results = results
        self._dead_letters: DeadLetterFile | None = None
        self._skipped = 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        path = self._job.dead_letter
        with DeadLetterFile(path) if path else contextlib.nullcontext() as self._dead_letters:
            yield

    def on_result(self, message: Message, result: object) -> None:
        if result is not None:
            self._results.write(message, result)
        self._count(message)

    def dead_letter(self, message: Message, error: BaseException) -> None:
        self._skipped += 1
        if self._dead_letters is None:
            # This line is all that remains of the row, so it holds the whole of it.
            row = msgspec.json.encode(message.value).decode()
            say(f"skipped {name_message(message)}: {describe_error(error)}; its row was {row}")
        else:
            self._dead_letters.write(message, error)
            if self._skipped <= _FAILURES_NAMED:
                say(f"skipped {name_message(message)}: {describe_error(error)}")
            elif self._skipped == _FAILURES_NAMED + 1:
                say(f"further skipped rows go only to {self._job.dead_letter}")
        self._count(message)

    def before_commit(self) -> None:
        if self._job.checkpoint:
            self._results.sync()
        if self._dead_letters is not None:
            self._dead_letters.sync()

    def _count(self, message: Message) -> None:
        self.tally.add(message.key)
        self.highest_position = max(self.highest_position, message.position)


def _how_to_resume(job: Job) -> str:
    if job.checkpoint:
        return "run the same command to resume"
    return "without --checkpoint, the next run starts from the first row"


class _WarningLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(shorten(record.getMessage(), _WARNING_WIDTH))


def _show_pool_warnings() -> None:
    logger = logging.getLogger("keyshared")
    logger.addHandler(_WarningLines(logging.WARNING))
    logger.propagate = False
