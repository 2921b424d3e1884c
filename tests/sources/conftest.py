import contextlib
import resource

import pytest


@pytest.fixture
def disk_full_at():
    """Have the kernel refuse to grow any file past a size, in the middle of a write."""

    @contextlib.contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit
