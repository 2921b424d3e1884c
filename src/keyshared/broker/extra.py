"""Whether the broker's libraries are installed. Some load late, so an import would not tell."""

from importlib.util import find_spec

from keyshared._text import how_to_install

_PACKAGES = {
    "aiohttp": "aiohttp",
    "avro": "avro",
    "cramjam": "cramjam",
    "cryptography": "cryptography",
    "google_crc32c": "google-crc32c",
    "google.protobuf": "protobuf",
    "jwt": "PyJWT",
}


def check_extra(user: str) -> None:
    """Raise one ImportError that names every missing package. None of them is loaded."""
    if missing := [package for module, package in _PACKAGES.items() if not _exists(module)]:
        raise ImportError(
            f"{user} needs the broker extra ({', '.join(missing)} not found): "
            + how_to_install("broker")
        )


def _exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent.
        return False
