"""Where a pool's messages come from."""

from keyshared.sources.errors import SourceError
from keyshared.sources.file import FileSource

__all__ = ["FileSource", "SourceError"]
