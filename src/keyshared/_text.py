"""Small pieces of wording that every layer shares. Users' text stays text in them."""

import signal


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and whatever else a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def count_of(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def how_it_ended(status: int) -> str:
    """Of a process, whose status is negative after a signal."""
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def how_to_install(extra: str) -> str:
    """pip finds keyshared installed already, and adds only what the extra needs."""
    return f"in this environment, run pip install 'keyshared[{extra}]'"


def as_saved(data: bytes) -> str:
    """A small file's text, without what editors and shells add: a mark, UTF-16, a line end."""
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return data.decode(encoding, "replace").strip()
