"""What the pool asks of a source."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from keyshared.pool.message import Message

Commit = Callable[[], Awaitable[None]]


class Source(ABC):
    """A stream of messages that is told which ones are finished.

    Every method runs on the pool's event loop and must not block it. Each run opens the source
    once and, if that succeeded, closes it once. The pool pauses a source by not reading.
    """

    async def open(self) -> None:  # noqa: B027
        """Take what a run needs, or raise if it cannot start."""

    @abstractmethod
    async def read(self, limit: int) -> list[Message]:
        """Wait for the next 1 to `limit` messages. An empty list says that the source is spent.

        Raise only once every message before the fault has been returned: the pool finishes
        those, commits, and then raises the same error. A stop cancels a read that is waiting.
        """

    def finish(self, message: Message) -> None:  # noqa: B027
        """Note that `message` needs no more work."""

    def prepare_commit(self) -> Commit | None:
        """Capture what is finished now, and return the function that saves just that.

        The pool calls `before_commit` between the two steps, and runs one commit at a time.
        """
        return None

    async def close(self) -> None:  # noqa: B027
        """Release what `open` took, without waiting for a read that is blocked."""
