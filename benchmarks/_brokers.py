"""The brokers that broker.py measures, each a process on 127.0.0.1, and a load from Go."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PEER_RELEASE = "0.2.0"
PATIENCE = 30


class Broker:
    """`start` after `kill` brings it back on the same port and data."""

    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"pulsar://127.0.0.1:{self.port}"

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        # The system's temporary folder may be in memory, where a commit costs nothing.
        BUILD.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            broker = cls(Path(folder))
            broker.start()
            try:
                yield broker
            finally:
                broker.kill()

    def start(self):
        command, log = self.command(), self.folder / "log"
        began = time.perf_counter()
        with log.open("a") as output:
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)
        while not self._listens():
            if self._process.poll() is not None or time.perf_counter() - began > PATIENCE:
                self.kill()
                raise RuntimeError(f"{self.name} did not start:\n{log.read_text()}")
            time.sleep(0.005)
        self.seconds_to_start = time.perf_counter() - began

    def kill(self):
        self._process.kill()
        self._process.wait()

    def peak_megabytes(self):
        return int(self._read("status").split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def cpu_seconds(self):
        user, system = self._read("stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def _read(self, name):
        return Path(f"/proc/{self._process.pid}/{name}").read_text()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Keyshared(Broker):
    name = "keyshared"
    subscription_type = "KeyShared"

    def command(self):
        flags = ["--data", self.folder / "data", "--port", str(self.port)]
        return [sys.executable, "-m", "keyshared", "serve", *flags]


class PulsarLite(Broker):
    name = "pulsar-lite"
    subscription_type = "Shared"  # Its Key_Shared subscriptions stall.

    def command(self):
        home = BUILD / f"pulsar-lite-{PEER_RELEASE}"
        if not home.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", home]
            subprocess.run([*pip, f"pulsar-lite=={PEER_RELEASE}"], check=True)
        # Whatever --addr says, it serves metrics on every interface unless this file forbids it.
        config = self.folder / "pulsar-lite.toml"
        config.write_text('[metrics]\nenabled = false\naddr = "127.0.0.1:0"\n')
        flags = ["--config", config, "--addr", f"127.0.0.1:{self.port}", "--log-level", "error"]
        return [home / "pulsar_lite/bin/pulsar-lite", *flags, "--db-path", self.folder / "data"]


def load_with_go(broker, topic, count, *flags):
    """Returns the seconds that each phase took."""
    program, source = BUILD / "go-load", ROOT / "benchmarks/_load/main.go"
    # Built within the tests' module, which pins the client.
    subprocess.run(["go", "build", "-o", program, source], cwd=ROOT / "tests/broker/go", check=True)
    command = [program, "-url", broker.url, "-topic", topic, "-count", str(count), *flags]
    return [float(line) for line in subprocess.check_output(command, timeout=120).split()]
