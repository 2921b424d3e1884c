"""Opens the data, listens, and shuts down in the right order."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keyshared.broker.connection import Connection, service_url
from keyshared.broker.context import Context
from keyshared.broker.database import Database
from keyshared.broker.folder import StorageError
from keyshared.broker.journal import Journal
from keyshared.broker.link import Links
from keyshared.broker.look_ahead import LookAhead
from keyshared.broker.topics import Topics

GOODBYE_PATIENCE = 1.0  # How long clients get to read their last receipts.


class ListenError(Exception):
    """The address cannot be used. The text is one line for the operator."""


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Path
    host: str
    port: int
    in_flight_per_key: int | None
    look_ahead: int
    deduplication: bool


async def serve(options: Options, on_ready: Callable[[str], None], stop: asyncio.Event) -> None:
    """Run a broker on this loop, which is its own, until `stop` is set or a read fails."""
    with contextlib.closing(Database(options.data)) as database:
        journal, links = Journal(database), Links()
        journal.task.add_done_callback(lambda _: stop.set())
        faults = _stop_on_storage_errors(stop)
        try:
            context = Context(
                database=database,
                journal=journal,
                look_ahead=LookAhead(options.look_ahead),
                in_flight_per_key=options.in_flight_per_key or math.inf,
                deduplication=options.deduplication,
            )
            server = await _listen(options, links, Topics(context))
            with contextlib.closing(server):
                on_ready(service_url(server.sockets[0].getsockname()))
                await stop.wait()
        finally:
            for link in links.open:
                link.stop_reading()
            try:
                await journal.close()
            finally:
                await _say_goodbye(links)
    if faults:
        raise faults[0]


async def _listen(options: Options, links: Links, topics: Topics) -> asyncio.Server:
    try:
        return await asyncio.get_running_loop().create_server(
            lambda: Connection(links, topics), options.host, options.port, backlog=1_024
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise ListenError(f"cannot listen on {options.host} port {options.port}: {cause}") from None


def _stop_on_storage_errors(stop: asyncio.Event) -> list[StorageError]:
    """A broker that cannot read would hold messages back in silence."""
    faults: list[StorageError] = []

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if isinstance(error := context.get("exception"), StorageError):
            faults.append(error)
            stop.set()
        else:
            loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle)
    return faults


async def _say_goodbye(links: Links) -> None:
    for link in list(links.open):
        link.close()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(GOODBYE_PATIENCE):
            while links.open:
                await asyncio.sleep(0.005)
    for link in list(links.open):
        link.abort()
    await asyncio.sleep(0)
