"""The dispatcher alone: at random, and in every order."""

import math
import time

from tests.dispatch.small_world import TWISTS, explore
from tests.dispatch.world import simulate

RUNS = 1_000_000
SECONDS = 3_600


def simulation(seed, scale, folder):
    deadline, runs, finished = time.monotonic() + SECONDS * scale, 0, 0
    while runs < RUNS * scale and time.monotonic() < deadline:
        try:
            finished += simulate([seed + runs])
        except Exception as error:
            error.seed = seed + runs
            raise
        runs += 1
    return f"{runs:,} runs from seed {seed}, {finished:,} messages finished"


def hand_over(seed, scale, folder):
    states = {
        twist: sum(explore(per_key, twist=twist)[0] for per_key in (1, math.inf))
        for twist in TWISTS[: math.ceil(len(TWISTS) * scale)]
    }
    return ", ".join(f"{count:,} states with {twist}" for twist, count in states.items())
