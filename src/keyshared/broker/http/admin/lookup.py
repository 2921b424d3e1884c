"""Tells a client with an http:// service URL where to connect."""

from typing import NamedTuple

from yarl import URL

from keyshared.broker.commands.lookups import url_of
from keyshared.broker.http.routes import TOPIC, Call, Routes

routes = Routes()


class Urls(NamedTuple):
    binary: str
    http: str

    @property
    def broker_id(self) -> str:
        return self.http.partition("://")[2]


def urls_for(call: Call) -> Urls:
    """By the name that the client used: it cannot dial a wildcard, and a certificate has names."""
    host, http_port = call.request.get_extra_info("sockname", call.site.http_address)[:2]
    try:
        named = URL(f"//{call.request.headers.get('Host', '')}")
        if named.raw_host:
            host, http_port = named.raw_host, named.explicit_port or (443 if call.site.tls else 80)
    except ValueError:
        pass
    return Urls(
        url_of("pulsar+ssl" if call.site.tls else "pulsar", (host, call.site.address[1])),
        url_of("https" if call.site.tls else "http", (host, http_port)),
    )


@routes.add("GET", "/lookup/v2/topic/" + TOPIC, "any")
async def look_up(call: Call) -> dict[str, str]:
    urls, suffix = urls_for(call), "Tls" if call.site.tls else ""
    # C++ rejects a reply that lacks either broker URL.
    reply = dict.fromkeys(("brokerUrl", "brokerUrlTls"), "")
    return reply | {
        f"brokerUrl{suffix}": urls.binary,
        f"httpUrl{suffix}": urls.http,
        "nativeUrl": urls.binary,
        "brokerId": urls.broker_id,
    }
