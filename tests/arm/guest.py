"""The emulated end of `emulator.Emulated`: it calls the functions that the host sends."""

import sys
import traceback
from multiprocessing.connection import Connection

from gemmsmith.cpu.compiler import jit
from tests.arm import checks


def serve(host):
    def compile_on_host(unit):
        if not unit.isa.architecture:  # the host would take "any" to mean its own
            return checks.compiled_here(unit)
        host.send(("compile", unit))
        return host.recv()

    # Emulated, generating and compiling a kernel takes twenty times as long.
    jit.object_code = compile_on_host
    checks.announce = lambda case: host.send(("announce", case.command))
    while True:
        function, arguments = host.recv()
        try:
            host.send(("return", function(*arguments)))
        except Exception:
            host.send(("raise", traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
