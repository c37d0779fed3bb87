"""Measuring a GPU: random products with a check of their answers, which `bench` shares, and the tuner."""

from importlib import import_module

from ..core.tuning import Rig
from ..operators.devices import canonical_name, find_backend

GPU_KINDS = ("opencl", "cuda")


def rig_for(device: str) -> Rig:
    backend = find_backend(device, {})  # says what is missing, before anything imports it
    rig: Rig = import_module(f"..{canonical_name(device).partition(':')[0]}.rig", __name__).Rig(backend)
    return rig
