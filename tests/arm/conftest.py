import pytest

from tests.arm.emulator import Emulated, Native
from tests.arm.models import THIS_MACHINE, Model


@pytest.fixture(scope="session")
def processes():
    started: dict[Model, Emulated | Native] = {}
    yield started
    for process in started.values():
        process.close()


@pytest.fixture
def on_arm(model, processes):
    """Calls a function of `checks` on the test's `model`, in a process that later tests share."""
    if model not in processes:
        processes[model] = Native() if model == THIS_MACHINE else Emulated(model)
    return processes[model].call
