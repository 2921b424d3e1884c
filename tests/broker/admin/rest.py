"""Plain HTTP, with paths under /admin/v2 unless they start with a slash."""

import http.client
import json
from email.message import Message
from typing import NamedTuple

from tests.broker.server import PATIENCE


class Reply(NamedTuple):
    status: int
    headers: Message
    body: bytes

    @property
    def value(self):
        return json.loads(self.body) if self.body else None

    @property
    def reason(self):
        return self.value["reason"]


class Rest:
    def __init__(self, broker, token=None):
        self._address = broker.http_url.removeprefix("http://")
        self._headers = {"Content-Type": "application/json"}
        if token is not None:
            self._headers["Authorization"] = f"Bearer {token}"

    def __call__(self, method, path, body=None, **headers):
        path = path if path.startswith("/") else f"/admin/v2/{path}"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(self._address, timeout=PATIENCE)
        try:
            connection.request(method, path, data, self._headers | headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def status(self, method, path, body=None):
        return self(method, path, body).status

    def ok(self, method, path, body=None):
        reply = self(method, path, body)
        assert reply.status < 300, f"{method} {path}: {reply.status} {reply.body[:500]}"
        return reply.value

    def get(self, path):
        return self.ok("GET", path)
