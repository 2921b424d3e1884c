"""What every topic of one broker shares."""

from collections import deque
from dataclasses import dataclass, field

from keyshared.broker.catalog import Catalog
from keyshared.broker.database import Database
from keyshared.broker.guard import Guard
from keyshared.broker.journal import Journal
from keyshared.broker.look_ahead import LookAhead
from keyshared.broker.schemas import Schemas


@dataclass(frozen=True, kw_only=True)
class Context:
    database: Database
    journal: Journal
    catalog: Catalog
    schemas: Schemas
    guard: Guard
    look_ahead: LookAhead
    in_flight_per_key: float
    barred_consumers: set[str] = field(default_factory=set)  # By name. Only tests bar any.
    # The latest of every subscription, even of those that have gone since.
    warnings: deque[str] = field(default_factory=lambda: deque(maxlen=100))
