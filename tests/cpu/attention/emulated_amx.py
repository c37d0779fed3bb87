"""AMX's tile instructions in plain IR, so that the code around them runs on any CPU."""

import copy
import zlib
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from gemmsmith.core.dtypes import BFLOAT16
from gemmsmith.cpu.compiler.ir import F32, U32, Variable, constant, loop, stack
from gemmsmith.cpu.compiler.ir.text import body
from gemmsmith.cpu.device import host_backend
from gemmsmith.cpu.isa import amx

ROW = F32 * 16
_registers = WeakKeyDictionary()  # each generated function has its own eight tiles


def tile_call(name, *arguments):
    if name in ("ldtilecfg", "tilerelease"):
        return
    if body() not in _registers:
        _registers[body()] = stack(8 * 16 * ROW.size)
    tiles = _registers[body()]
    with loop(0, 16) as row:
        own = tiles + (arguments[0] * 16 + row) * ROW.size
        if name == "tilezero":
            own.store(constant(ROW, 0))
        elif name == "tileloadd64":
            own.store((arguments[1] + row * arguments[2]).load(ROW))
        elif name == "tilestored64":
            (arguments[1] + row * arguments[2]).store(own.load(ROW))
        else:
            assert name == "tdpbf16ps"
            assert len(set(arguments)) == 3
            a, b = (tiles + number * 16 * ROW.size for number in arguments[1:])
            total = Variable(own.load(ROW))
            with loop(0, 16) as pair:
                left = (a + row * ROW.size + pair * 4).load(U32).splat(16)
                right = (b + pair * ROW.size).load(U32 * 16)
                total.add((left << 16).view(F32) * (right << 16).view(F32))
                total.add((left & 0xFFFF0000).view(F32) * (right & 0xFFFF0000).view(F32))
            own.store(total.value)


def backend(monkeypatch):
    """This machine with the tile unit's bfloat16 kernel. A mark keeps it apart in the code cache."""
    monkeypatch.setattr(amx, "tile_call", tile_call)
    host = host_backend()
    widest = max((kernel.multiplier.isa for kernel in host.kernels()), key=lambda isa: isa.vector_bytes)
    mark = f' "emulation"="{zlib.crc32(Path(__file__).read_bytes())}"'
    isa = replace(widest, name="amx", vector_bytes=64, scalable_bytes=0, attributes=widest.attributes + mark)
    real = next(kernel for kernel in amx.kernels(host.cpu) if BFLOAT16 in kernel.stores)
    emulated = copy.copy(host)
    emulated._kernels = (replace(real, multiplier=replace(real.multiplier, isa=isa)), *host.kernels())
    return emulated
