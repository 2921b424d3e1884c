"""Deliver webhooks in order for each customer, to endpoints that misbehave.

    python examples/webhooks.py

A local server plays four customers. One is healthy, one asks us to slow down (429), one rejects an
event (400), and one is down until an operator has seen it held, and resumes it.
"""

import contextlib
import email.utils
import json
import queue
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from keyshared import Message, Pool, Retry, RetryAfter, Skip, Stats

CUSTOMERS = ["healthy", "throttled", "picky", "down"]
EVENTS_EACH = 10
THROTTLED_EVENT = 2
REJECTED_EVENT = 4
DEFAULT_WAIT = 1.0
LONGEST_WAIT = 3600.0

Event = dict[str, int]


# The sender


def deliver(message: Message[Event], connection: HTTPConnection) -> None:
    headers = {
        "Content-Type": "application/json",
        # Delivery is at least once. This lets the receiver drop a repeat.
        "Idempotency-Key": f"{message.key}-{message.value['number']}",
    }
    connection.request("POST", f"/{message.key}", json.dumps(message.value).encode(), headers)
    with connection.getresponse() as response:
        response.read()
    if response.status == HTTPStatus.TOO_MANY_REQUESTS:
        raise RetryAfter(seconds_to_wait(response.getheader("Retry-After", "")))
    if response.status == HTTPStatus.BAD_REQUEST:
        raise Skip("400 Bad Request")  # Sending it again would not help.
    if response.status >= 300:
        raise ConnectionError(f"{response.status} {response.reason}")


def seconds_to_wait(retry_after: str) -> float:
    """The header is a count of seconds or a date, and may be missing."""
    if retry_after.strip().isdecimal():
        return min(float(retry_after), LONGEST_WAIT)
    if date := email.utils.parsedate_tz(retry_after):
        return min(email.utils.mktime_tz(date) - time.time(), LONGEST_WAIT)
    return DEFAULT_WAIT


def report_skipped(message: Message[Event], error: BaseException) -> None:
    print(f"Skipped   event {message.value['number']} of {message.key!r}: {error}")


def send_all(endpoints: "Endpoints") -> Stats:
    def connect() -> contextlib.closing[HTTPConnection]:
        return contextlib.closing(HTTPConnection("127.0.0.1", endpoints.server_port, timeout=10))

    pool = Pool(
        deliver,
        workers=2,  # Fewer than the customers: one that waits takes no worker.
        resource=connect,
        retry=Retry(attempts=3, delay=0.05),
        on_failure="hold",
        dead_letter=report_skipped,
    )
    # A run ends when its source is spent and only held keys remain. So the outbox stays open, as a
    # broker's topic would, for as long as there may be a key to resume.
    outbox: queue.Queue[tuple[str, Event] | None] = queue.Queue(maxsize=1000)
    with ThreadPoolExecutor(1) as background:
        run = background.submit(pool.run, iter(outbox.get, None))
        try:
            for number in range(EVENTS_EACH):
                for customer in CUSTOMERS:
                    outbox.put((customer, {"number": number}))
            while not run.done() and not only_held_keys_remain(pool.stats()):
                time.sleep(0.01)
            resume_held_keys(pool, endpoints)
        finally:
            outbox.put(None)
        return run.result()


# The operator


def only_held_keys_remain(stats: Stats) -> bool:
    return stats.finished + stats.skipped + stats.held == len(CUSTOMERS) * EVENTS_EACH


def resume_held_keys(pool: Pool[Event], endpoints: "Endpoints") -> None:
    for lane in pool.lanes(state="held"):
        print(f"Held      {lane.depth} events of {lane.key!r}", end=" ")
        print(f"after {lane.attempt} attempts: {lane.error}")
        print(f"Meanwhile {pool.stats().finished} events of other customers were delivered")
        endpoints.down.discard(lane.key)
        pool.resume(lane.key)
        print(f"Resumed   {lane.key!r}, whose endpoint is back")


# The customers


class Endpoints(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.down = {"down"}
        self.accepted: dict[str, list[int]] = {customer: [] for customer in CUSTOMERS}
        self.refused: list[tuple[str, int, int]] = []  # customer, event, status
        self._throttled_until: float | None = None

    def answer(self, customer: str, number: int) -> HTTPStatus:
        if customer in self.down:
            return HTTPStatus.SERVICE_UNAVAILABLE
        if (customer, number) == ("picky", REJECTED_EVENT):
            return HTTPStatus.BAD_REQUEST
        if (customer, number) == ("throttled", THROTTLED_EVENT):
            self._throttled_until = self._throttled_until or time.monotonic() + 1
            if time.monotonic() < self._throttled_until:
                return HTTPStatus.TOO_MANY_REQUESTS
        return HTTPStatus.OK


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Keeps each worker's connection open.
    server: Endpoints

    def do_POST(self) -> None:
        customer = self.path.removeprefix("/")
        number = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["number"]
        status = self.server.answer(customer, number)
        if status == HTTPStatus.OK:
            self.server.accepted[customer].append(number)
        else:
            self.server.refused.append((customer, number, status))
        self.send_response_only(status)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", "0")
        self.end_headers()


@contextlib.contextmanager
def serving() -> Iterator[Endpoints]:
    with Endpoints() as endpoints:
        threading.Thread(target=endpoints.serve_forever, args=[0.05]).start()
        try:
            yield endpoints
        finally:
            endpoints.shutdown()


def main() -> bool:
    with serving() as endpoints:
        stats = send_all(endpoints)
    print(f"Finished  {stats.finished} delivered, {stats.skipped} skipped, {stats.held} held\n")
    for customer, numbers in endpoints.accepted.items():
        print(f"{customer:<10}got", *numbers)
    expected = {customer: list(range(EVENTS_EACH)) for customer in CUSTOMERS}
    expected["picky"].remove(REJECTED_EVENT)
    return endpoints.accepted == expected


if __name__ == "__main__":
    sys.exit(0 if main() else "FAILED: an event was lost, repeated or out of order")
