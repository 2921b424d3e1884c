"""Installs pyrallel-consumer in an environment of its own, since it needs Python 3.12."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

RELEASE = "1.0.0"
HOME = Path(__file__).resolve().parents[1] / "build" / f"pyrallel-consumer-{RELEASE}"
PYTHON_MIN = (3, 12)


class Unavailable(Exception):
    """Says why pyrallel-consumer cannot be measured."""


def pyrallel_python():
    python, installed = HOME / "bin" / "python", HOME / ".installed"
    if not (installed.exists() and python.exists()):
        shutil.rmtree(HOME, ignore_errors=True)
        _make_environment()
        _run(python, "-m", "pip", "install", "--quiet", f"pyrallel-consumer=={RELEASE}")
        installed.touch()
    return python


def _make_environment():
    version = ".".join(map(str, PYTHON_MIN))
    if python := next(filter(_is_new_enough, _pythons()), None):
        _run(python, "-m", "venv", HOME)
    elif micromamba := shutil.which(os.environ.get("MICROMAMBA", "micromamba")):
        channel = ["--override-channels", "--channel", "conda-forge"]
        _run(micromamba, "create", "--yes", "--prefix", HOME, *channel, f"python={version}", "pip")
    else:
        raise Unavailable(f"found no Python {version} or newer on PATH, and no pyenv or micromamba")


def _pythons():
    yield sys.executable
    for minor in range(PYTHON_MIN[1], 20):
        yield from filter(None, [shutil.which(f"python3.{minor}")])
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from sorted(pyenv.glob("versions/3.*/bin/python"))


def _is_new_enough(python):
    """By asking it: pyenv puts shims on PATH for versions that it will not run."""
    check = f"import sys, ensurepip; sys.exit(sys.version_info < {PYTHON_MIN})"
    return subprocess.run([python, "-c", check], capture_output=True).returncode == 0


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{Path(command[0]).name} failed:\n{done.stderr or done.stdout}")
