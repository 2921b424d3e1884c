"""A pool's options, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from keyshared._checks import check_callable, check_count, check_number
from keyshared.dispatch.retry import Retry
from keyshared.pool.message import Message
from keyshared.selection import Selector, StickyRanges

OnFailure = Literal["stop", "hold", "skip"]

MAX_WORKERS = 100_000


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    handler: Callable[..., Any]
    selector: Selector[Any] | None
    retry: Retry
    timeout: float | None
    on_failure: OnFailure
    on_result: Callable[[Message, Any], object] | None
    dead_letter: Callable[[Message, BaseException], object] | None
    before_commit: Callable[[], object] | None
    window: int

    def __post_init__(self) -> None:
        check_callable("handler", self.handler)
        for name in ("on_result", "dead_letter", "before_commit"):
            if getattr(self, name) is not None:
                check_callable(name, getattr(self, name))
        check_count("window", self.window)
        if self.timeout is not None:
            check_number("timeout", self.timeout, above=True)
        if self.on_failure not in get_args(OnFailure):
            raise ValueError(
                f'on_failure must be "stop", "hold" or "skip", not {self.on_failure!r}'
            )
        if not isinstance(self.retry, Retry):
            raise TypeError(
                f"retry must be a Retry, not {self.retry!r}: Retry(attempts=1) never retries, "
                "and Retry(attempts=None) retries for ever"
            )
        self.check_selector()

    def check_selector(self) -> None:
        if self.selector is None:
            return
        if not isinstance(self.selector, Selector):
            raise TypeError(f"selector must be a selector, like HashRing(), not {self.selector!r}")
        if isinstance(self.selector, StickyRanges):
            raise TypeError("selector cannot be StickyRanges: the pool has no ranges to give")
        if len(self.selector):
            raise ValueError("selector must be empty and unshared: the pool adds its workers")
