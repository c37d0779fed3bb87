"""The process that one library's `matmul` runs in."""

from functools import partial
from importlib import import_module
from itertools import cycle
from time import perf_counter

import numpy as np

from gemmsmith.bench.one_off.products import Product
from gemmsmith.bench.operands import Array, sample_lines
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.service import Timer, serve


class Service(Timer):
    def __init__(self, library: str) -> None:
        super().__init__()
        self._library, self._module = library, import_module(library)

    def version(self) -> str:
        return str(self._module.__version__)

    def check(self, product: Product, threads: int, options: dict[str, str]) -> Measurement:
        self._calls = cycle(())
        ours, (a, b) = self._library == "gemmsmith", product.operands()
        if ours:
            self._module.set_num_threads(threads)
        call = partial(self._module.matmul, a, b, **options)
        start = perf_counter()
        result = call()
        self._call_seconds, self._calls = perf_counter() - start, cycle([call])
        problem = find_error(np.asarray(result), a, b)
        return Measurement(
            "gemmsmith" if ours else "NumPy",
            seconds=None,
            right=problem is None,
            problem=problem,
            first_call_seconds=self._call_seconds,
            kernel=self._module.explain(a, b, **options).chosen if ours else None,
        )


def find_error(result: Array, a: Array, b: Array) -> str | None:
    """Compare a sample of `result` with sums of products in 64 bits; describe any difference."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if result.shape != (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]):
        return f"the result has shape {result.shape}"
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    result = result.reshape(*batch, a.shape[-2], b.shape[-1])
    inexact, wrong = result.dtype.kind in "fc", 0
    wide = np.result_type(result.dtype, np.float64) if inexact else np.int64
    rows, columns = sample_lines(a.shape[-2], 2), sample_lines(b.shape[-1], 2)
    for corner in (0, -1) if batch else (0,):
        left, right, actual = (side[(corner,) * (side.ndim - 2)] for side in (a, b, result))
        left, right = left[rows].astype(wide), right[:, columns].astype(wide)
        expected, actual = np.einsum("ik,kj", left, right), actual[np.ix_(rows, columns)]
        if inexact:
            typical = np.sqrt(np.einsum("ik,kj", abs(left) ** 2, abs(right) ** 2))
            close = abs(actual - expected) <= np.finfo(result.dtype).eps ** 0.5 * typical
        else:
            close = actual == expected.astype(result.dtype)
        wrong += int(np.count_nonzero(~close))
    return f"{wrong} sampled values are wrong" if wrong else None


if __name__ == "__main__":
    serve(Service)
