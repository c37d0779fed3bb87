import importlib.util
import sys

import pytest


@pytest.fixture
def script(request, monkeypatch):
    """Imports a script of the repository, with the arguments that its `main` is to see."""

    def load(path, *arguments):
        name = path.removesuffix(".py").replace("/", "_")
        spec = importlib.util.spec_from_file_location(name, request.config.rootpath / path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        return module

    return load
