"""What differs between operating systems. `tests/windows` runs this module under Wine too."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu.compiler import jit
from gemmsmith.cpu.compiler.ir import I64, PTR, VOID, assembly, call, constant, give, stack
from gemmsmith.cpu.host import system
from gemmsmith.cpu.host.system.base import Caches
from gemmsmith.cpu.host.system.macos import MacOs
from gemmsmith.cpu.isa.generic import GENERIC
from tests.support import run_python

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="particular to Windows")
KIB, MIB = 1 << 10, 1 << 20


class RecordedMac(MacOs):
    def __init__(self, settings):
        self._settings = settings

    def sysctl(self, name):
        value = self._settings.get(name.removeprefix("hw."))
        if isinstance(value, int):
            return value.to_bytes(8 if name.endswith("size") else 4, "little")
        return b"" if value is None else value.encode() + b"\0"


def apple(*levels):
    """Each level is (name, cores, KiB of L1, MiB of L2, cores on one L2), as Macs' owners have published."""
    settings = {"nperflevels": len(levels), "logicalcpu": sum(level[1] for level in levels)}
    for index, (name, cores, l1, l2, cluster) in enumerate(levels):
        own = {"l1dcachesize": l1 * KIB, "l2cachesize": l2 * MIB}
        settings |= own  # without a level, the last one's
        own |= {"name": name, "physicalcpu": cores, "logicalcpu": cores, "cpusperl2": cluster}
        settings |= {f"perflevel{index}.{key}": value for key, value in own.items()}
    return settings


@pytest.mark.parametrize(
    ("settings", "cores", "l2", "l3"),
    [
        (apple((None, 4, 128, 12, 4), (None, 4, 64, 4, 4)), 4, 3 * MIB, 12 * MIB),
        (apple(("Performance", 8, 128, 12, 4), ("Efficiency", 2, 64, 4, 2)), 8, 3 * MIB, 12 * MIB),
        (apple(("Performance", 5, 128, 16, 5), ("Efficiency", 6, 64, 4, 6)), 5, 16 * MIB // 5, 16 * MIB),
        (apple(("Performance", 8, 128, 16, 4), ("Efficiency", 4, 64, 4, 4)), 8, 4 * MIB, 16 * MIB),
        (apple(("Super", 6, 128, 16, 6), ("Performance", 12, 64, 8, 6)), 18, 16 * MIB // 6, 16 * MIB),
    ],
    ids=["M1", "M1 Pro", "M3 Pro", "M4 Pro", "M5 Max"],
)
def test_a_macs_performance_cores(settings, cores, l2, l3):
    mac = RecordedMac(settings)
    assert (mac.usable_cores(), mac.threads_per_core(), mac.caches()) == (cores, 1, (128 * KIB, l2, l3))


def test_a_mac_without_levels():
    caches = {"l1dcachesize": 32 * KIB, "l2cachesize": 256 * KIB, "l3cachesize": 12 * MIB}
    mac = RecordedMac({"logicalcpu": 12, "physicalcpu": 6} | caches)
    assert (mac.usable_cores(), mac.threads_per_core(), mac.caches()) == (12, 2, tuple(caches.values()))
    assert (RecordedMac({}).usable_cores(), RecordedMac({}).caches()) == (1, Caches())


def test_a_macs_instruction_sets():
    m1 = {"optional.arm.FEAT_DotProd": 1, "optional.arm.FEAT_I8MM": 0, "optional.arm.FEAT_BF16": 0}
    m4 = dict.fromkeys([*m1, "optional.arm.FEAT_SME2"], 1) | {"optional.arm.sme_max_svl_b": 64}
    assert RecordedMac(m1).arm_features() == {"neon", "dotprod"}
    assert RecordedMac(m4).arm_features() == {"neon", "dotprod", "i8mm", "bf16", "sme2"}
    assert [RecordedMac(chip).arm_vector_bytes() for chip in (m1, m4)] == [(0, 0), (0, 64)]


def test_this_system_describes_its_processor():
    host = system.running()
    assert 16 * KIB <= host.caches().l1 < host.caches().l2
    assert 1 <= host.usable_cores() <= host.machine_cores() >= host.threads_per_core()


@pytest.mark.parametrize(
    ("change", "named"),
    [("sys.platform = 'freebsd14'", "on freebsd14"), ("sys.maxsize = 2**31 - 1", "32-bit")],
)
def test_an_unsupported_system_gets_one_clear_message(change, named):
    printed = run_python(f"""
        import sys, sysconfig
        sysconfig.get_platform()
        {change}
        for attempt in (gs.matmul, lambda a, b: gs.Gemm(b), gs.explain):
            try:
                attempt(np.ones((2, 2)), np.ones((2, 2)))
            except gs.UnsupportedError as error:
                print(error)
    """).splitlines()
    assert printed == printed[:1] * 3
    assert "Linux, macOS or x86-64 Windows" in printed[0] and named in printed[0]


@dataclass(frozen=True)
class Probe:
    """A function of two pointers, which `emit` writes."""

    name: str
    isa, exports = GENERIC, ("probe",)

    def build(self, module):
        with module.function("probe", PTR, PTR, result=I64, exported=True) as function:
            getattr(self, self.name)(*function.arguments)

    def missing_symbol(self, *_):
        give(call("no_such_function", I64))

    def large_frame(self, *_):
        lowest = stack(256 * KIB)
        lowest.store(constant(I64, 7))
        assembly("", "r,~{memory}", VOID, lowest)
        give(lowest.load(I64))

    def keep_registers(self, function, registers):
        """Loads the vector registers that Windows has callees save, calls `function`, and stores them."""
        places = {f"xmm{6 + index}": f"{16 * index}($0)" for index in range(10)}
        clobbers = "".join(f",~{{{name}}}" for name in places)
        loads = "\n".join(f"movups {place}, %{name}" for name, place in places.items())
        assembly(loads, f"r{clobbers}", VOID, registers)
        call("PyObject_CallNoArgs", PTR, function)
        assembly(
            "\n".join(f"movups %{name}, {place}" for name, place in places.items()), "r", VOID, registers
        )
        give(constant(I64, 0))


def compiled(name):
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)(
        jit.load(Probe(name))["probe"]
    )


@pytest.mark.skipif(sys.platform == "darwin", reason="only ELF objects are checked")
def test_a_missing_symbol_is_an_error_and_no_crash():
    with pytest.raises(gs.UnsupportedError, match="no_such_function"):
        compiled("missing_symbol")


def test_a_frame_of_many_pages_on_a_new_thread():
    # Windows grows a stack by one page at a time, and faults if code reaches past that page unannounced.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(compiled("large_frame"), None, None).result() == 7


def test_a_results_memory_is_reused_only_once_nothing_refers_to_it(monkeypatch):
    monkeypatch.setattr(system.running(), "reuses_freed_memory", False)
    a = np.ones((300, 1), np.float32)
    first = gs.matmul(a, a.T)
    address, view = first.ctypes.data, first[5:].T
    del first
    second = gs.matmul(a, -a.T)
    assert (view == 1).all() and (second == -1).all() and second.ctypes.data % 64 == 0
    del view
    assert gs.matmul(a[:299], a.T).ctypes.data == address


@windows_only
def test_the_callers_vector_registers_are_kept():
    a, registers = np.ones((64, 64), np.float32), np.arange(160, dtype=np.uint8)
    layer = gs.Gemm(a, activation="gelu")
    layer(a)
    compiled("keep_registers")(lambda: layer(a), registers.ctypes.data)
    assert registers.tolist() == list(range(160))


@windows_only
def test_affinity_on_windows():
    code = """
        import ctypes
        assert ctypes.CDLL("kernel32").SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
        print(gs.get_num_threads())
    """
    assert run_python(code, GEMMSMITH_NUM_THREADS=None, OMP_NUM_THREADS=None) == "1"
