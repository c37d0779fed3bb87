"""Compiling generated modules with LLVM, and loading them into the process."""

from __future__ import annotations

import functools
import os
import platform
import sys
import threading
from typing import Any, Protocol

from ..core import code_cache
from .ir import Module
from .isa.base import Isa

# LLVM is not thread-safe, and a fork must not catch it half way.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_loaded: dict[Unit, dict[str, int]] = {}


class Unit(Protocol):
    """A frozen description of one module. Its `repr` must cover all that the module's code depends on."""

    @property
    def isa(self) -> Isa: ...

    @property
    def exports(self) -> tuple[str, ...]: ...

    def build(self, module: Module) -> None: ...

    def __hash__(self) -> int: ...


def load(unit: Unit) -> dict[str, int]:
    """The addresses of the unit's exported functions. It is compiled once, then read from the disk cache."""
    addresses = _loaded.get(unit)
    if addresses is None:
        with _lock:
            addresses = _loaded.get(unit) or _loaded.setdefault(unit, _link(unit))
    return addresses


def assembly_of(unit: Unit) -> str:
    with _lock:
        machine = _target(unit.isa)
        machine.set_asm_verbosity(True)  # so that spills are marked
        text: str = machine.emit_assembly(_optimised(unit))
    return text


def object_code(unit: Unit) -> bytes:
    with _lock:
        code: bytes = _target(unit.isa).emit_object(_optimised(unit))
    return code


def _link(unit: Unit) -> dict[str, int]:
    entry = code_cache.Entry("cpu", _generator_version(), repr(unit))
    code = entry.read()
    if code is None:
        code = object_code(unit)
        entry.write(code)
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in unit.exports:
        builder.export_symbol(name)
    library = builder.link(_linker(), f"unit{len(_loaded)}-{os.urandom(4).hex()}")
    addresses = {name: library[name] for name in unit.exports}
    library.detach()  # never unloaded: a worker may still be in this code when the interpreter exits
    return addresses


def _optimised(unit: Unit) -> Any:
    llvm = _llvm()
    module = Module(unit.isa.attributes)
    unit.build(module)
    machine = _target(unit.isa)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The generators unroll and vectorise by themselves; more passes would only cost time and invent calls.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed


@functools.cache
def _generator_version() -> bytes:
    import llvmlite

    tools = f"{llvmlite.__version__} {sys.platform} {platform.machine()}"
    return code_cache.generator_version(tools, "cpu/**/*.py", "core/*.py")


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


@functools.cache
def _target(isa: Isa) -> Any:
    llvm = _llvm()
    triple = llvm.get_process_triple()
    if isa.architecture and isa.architecture != triple.partition("-")[0].replace("arm64", "aarch64"):
        # Another architecture's code can be read, though not run.
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple = f"{isa.architecture}-unknown-linux-gnu"
    features = ",".join(f"+{feature}" for feature in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    linker = _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    linker._owned = True  # likewise never disposed of
    return linker
