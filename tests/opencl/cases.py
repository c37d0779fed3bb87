"""Cases for each row of the table that share one program, since compiling takes nearly all of the time."""

import zlib

import gemmsmith as gs
from gemmsmith.core.kernel import Capability
from gemmsmith.verify import Case, legal
from gemmsmith.verify.case import ROUNDINGS

ZERO_POINTS = {"a_scale": "tensor", "a_zero": "tensor", "b_scale": "column", "b_zero": "column"}


def rows():
    return gs.kernels("opencl") if "opencl:0" in gs.devices() else []


def row_named(start, part=""):
    return next(row.name for row in rows() if row.name.startswith(f"opencl_{start}") and part in row.name)


def demanding(row):
    """Padded planes on one side, batches and a full epilogue. Rows take different types and options."""
    pick = zlib.crc32(row.name.encode())

    def one_of(*choices):
        nonlocal pick
        pick, index = divmod(pick, len(choices))
        return choices[index]

    view = one_of("a", "out")
    case = Case("opencl", row.name, batch="both", view=view, bias=one_of("row", "matrix"))
    case = case.but(**{f"{view}_layout": "padded"}, b_layout=one_of("padded", "transposed"))
    if Capability.PACKED_B in row.capabilities:
        case = case.but(entry=one_of("matmul", "layer"))
    if row.config.arithmetic == "s8":
        signs = {"a": one_of("int8", "uint8"), "b": one_of("int8", "uint8")}
        return legal(case.but(**signs, **ZERO_POINTS, rounding=one_of(*ROUNDINGS), activation="relu"))
    floats = {"f32": ("float32", "float16", "bfloat16"), "f16": ("float16", "bfloat16"), "tf32": ("float32",)}
    dtype = one_of(*floats[row.config.arithmetic])
    case = case.but(a=dtype, b=dtype, fast_math=row.config.arithmetic == "tf32")
    if row.config.method == "gemv_ptx":
        case = case.but(b="uint4", b_scale="block", b_zero="block")
    return legal(case.but(alpha=1.5, beta=-0.5, accumulate=True, activation=one_of("relu", "leaky_relu")))


def around_edges(row):
    """Partial tiles at the bottom and on the right, and tails along K."""
    m, n, k = row.tile
    shapes = [(2, 3, 3), (m + 1, n - 1, 2 * k + 1), (max(m - 1, 2), n + 3, k - 1), (3, 2 * n + 1, 5 * k + 3)]
    return [demanding(row).but(m=m, n=n, k=k, seed=seed) for seed, (m, n, k) in enumerate(shapes)]
