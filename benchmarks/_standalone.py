"""The tests' Pulsar standalone, set up for measuring."""

import contextlib
import sys
import tempfile
import time

from _brokers import BUILD, ROOT, Measured

sys.path.append(str(ROOT))
from tests.peers.jvm import QUICK_START
from tests.peers.pulsar import Pulsar

# As shipped, a receipt does not wait for the disk. Ours does.
SETTINGS = {"journalSyncData": True}
# What Pulsar's own start script gives the JVM.
SHIPPED = [
    "-Xms2g",
    "-Xmx2g",
    "-XX:MaxDirectMemorySize=4g",
    "-XX:+UseZGC",
    "-XX:+PerfDisableSharedMem",
    "-XX:+AlwaysPreTouch",
    "-Dio.netty.tryReflectionSetAccessible=true",
    "-Dio.netty.recycler.maxCapacityPerThread=4096",
]


class LeanPulsar(Measured, Pulsar):
    """With the tests' JVM flags, which give up speed for a quick start and a small heap."""

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        BUILD.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=BUILD) as folder,
            Pulsar.running(cls(folder, SETTINGS)) as pulsar,
        ):
            yield pulsar

    def start(self):
        began = time.perf_counter()
        super().start()
        self.seconds_to_start = time.perf_counter() - began
        return self


class ShippedPulsar(LeanPulsar):
    def __init__(self, folder, settings):
        super().__init__(folder, settings)
        self._java = [each for each in self._java if each not in QUICK_START]

    def _arguments(self):
        return [*SHIPPED, *(each for each in super()._arguments() if not each.startswith("-Xmx"))]
