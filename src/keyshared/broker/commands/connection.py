"""One client's connection: the login, and which function answers each command."""

import asyncio
import time
from collections.abc import Callable

from keyshared.broker.commands import consuming, lookups, producing
from keyshared.broker.commands.session import Session
from keyshared.broker.wire.frames import MESSAGE_SIZE_MAX
from keyshared.broker.wire.protocol import (
    NO_REQUEST,
    PROTOCOL_VERSION,
    Error,
    Refusal,
    Type,
    Violation,
    Wire,
    unsupported,
)

RENEWAL_PATIENCE = 10.0  # How long a client whose token has expired has to send a new one.
_EXPIRY_CHECK_MAX = 60.0  # The wall clock may be changed meanwhile.

_HANDLERS: dict[int, Callable[[Session, Wire], None]] = {
    Type.PING: lambda session, _: session.reply(Type.PONG),
    Type.PONG: lambda session, _: None,
    Type.PARTITIONED_METADATA: lookups.partitions,
    Type.LOOKUP: lookups.broker,
    Type.GET_TOPICS_OF_NAMESPACE: lookups.topics,
    Type.GET_SCHEMA: lookups.schema,
    Type.PRODUCER: producing.open_producer,
    Type.CLOSE_PRODUCER: producing.close_producer,
    Type.GET_OR_CREATE_SCHEMA: producing.add_schema,
    Type.SUBSCRIBE: consuming.subscribe,
    Type.FLOW: consuming.flow,
    Type.ACK: consuming.ack,
    Type.REDELIVER_UNACKNOWLEDGED_MESSAGES: consuming.redeliver,
    Type.SEEK: consuming.seek,
    Type.GET_LAST_MESSAGE_ID: consuming.last_message_id,
    Type.CONSUMER_STATS: consuming.consumer_stats,
    Type.UNSUBSCRIBE: consuming.unsubscribe,
    Type.CLOSE_CONSUMER: consuming.close_consumer,
}
_BODY_NAMES = {kind.value: kind.name.lower() for kind in Type}
_TRANSACTIONS = range(Type.NEW_TXN, Type.TC_CLIENT_CONNECT_RESPONSE + 1)
# Clients wait for the reply that belongs to these, and would not notice an ERROR.
# Each has its type, its fields for the code and the text, and any more that it needs.
_OWN_REFUSALS: dict[int, tuple[Type, str, str, dict[str, int]]] = {
    Type.PARTITIONED_METADATA: (
        Type.PARTITIONED_METADATA_RESPONSE,
        "error",
        "message",
        {"response": lookups.PARTITIONS_FAILED},
    ),
    Type.LOOKUP: (Type.LOOKUP_RESPONSE, "error", "message", {"response": lookups.LOOKUP_FAILED}),
    Type.TC_CLIENT_CONNECT_REQUEST: (Type.TC_CLIENT_CONNECT_RESPONSE, "error", "message", {}),
    **{
        kind: (Type[f"{kind.name}_RESPONSE"], "error_code", "error_message", {})
        for kind in (Type.GET_SCHEMA, Type.GET_OR_CREATE_SCHEMA, Type.CONSUMER_STATS)
    },
}


class Connection(Session):
    _expiry: asyncio.TimerHandle | None = None
    _can_renew = False
    _is_renewing = False

    def command_received(self, command: Wire, tail: bytes) -> None:
        kind = command.type
        name = _BODY_NAMES.get(kind)
        if self.has_connected == (name == "connect"):
            raise Violation("a second CONNECT" if self.has_connected else "no CONNECT first")
        if name is None:
            return self.refuse(NO_REQUEST, unsupported(f"command {kind}"))
        if not command.HasField(name) and name not in ("ping", "pong"):
            raise Violation(f"a {name.upper()} with no body")
        body = getattr(command, name)
        if name == "send":
            return producing.send(self, body, tail)
        if name in ("connect", "auth_response"):
            return self._connect(body) if name == "connect" else self._renew(body.response)
        try:
            if kind not in _HANDLERS:
                raise unsupported("transactions" if kind in _TRANSACTIONS else name.upper())
            return _HANDLERS[kind](self, body)
        except Refusal as refusal:
            return self._refuse_command(kind, getattr(body, "request_id", NO_REQUEST), refusal)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._expiry is not None:
            self._expiry.cancel()
        for producer in reversed(list(self.producers.values())):
            producer.close()
        for consumer in list(self.consumers.values()):
            consumer.close()

    def resume_writing(self) -> None:
        super().resume_writing()
        for consumer in self.consumers.values():
            consumer.stir()

    def _refuse_command(self, kind: int, request_id: int, refusal: Refusal) -> None:
        if kind not in _OWN_REFUSALS:
            return self.refuse(request_id, refusal)
        reply, code, text, more = _OWN_REFUSALS[kind]
        return self.reply(
            reply, request_id=request_id, **more, **{code: refusal.code, text: str(refusal)}
        )

    # Logging in

    def _connect(self, connect: Wire) -> None:
        self.client = str(connect.client_version)[:100].replace(" ", "-")
        self._can_renew = connect.feature_flags.supports_auth_refresh
        if self._log_in(connect):
            self.has_connected = True
            self.reply(
                Type.CONNECTED,
                server_version="keyshared",
                protocol_version=min(connect.protocol_version, PROTOCOL_VERSION),
                max_message_size=MESSAGE_SIZE_MAX,
                feature_flags={"supports_get_partitioned_metadata_without_auto_creation": True},
            )

    def _renew(self, login: Wire) -> None:
        role = self.identity.role
        if self._log_in(login) and self.identity.role != role:
            self._turn_away(Refusal(Error.AUTHENTICATION, "the new token is for another role"))

    def _log_in(self, login: Wire) -> bool:
        token = login.auth_data if login.auth_method_name == "token" else None
        try:
            self.identity = self.context.guard.identify(token)
        except Refusal as refusal:
            self._turn_away(refusal)
            return False
        self._is_renewing = False
        if self.context.guard.wants_tokens:
            self._check_expiry_in(self.identity.expires_at - time.time())
        return True

    def _check_expiry_in(self, seconds: float) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(min(seconds, _EXPIRY_CHECK_MAX), self._check_expiry)

    def _check_expiry(self) -> None:
        if (left := self.identity.expires_at - time.time()) > 0:
            self._check_expiry_in(left + 0.01)
        elif self._can_renew and not self._is_renewing:
            self._is_renewing = True
            challenge = {"auth_method_name": "token", "auth_data": b"PulsarAuthRefresh"}
            self.reply(Type.AUTH_CHALLENGE, challenge=challenge, protocol_version=PROTOCOL_VERSION)
            self._check_expiry_in(RENEWAL_PATIENCE)
        else:
            self._turn_away(Refusal(Error.AUTHENTICATION, "the token has expired"))

    def _turn_away(self, refusal: Refusal) -> None:
        self.refuse(NO_REQUEST, refusal)
        self.drop(str(refusal))
