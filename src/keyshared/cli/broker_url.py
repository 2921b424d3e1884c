"""A SOURCE that names a broker. No error quotes the URL, since it may hold a password."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

from keyshared.cli.status import CommandError

_KAFKA_FORM = "kafka://HOST:PORT/TOPIC?group=NAME"
_PULSAR_FORM = "pulsar://HOST:PORT/TOPIC?subscription=NAME"
_DEFAULT_PORTS = {"kafka": 9092, "pulsar": 6650, "pulsar+ssl": 6651}
_URL = re.compile(r"([a-z][\w+.-]*)://([^/?]*)/?([^?]*)\??(.*)", re.IGNORECASE | re.DOTALL)
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class BrokerUrl:
    engine: Literal["kafka", "pulsar"]
    servers: str  # as the engine's client takes them
    topics: list[str]
    group: str  # or the subscription


def parse_url(source: str) -> BrokerUrl | None:
    """None if `source` is the name of a file."""
    if not (parts := _URL.fullmatch(source.strip())):
        return None
    scheme, hosts, path, query = parts[1].lower(), parts[2], parts[3], parts[4]
    if scheme not in _DEFAULT_PORTS:
        hint = "; for TLS, set security.protocol in --config FILE" if "kafka" in scheme else ""
        raise CommandError(
            f"cannot read {scheme}://: SOURCE is a file, -, {_KAFKA_FORM} or {_PULSAR_FORM}{hint}"
        )
    if "@" in source:  # Anywhere: a password may itself hold / or ?.
        raise CommandError(
            "a user or password in the URL would show in process lists and logs; "
            "put it in --config FILE (an @ in a name is written %40)"
        )
    is_kafka = scheme == "kafka"
    form = _KAFKA_FORM if is_kafka else _PULSAR_FORM
    servers = ",".join(_address(host, _DEFAULT_PORTS[scheme], form) for host in hosts.split(","))
    return BrokerUrl(
        engine="kafka" if is_kafka else "pulsar",
        servers=servers if is_kafka else f"{scheme}://{servers}",
        topics=[_topic(name, form) for name in path.removesuffix("/").split(",")],
        group=_only_parameter(query, "group" if is_kafka else "subscription", form),
    )


def _address(text: str, default_port: int, form: str) -> str:
    address = _ADDRESS.fullmatch(text.strip())
    if not address or not 0 < (port := int(address[2] or default_port)) <= 65535:
        raise CommandError(f"the URL needs a host, and a port from 1 to 65535: {form}")
    return f"{address[1]}:{port}"


def _topic(text: str, form: str) -> str:
    if not (name := unquote(text.strip())):
        raise CommandError(f"the URL needs a topic: {form}")
    return name


def _only_parameter(query: str, wanted: str, form: str) -> str:
    names, values = [], []
    for parameter in filter(None, query.split("&")):
        name, _, value = parameter.partition("=")
        names.append(name)
        values.append(unquote(value))
    if any(name != wanted for name in names):
        raise CommandError(
            f"the URL takes {wanted} and no other parameter: {form}; "
            "client settings go in --config FILE"
        )
    if len(values) != 1 or not values[0].strip():
        raise CommandError(f"the URL needs one {wanted}: {form}")
    return values[0]
