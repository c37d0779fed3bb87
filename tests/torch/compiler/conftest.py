import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Any operator that is left to torch fails a test that does not expect it."""
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "gemmsmith")
        yield
