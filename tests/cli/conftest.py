import pytest

from tests.cli.driver import Folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # Python would take a handler rewritten within the same second for the one that it cached.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return Folder(tmp_path)
