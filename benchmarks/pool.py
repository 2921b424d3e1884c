"""The pool against the same work with no ordering, and against itself at ten times the size."""

import asyncio
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from keyshared import Pool
from keyshared.sources import FileSource

ROUNDS = 3


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def report(what, figure, target):
    print(f"{what}: {figure} (target: {target})", flush=True)


def skewed_keys():
    """The workload of Pulsar issue 21605: a few hot keys among many cold ones."""
    groups = [(10, 1_000), (100, 100), (5_890, 9)]
    pairs = [
        (f"{key}/{keys}", n) for keys, each in groups for key in range(keys) for n in range(each)
    ]
    random.Random(1).shuffle(pairs)

    async def handle(message):
        await asyncio.sleep(0.004)

    async def unordered():
        stream = iter(pairs)

        async def work():
            for pair in stream:
                await handle(pair)

        await asyncio.gather(*(work() for _ in range(30)))

    rounds = [
        (
            seconds(lambda: Pool(handle, workers=30).run(pairs)),
            seconds(lambda: asyncio.run(unordered())),
        )
        for _ in range(ROUNDS)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    report(
        "skewed keys, time against no ordering",
        f"{ours / theirs:.2f} ({ours:.2f} s, {theirs:.2f} s)",
        "at most 1.10",
    )


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run_file(path):
    async def handle(message):
        pass

    source = FileSource(path, key="key", checkpoint=f"{path}.checkpoint")
    print(json.dumps([seconds(lambda: Pool(handle).run(source)), peak_megabytes()]))


def ten_times_the_rows():
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (200_000, 2_000_000):
            path = Path(folder, f"{rows}.csv")
            with path.open("w") as file:
                file.write("key,number,text\n")
                file.writelines(f"key-{n // 5},{n},{'x' * 60}\n" for n in range(rows))
            # A process of its own, so that the peak is this run's.
            output = subprocess.check_output([sys.executable, __file__, "run_file", path])
            figures.append(json.loads(output))
    (small, small_peak), (large, large_peak) = figures
    report("ten times the rows, time", f"{large / small:.1f} ({small:.1f} s, {large:.1f} s)", "10")
    report(
        "ten times the rows, peak memory",
        f"{small_peak:.0f} MB, {large_peak:.0f} MB",
        "the same, under 150 MB",
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        skewed_keys()
        ten_times_the_rows()
