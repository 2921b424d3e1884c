import importlib
import os
import sys

import pytest

import keyshared.selection

PACKAGE = "keyshared.selection"


@pytest.fixture(params=["c", "portable"])
def selection(request, monkeypatch):
    """The package on each backend in turn."""
    if request.param == "c":
        if keyshared.selection.BACKEND != "c":
            give_up = pytest.fail if os.environ.get("KEYSHARED_REQUIRE_C") else pytest.skip
            give_up("the C extension is not built")
        return keyshared.selection

    # Import it afresh, as on a machine with no compiler. The real modules come back afterwards.
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(keyshared, "selection")
    monkeypatch.setitem(sys.modules, f"{PACKAGE}._core", None)
    return importlib.import_module(PACKAGE)
