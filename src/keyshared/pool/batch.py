"""How messages are grouped for one call."""

from dataclasses import dataclass

from keyshared._checks import check_count, check_flag, check_number


@dataclass(frozen=True, kw_only=True, slots=True)
class Batch:
    """Gives the handler a list of messages, in stream order. A batch holds its keys exclusively.

    Attributes:
        size: The most messages in one call.
        linger: A batch that is not full goes out this many seconds after its first message was
            read, or when the source is spent.
        mix_keys: Whether a batch may have several keys. One that fails is retried key by key.
    """

    size: int = 100
    linger: float = 0.05
    mix_keys: bool = False

    def __post_init__(self) -> None:
        check_count("size", self.size)
        check_number("linger", self.linger)
        check_flag("mix_keys", self.mix_keys)
