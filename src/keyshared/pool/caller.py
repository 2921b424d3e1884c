"""Calls a plain handler, with its resource, on the current thread."""

from collections.abc import Callable
from typing import Any

from keyshared.pool.resources import Resource


class Caller:
    """All but `kill` is called by the one thread that it serves."""

    def __init__(self, handler: Callable[..., Any], resource: Callable[[], Any] | None) -> None:
        self._handler = handler
        self._resource = None if resource is None else Resource(resource)

    def open(self) -> None:
        """An error here stops the run."""
        if self._resource is not None:
            self._resource.open()

    def prepare(self) -> None:
        """Do what must not count as the next call's time. An error here stops the run."""

    def call(self, argument: object) -> Any:
        if self._resource is None:
            return self._handler(argument)
        return self._resource.use(self._handler, argument)

    def kill(self) -> None:
        """Interrupt whatever it is doing, if that can be done."""

    def close(self) -> None:
        if self._resource is not None:
            self._resource.close()
