"""The emulated end of `emulator.Emulated`: it calls the functions that the host sends."""

import ctypes
import re
import sys
import traceback
from multiprocessing.connection import Connection

from gemmsmith.cpu.compiler import jit
from tests.arm import checks


def serve(host, triple):
    def compile_on_host(generator):
        host.send(("compile", (generator, jit.process_triple())))
        code = host.recv()
        if "apple" in triple:
            lend_symbols(code)
        return code

    # Emulated, generating and compiling a kernel takes twenty times as long.
    jit.object_code = compile_on_host
    if triple:
        jit.process_triple = lambda: triple
    checks.announce = lambda case: host.send(("announce", case.command))
    while True:
        function, arguments = host.recv()
        try:
            host.send(("return", function(*arguments)))
        except Exception:
            host.send(("raise", traceback.format_exc()))


def lend_symbols(code):
    """Mach-O puts an underscore before the name of each function that Linux has here."""
    from llvmlite import binding

    assert code.startswith(b"\xcf\xfa\xed\xfe")
    for name in map(bytes.decode, re.findall(rb"(?<=\0)_(\w+)(?=\0)", code)):
        if function := getattr(ctypes.CDLL(None), name, None):
            binding.add_symbol(f"_{name}", ctypes.cast(function, ctypes.c_void_p).value)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2])
