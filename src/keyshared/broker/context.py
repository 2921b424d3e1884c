"""What every topic of one broker shares."""

from dataclasses import dataclass

from keyshared.broker.database import Database
from keyshared.broker.journal import Journal
from keyshared.broker.look_ahead import LookAhead


@dataclass(frozen=True, kw_only=True)
class Context:
    database: Database
    journal: Journal
    look_ahead: LookAhead
    in_flight_per_key: float
    deduplication: bool
