"""Running one window step on arrays that end at unmapped pages."""

import numpy as np

from gemmsmith.core.arrays import as_array
from gemmsmith.core.scope import Scope
from gemmsmith.cpu.device import host_backend
from gemmsmith.cpu.runtime.executable import Executable
from gemmsmith.cpu.runtime.program import Address, Program
from gemmsmith.verify.memory import Memory, Placed

PLACES = {"x": Address("x"), "out": Address("out")}


def planned(add, x, out, threads=3):
    """A function of arrays like these. `add` takes the program, the back end and their two specs."""
    with Scope().active() as scope:
        specs = []
        for name, array in (("x", x), ("out", out)):
            shape, strides = scope.describe(name, array)
            specs.append(as_array(array, name).spec._replace(shape=shape, strides=strides))
        program = Program(host_backend().program_threads(threads))
        add(program, host_backend(), *specs)
        return Executable(program, scope).bind({"x": 0, "out": 1}, {})


def result_of(add, values, size, dtype=None, layout="dense"):
    shape = (len(values), *size, values.shape[3])
    x = Placed(values, layout, "end", Memory())
    out = Placed(np.full(shape, 77, dtype or values.dtype), layout, "end", Memory())
    assert planned(add, x.array, out.array)(x.array, out.array)
    assert not x.changed() and not out.changed_outside()
    return out.current
