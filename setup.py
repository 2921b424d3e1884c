"""Builds the C core. Without a compiler the package installs anyway and uses the portable twin."""

import os

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "keyshared.selection._core",
            sources=["src/keyshared/selection/_core.c"],
            depends=["src/keyshared/selection/_murmur3.h"],
            # CI sets this, so that a compiler failure cannot quietly ship the slow path.
            optional=not os.environ.get("KEYSHARED_REQUIRE_C"),
        )
    ]
)
