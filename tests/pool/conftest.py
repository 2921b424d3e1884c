import pytest

from tests.pool.support import as_task, as_thread


@pytest.fixture(params=[as_task, as_thread], ids=["tasks", "threads"])
def handler_from(request):
    """Turns a test's `async def`, which waits only through `until`, into either kind of handler."""
    return request.param


@pytest.fixture
def quick_commits(monkeypatch):
    monkeypatch.setattr("keyshared.pool.commits.COMMIT_INTERVAL", 0.005)
