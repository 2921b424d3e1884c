"""Each target on its seeds, on damaged copies of them, and on what once broke it."""

import random
from pathlib import Path

import pytest

from tests.fuzz.commands import commands
from tests.fuzz.targets import TARGETS

FINDINGS = Path(__file__).with_name("findings")


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_only_promised_errors_come_out(target):
    chance = random.Random(0)
    for data in [*TARGETS[target], *map(Path.read_bytes, FINDINGS.glob(f"{target.__name__}-*"))]:
        target(data)
        for _ in range(0 if target is commands else 10):
            at = chance.randrange(len(data))
            target(data[:at] + chance.randbytes(2) + data[at + chance.randrange(3) :])


@pytest.mark.parametrize("seed", range(15))
def test_any_order_of_commands_leaves_the_broker_sound(seed):
    commands(random.Random(seed).randbytes(3_000))
