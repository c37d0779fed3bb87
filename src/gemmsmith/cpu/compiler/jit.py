"""Compiling generated modules with LLVM, and loading them into the process."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import sys
from typing import Any, Protocol

from ...core import code_cache, fork
from .ir import Module
from .isa import Isa

# The generators unroll and vectorise by themselves; more passes would only cost time and invent calls.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine")
_TARGET_OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small"}

_loaded: dict[Generator, dict[str, int]] = {}


class Generator(Protocol):
    """A frozen description of one module. Its `repr` must cover all that the module's code depends on."""

    @property
    def isa(self) -> Isa: ...

    @property
    def exports(self) -> tuple[str, ...]: ...

    def build(self, module: Module) -> None: ...

    def __hash__(self) -> int: ...


def load(generator: Generator) -> dict[str, int]:
    """The addresses of the exported functions. They are compiled once, then read from the disk cache."""
    addresses = _loaded.get(generator)
    if addresses is None:
        with fork.lock:  # LLVM is not thread-safe
            addresses = _loaded.get(generator) or _loaded.setdefault(generator, _link(generator))
    return addresses


def assembly_of(generator: Generator) -> str:
    with fork.lock:
        machine = _target(generator.isa)
        machine.set_asm_verbosity(True)  # so that spills are marked
        text: str = machine.emit_assembly(_optimised(_ir(generator), generator.isa))
    return text


def object_code(generator: Generator) -> bytes:
    with fork.lock:
        code: bytes = _target(generator.isa).emit_object(_optimised(_ir(generator), generator.isa))
    return code


def _link(generator: Generator) -> dict[str, int]:
    builder = _llvm().JITLibraryBuilder().add_object_img(_cached_code(generator)).add_current_process()
    for name in generator.exports:
        builder.export_symbol(name)
    library = builder.link(_linker(), f"module{len(_loaded)}-{os.urandom(4).hex()}")
    addresses = {name: library[name] for name in generator.exports}
    library.detach()  # never unloaded: a worker may still be in this code when the interpreter exits
    return addresses


def _cached_code(generator: Generator) -> bytes:
    """Object code is filed under a digest of its IR, and that digest under the generator and our source.

    So a warm start generates nothing, and a change to the source recompiles only the kernels that it alters.
    """
    shortcut = code_cache.Entry("cpu", code_cache.generator_version(_tools()), repr(generator))
    if (digest := shortcut.read()) and (code := code_cache.Entry("cpu", digest, _tools()).read()):
        return code
    ir = _ir(generator)
    digest = hashlib.sha256(f"{generator.isa.features} {ir}".encode()).digest()
    entry = code_cache.Entry("cpu", digest, _tools())
    if (code := entry.read()) is None:
        code = _target(generator.isa).emit_object(_optimised(ir, generator.isa))
        entry.write(code)
    shortcut.write(digest)
    return code


def _ir(generator: Generator) -> str:
    module = Module(generator.isa.attributes)
    generator.build(module)
    return str(module)


def _optimised(ir: str, isa: Isa) -> Any:
    llvm = _llvm()
    machine = _target(isa)
    parsed = llvm.parse_assembly(ir, llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed


@functools.cache
def _tools() -> str:
    """All that object code depends on, apart from its IR and its instruction set."""
    import llvmlite

    return f"{llvmlite.__version__} {sys.platform} {platform.machine()} {_PASSES} {_TARGET_OPTIONS}"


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
    return llvm.Target.from_triple(triple).create_target_machine(features=features, **_TARGET_OPTIONS)


@functools.cache
def _linker() -> Any:
    linker = _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    linker._owned = True  # likewise never disposed of
    return linker
