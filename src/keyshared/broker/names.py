"""Checks the names that clients choose. They are only ever data: never a path, SQL or a format."""

from keyshared.broker.protocol import Error, Refusal

NAME_LENGTH_MAX = 1_000


def checked_name(what: str, name: object, *, may_be_empty: bool = False) -> str:
    if not isinstance(name, str):  # Protobuf gives bytes for a string that is not UTF-8.
        raise Refusal(Error.NOT_ALLOWED, f"the {what} name is not UTF-8")
    if len(name) > NAME_LENGTH_MAX:
        raise Refusal(Error.NOT_ALLOWED, f"the {what} name is over {NAME_LENGTH_MAX} characters")
    if not name and not may_be_empty:
        raise Refusal(Error.NOT_ALLOWED, f"the {what} name is empty")
    return name


def full_topic_name(given: object) -> str:
    """`orders` and `public/default/orders` both mean `persistent://public/default/orders`."""
    name = checked_name("topic", given)
    scheme, separator, path = name.partition("://")
    if not separator:
        scheme, path = "persistent", name if "/" in name else f"public/default/{name}"
    if scheme != "persistent":
        raise Refusal(Error.NOT_ALLOWED, f"keyshared has only persistent topics, not {name!r}")
    parts = path.split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise Refusal(Error.NOT_ALLOWED, f"a topic is NAME or TENANT/NAMESPACE/NAME, not {name!r}")
    return f"persistent://{path}"
