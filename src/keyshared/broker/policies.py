"""What an operator can set on a namespace or a topic. Each of these is enforced."""

from enum import StrEnum, auto

import msgspec

UNLIMITED = -1


class Right(StrEnum):
    PRODUCE = auto()
    CONSUME = auto()
    ADMIN = auto()  # It includes the other two.


class Compatibility(StrEnum):
    ALWAYS_COMPATIBLE = "ALWAYS_COMPATIBLE"
    ALWAYS_INCOMPATIBLE = "ALWAYS_INCOMPATIBLE"
    BACKWARD = "BACKWARD"
    FORWARD = "FORWARD"
    FULL = "FULL"
    BACKWARD_TRANSITIVE = "BACKWARD_TRANSITIVE"
    FORWARD_TRANSITIVE = "FORWARD_TRANSITIVE"
    FULL_TRANSITIVE = "FULL_TRANSITIVE"


class Retention(msgspec.Struct, frozen=True):
    """How much of what every subscription has acked is kept. Either may be `UNLIMITED`."""

    minutes: int
    megabytes: int


class AutoCreation(msgspec.Struct, frozen=True):
    is_allowed: bool = True
    partitions: int = 0


class Policies(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored as MessagePack. None leaves a policy to the level above, and 0 turns a limit off.

    Attributes:
        ttl: Seconds after which an unacked entry counts as acked.
        compaction_threshold: Compact once this many bytes have come since the last time.
        grants: The rights of each role. Those of all levels add up.
    """

    retention: Retention | None = None
    ttl: int | None = None
    deduplication: bool | None = None
    unacked_per_consumer: int | None = None
    unacked_per_subscription: int | None = None
    compaction_threshold: int | None = None
    schema_compatibility: Compatibility | None = None
    schema_is_required: bool | None = None
    schema_may_be_added: bool | None = None
    auto_creation: AutoCreation | None = None
    grants: dict[str, frozenset[Right]] | None = None

    def over(self, lower: "Policies") -> "Policies":
        """These where they are set, and the `lower` ones elsewhere."""
        own = {name: getattr(self, name) for name in self.__struct_fields__}
        changes = {name: value for name, value in own.items() if value is not None}
        return msgspec.structs.replace(lower, **changes) if changes else lower


def broker_policies(*, deduplication: bool) -> Policies:
    """Pulsar's defaults, except that nothing limits a whole subscription's unacked messages."""
    return Policies(
        ttl=0,
        deduplication=deduplication,
        unacked_per_consumer=50_000,
        unacked_per_subscription=0,
        compaction_threshold=0,
        schema_compatibility=Compatibility.FULL,
        schema_is_required=False,
        schema_may_be_added=True,
        auto_creation=AutoCreation(),
    )
