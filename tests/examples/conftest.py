import importlib.util

import pytest


@pytest.fixture
def example(request):
    """A fresh copy of the script that the test module names as EXAMPLE."""
    path = request.module.EXAMPLE
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
