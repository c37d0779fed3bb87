"""From a `Launch` to machine code. This needs no GPU, and on a warm cache it does not import Triton."""

from __future__ import annotations

import functools
import importlib
import json
import re
import threading
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

from ..core.code_cache import Entry, generator_version
from ..core.dtypes import DType
from ..core.errors import UnsupportedError
from .launch import Descriptor, Integer, Launch, Pointer, Real, leaves, map_leaves

_INTEGER_PRODUCT = re.compile(r"(\bw?g?mma\.\S*?)(?:\.satfinite)?\.s32\.s8\.s8(?:\.satfinite)?")
_compiling = threading.Lock()


@dataclass(frozen=True)
class Parameter:
    """All that compiled code knows of a run-time argument."""

    type: str
    multiple: int = 1


class Variant(NamedTuple):
    """A launch without its run-time values."""

    kernel: str
    arguments: tuple[Any, ...]
    warps: int
    stages: int
    signs: tuple[DType, DType] | None
    capability: int


class Binary(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    parameters: int  # counting those that Triton adds at the end, for scratch that our kernels do not use
    descriptors: list[dict[str, Any]]  # how the code expects each tensor map to be encoded
    code: bytes


def variant_of(launch: Launch, capability: int) -> Variant:
    arguments = map_leaves(_without_value, launch.arguments)
    return Variant(launch.kernel, arguments, launch.warps, launch.stages, launch.signs, capability)


def _without_value(leaf: Any) -> Any:
    match leaf:
        case Pointer(dtype=dtype, aligned=aligned):
            return Parameter(f"*{_type_name(dtype)}", 16 if aligned else 1)
        case Descriptor(dtype=dtype, box=box):
            return Parameter(f"tensordesc<{_type_name(dtype)}{list(box)}>")
        case Integer(wide=wide, multiple=multiple):
            return Parameter("i64" if wide else "i32", multiple)
        case Real():
            return Parameter("fp32")
    return leaf


def _type_name(dtype: DType) -> str:
    return f"i{dtype.bits}" if dtype.kind == "signed" else re.sub("^f", "fp", dtype.tag)


@functools.cache
def _generator() -> bytes:
    return generator_version(version("triton"))


def build(variant: Variant) -> Binary:
    entry = Entry("cuda", _generator(), repr(variant))
    if stored := entry.read():
        header, _, code = stored.partition(b"\n")
        return Binary(**json.loads(header), code=code)
    binary, _ = translate(variant)
    header = json.dumps(dict(zip(Binary._fields[:-1], binary[:-1], strict=True))).encode()
    entry.write(header + b"\n" + binary.code)
    return binary


def find_function(kernel: str) -> Any:
    module, _, name = kernel.partition(".")
    return getattr(importlib.import_module(f".kernels.{module}", __package__), name)


def as_constant(leaf: Any) -> Any:
    import triton.language as tl

    return getattr(tl, leaf.name) if isinstance(leaf, DType) else leaf


def translate(variant: Variant) -> tuple[Binary, dict[str, Any]]:
    """Run Triton's stages one by one, so that its PTX can be edited. Also gives the output of each."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend

    source = _source(variant)
    target = GPUTarget("cuda", variant.capability, 32)
    backend = make_backend(target)
    options = backend.parse_options(
        {
            "num_warps": variant.warps,
            "num_stages": variant.stages,
            "enable_fp_fusion": False,
            "sanitize_overflow": False,
            "ptx_options": "-suppress-debug-info",  # it is two thirds of the code's size
        }
    )
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    metadata, outputs = dict(vars(options)), {}
    with _compiling:
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        builders = backend.get_codegen_implementation(options), backend.get_module_map()
        module = source.make_ir(target, options, *builders, context)
        for name, stage in stages.items():
            module = stage(module, metadata)
            if name == "ptx" and variant.signs:
                module = _with_signs(module, *variant.signs)
            outputs[name] = str(module) if name == "ttgir" else module
    binary = Binary(
        metadata["name"],
        threads=32 * metadata["num_warps"],
        shared_bytes=metadata["shared"],
        parameters=len(re.findall(r"\.param ", outputs["ptx"].partition(".entry")[2].partition(")")[0])),
        descriptors=metadata["tensordesc_meta"] or [],
        code=module,
    )
    return binary, outputs


def _source(variant: Variant) -> Any:
    from triton.compiler import ASTSource

    function = find_function(variant.kernel)
    types = map_leaves(
        lambda leaf: leaf.type if isinstance(leaf, Parameter) else "constexpr", variant.arguments
    )
    constants, hints = {}, {}
    for path, leaf in leaves(variant.arguments):
        if not isinstance(leaf, Parameter):
            constants[path] = as_constant(leaf)
        elif leaf.multiple > 1:
            hints[path] = [["tt.divisibility", leaf.multiple]]
    return ASTSource(function, dict(zip(function.arg_names, types, strict=True)), constants, hints)


def _with_signs(ptx: str, left: DType, right: DType) -> str:
    """Tensor cores take bytes of either sign and can wrap, but Triton asks for signed, saturating sums."""
    edited, count = _INTEGER_PRODUCT.subn(rf"\1.s32.{left.kind[0]}8.{right.kind[0]}8", ptx)
    if not count:
        raise UnsupportedError(
            f"Triton {version('triton')} uses an unknown 8-bit instruction on this card; use device='opencl'"
        )
    return edited
