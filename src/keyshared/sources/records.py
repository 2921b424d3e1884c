"""A row as its file has it, out of reach of a handler that changes its dict."""

import json
from typing import Any

import msgspec


class CsvRecord(msgspec.Struct, frozen=True, gc=False):
    names: list[str]
    cells: list[str]

    def row(self) -> dict[str, str]:
        return dict(zip(self.names, self.cells, strict=True))

    @property
    def text(self) -> str:
        """The same however the file is quoted or separated. Checkpoints store its checksum."""
        return "\x1f".join(self.names + self.cells)


class JsonRecord(msgspec.Struct, frozen=True, gc=False):
    text: str

    def row(self) -> Any:
        try:
            return msgspec.json.decode(self.text)
        except msgspec.DecodeError:
            # Slower, but it takes the NaN that Python writes, and says where a fault is.
            return json.loads(self.text)
