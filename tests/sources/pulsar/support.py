"""A topic on either broker, and a pool that runs beside the test."""

import asyncio
import contextlib
import os
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pulsar

from keyshared import Pool, Retry
from keyshared.sources.pulsar import PulsarSource
from tests.broker.server import PATIENCE, wait_until

ONCE = Retry(attempts=1)
BATCHING = {"batching_enabled": True, "batching_max_publish_delay_ms": 3_600_000}
KEY_BATCHING = BATCHING | {"batching_type": pulsar.BatchingType.KeyBased}


class Topic(contextlib.AbstractContextManager):
    def __init__(self, broker, name=None, **client_options):
        self.broker = broker
        self.name = name or f"topic-{uuid.uuid4().hex[:12]}"
        quiet = pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull)
        self.client = pulsar.Client(broker.url, logger=quiet, **client_options)

    def __exit__(self, *_):
        with contextlib.suppress(pulsar.PulsarException):
            self.client.close()

    def producer(self, **options):
        return self.client.create_producer(self.name, block_if_queue_full=True, **options)

    def publish(self, *groups, **options):
        """Each group of (key, value) is flushed by itself, so with BATCHING it is one entry."""
        producer = self.producer(**options)
        for group in groups:
            for key, value in group:
                producer.send_async(value, None, partition_key=key)
            producer.flush()
        producer.close()

    def source(self, **arguments):
        return PulsarSource(self.broker.url, self.name, subscription="work", **arguments)

    def unacked(self):
        """The values that a new run gets, up to a last message that this adds."""
        self.publish([("end", b"end")])
        with running(self.source(), workers=1) as run:
            wait_until(lambda: b"end" in run.values)
        return run.values[:-1]


def counting(keys, start, stop):
    """For each key, the values from start to stop."""
    return [(f"k{key}", b"%d" % n) for n in range(start, stop) for key in range(keys)]


class Run:
    def __init__(self, handler, options):
        self.messages = []
        self.results = []
        self.pool = Pool(handler, on_result=self._note, **options)

    async def _note(self, message, result):
        self.results.append(result)
        self.messages.append(message)

    @property
    def values(self):
        return [message.value for message in self.messages]

    def by_key(self):
        numbers = defaultdict(list)
        for message in self.messages:
            numbers[message.key].append(int(message.value))
        return numbers

    def wait_for(self, count):
        wait_until(lambda: len(self.messages) >= count or self.ended.done())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def do_nothing(message):
    pass


@contextlib.contextmanager
def running(source, handler=do_nothing, **options):
    run = Run(handler, options)
    with ThreadPoolExecutor(1) as thread:
        run.ended = thread.submit(run.pool.run, source)
        try:
            yield run
        except BaseException:
            run.pool.stop(grace=0)
            raise
        run.pool.stop()
        run.stats = run.ended.result(PATIENCE)


def consume(source, count, handler=do_nothing, **options):
    with running(source, handler, **options) as run:
        run.wait_for(count)
    return run


def describe_raw(message):
    raw = message.raw
    return isinstance(raw, pulsar.Message), raw.value(), raw.properties(), str(raw.message_id())
