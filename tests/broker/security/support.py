"""Keys, tokens and certificates made on the spot, and clients that present them."""

import base64
import contextlib
import datetime
import http.client
import ipaddress
import json
import random
import time
from typing import NamedTuple

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from keyshared.broker.wire.protocol import Type
from tests.broker.raw import Client
from tests.broker.server import PATIENCE

SECRET = random.Random(0).randbytes(32)
GRANTS = ["writer=produce", "reader=consume", "app=produce", "app=consume", "root=admin"]


def token(role, lifetime=None, key=SECRET, algorithm="HS256", **claims):
    """An expiry is rounded down to a whole second."""
    if lifetime is not None:
        claims["exp"] = int(time.time() + lifetime)
    return jwt.encode({"sub": role, **claims}, key, algorithm)


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _with_another_role(signed):
    header, _, signature = signed.split(".")
    return ".".join([header, base64url(b'{"sub":"root"}'), signature])


BAD_TOKENS = {
    "missing": None,
    "empty": "",
    "expired": token("root", -10),
    "not yet valid": token("root", nbf=2**33),
    "wrong key": token("root", key=bytes(32)),
    "alg none": token("root", key=None, algorithm="none"),
    "no signature": token("root").rpartition(".")[0] + ".",
    "changed role": _with_another_role(token("reader")),
    "no role": jwt.encode({}, SECRET),
    "expiry is no number": token("root", exp="soon"),
    "not a token": "r\xf6\xf6t",
}


def public_bytes(key, encoding=Encoding.PEM, form=serialization.PublicFormat.SubjectPublicKeyInfo):
    return key.public_key().public_bytes(encoding, form)


def private_bytes(key, encoding=Encoding.PEM, form=serialization.PrivateFormat.PKCS8, password=b""):
    lock = serialization.BestAvailableEncryption(password) if password else None
    return key.private_bytes(encoding, form, lock or serialization.NoEncryption())


def certificate_of(key):
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "keyshared test")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    return (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([address, x509.DNSName("localhost")]), critical=False
        )
        .sign(key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )


def tls_flags(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    (folder / "cert.pem").write_bytes(certificate_of(key))
    (folder / "key.pem").write_bytes(private_bytes(key))
    return ["--tls-cert", str(folder / "cert.pem"), "--tls-key", str(folder / "key.pem")]


def token_flags(folder):
    (folder / "secret.key").write_bytes(SECRET)
    return ["--token-key", str(folder / "secret.key"), *(f"--grant={each}" for each in GRANTS)]


def login(token):
    if token is None:
        return {"auth_method_name": "none"}
    return {"auth_method_name": "token", "auth_data": token.encode()}


def logged_in(broker, token, *, can_renew=False):
    client = Client(broker, greet=False)
    flags = {"supports_auth_refresh": can_renew}
    client.tell(Type.CONNECT, client_version="raw", feature_flags=flags, **login(token))
    client.expect(Type.CONNECTED)
    return client


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def request(broker, method, path, token=None, body=None, headers=(), tls=None):
    address = "127.0.0.1", broker.http_port
    if tls is None:
        connection = http.client.HTTPConnection(*address, timeout=PATIENCE)
    else:
        connection = http.client.HTTPSConnection(*address, timeout=PATIENCE, context=tls)
    headers = {"Content-Type": "application/json", **dict(headers)}
    if token is not None:
        headers["Authorization"] = f"Bearer {token}"
    with contextlib.closing(connection):
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        with connection.getresponse() as response:
            return Reply(response.status, response.headers, response.read())
