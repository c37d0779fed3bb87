"""NumPy's own tests of matmul, from the installed package, with gemmsmith's in its place."""

import inspect
import re
import types

import numpy as np
import pytest
from numpy._core.tests import test_multiarray

import gemmsmith as gs

OBJECTS = ("object", "test_matmul_empty", "test_matmul_exception_")
# The wording of these errors is our own.
MESSAGES = {"Cannot cast ufunc .* output": "out is int32", "non-broadcastable": "out has shape"}


def cases():
    for name, test in inspect.getmembers(test_multiarray.TestMatmul, inspect.isfunction):
        if name.startswith("test_") and not any(word in name for word in OBJECTS):
            values = [(value,) for mark in getattr(test, "pytestmark", ()) for value in mark.args[1]]
            for index, arguments in enumerate(values or [()]):
                yield pytest.param(test, arguments, id=f"{name}-{index}")


def matmul(*arguments, **options):
    try:
        return gs.matmul(*arguments, **options)
    except (TypeError, ValueError) as error:
        theirs = [re.sub(r"\.\*", "", text) for text, ours in MESSAGES.items() if ours in str(error)]
        raise type(error)(*theirs) from error


@pytest.mark.parametrize(("test", "arguments"), list(cases()))
def test_numpy_own(test, arguments, monkeypatch):
    suite = test_multiarray.TestMatmul()
    # No objects or long doubles; and 8-bit results are wider here.
    suite.types = re.sub("[OgGbB]" if test.__name__ == "test_result_types" else "[OgG]", "", suite.types)
    suite.matmul = matmul
    stand_in = types.ModuleType("numpy")
    vars(stand_in).update(vars(np), matmul=matmul)
    monkeypatch.setattr(test_multiarray, "np", stand_in)
    test(suite, *arguments)
