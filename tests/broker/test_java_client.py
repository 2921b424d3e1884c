"""Pulsar's Java client against a real broker."""

import os
from pathlib import Path

import pytest

from tests.broker.remote import built, require, running_client
from tests.broker.remote_scenarios import Scenarios, numbered, values

# The first build downloads the client, which may take longer than a test may.
pytestmark = pytest.mark.timeout(180, func_only=True)


def build_commands(output):
    copy_jars = ["dependency:copy-dependencies", f"-DoutputDirectory={output}"]
    return [
        ["mvn", "--batch-mode", "--quiet", *copy_jars],
        ["javac", "-proc:none", "-cp", output / "*", "-d", output, "Remote.java"],
    ]


@pytest.fixture(scope="module")
def client(shared_broker):
    require("java", "javac", "mvn")
    output = built(Path(__file__).with_name("java"), build_commands)
    quick_start = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    command = ["java", *quick_start, "-cp", f"{output}{os.pathsep}{output / '*'}", "Remote"]
    with running_client(command, shared_broker.url) as client:
        yield client


class TestJava(Scenarios):
    @pytest.mark.parametrize("type", ["Failover", "Exclusive"])
    def test_what_was_on_its_way_before_a_redelivery_is_dropped(self, client, topic, type):
        """Only this client has consumer epochs. Its queue refills just as it asks."""
        client.producer(topic, unbatched=True).publish(numbered(300))
        consumer = client.consumer(topic, type, queue=10, receipts=True)
        for first in range(0, 60, 2):
            messages = consumer.take(5)
            consumer.call("redeliver")
            assert values(messages) == list(range(first, first + 5))
            consumer.ack_through(consumer.take(2)[-1])
            consumer.call("redeliver")
