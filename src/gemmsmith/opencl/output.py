"""The output stage as OpenCL C, generated from the core's epilogue for kernels/store.cl to call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..core.dtypes import INT32, DType
from ..core.epilogue import Epilogue, Scalars, finish, subtract_zero_points
from .emitter import Emitter, Value, c_type
from .step import Matrix, function

_ROW_TERMS = ("a_scale", "a_zero", "row_sums")
_OFFSET_TERMS = ("row_sums", "column_sums", "a_zero", "b_zero")


@dataclass(frozen=True)
class Output:
    """Where the sums go, and through which steps.

    Each term has one value per row or per column, and those are its lines. Those whose names end in
    `_matrix` are laid out like `out`.
    """

    out: Matrix
    epilogue: Epilogue
    terms: Mapping[str, Matrix]
    scalars: Scalars = Scalars()  # noqa: RUF009
    a_shift: int = 0  # what the kernel adds to every value of `a`

    @property
    def operands(self) -> dict[str, Matrix]:
        return {"out": self.out, **self.terms}

    @property
    def reals(self) -> dict[str, float]:
        return self.scalars._asdict()  # out_zero is a small integer, and so exact

    def source(self, sums: DType) -> str:
        """The text for a kernel that hands over sums of type `sums`."""
        by_row = [name for name in self.terms if name in _ROW_TERMS]
        matrices = [name for name in self.terms if name.endswith("_matrix")]
        by_column = [name for name in self.terms if name not in (*_ROW_TERMS, *matrices)]
        starts = {"out": "out_offset(job, slot, line)"}
        starts |= {name: f"{name}_offset(job, batch, line)" for name in matrices}
        sum_type, out_type = c_type(sums), c_type(self.out.dtype)
        types = {"sum": sum_type, "sum_pair": f"{sum_type}2", "sum_run": f"{sum_type}4"}
        types |= {"out": out_type, "out_run": f"{out_type}4"}
        return "\n".join(
            [
                *(f"typedef {definition} {name}_t;" for name, definition in types.items()),
                self._reader("row", "int slot, int line", by_row, starts),
                self._reader("column", "int line", by_column, {"index": "line"}),
                self._finish(sums),
            ]
        )

    def _reader(self, side: str, parameters: str, names: list[str], longs: dict[str, str]) -> str:
        members = {f"long {name}": expression for name, expression in longs.items()}
        for name in names:
            kind = c_type(self.terms[name].dtype)
            members[f"{kind} {name}"] = (
                f"*(global const {kind} *)(job->{name} + {name}_offset(job, batch, line))"
            )
        filled = f"const {side}_terms terms = {{ {', '.join(members.values())} }};"
        signature = f"{side}_terms read_{side}(const job_t *job, int batch, {parameters})"
        return f"typedef struct {{ {'; '.join(members)}; }} {side}_terms;\n" + function(
            signature, [filled], "terms"
        )

    def _finish(self, sums: DType) -> str:
        math, total = Emitter(), self.epilogue.total
        inputs = _Inputs(math, self)
        x = math.cast(math.value(sums, "sum"), total)
        row_sum, column_sum, a_zero, b_zero = (
            math.cast(inputs.term(name), total) if name in self.terms else None for name in _OFFSET_TERMS
        )
        depth = math.cast(math.value(INT32, "job->k"), total)
        if self.a_shift:
            x = subtract_zero_points(x, depth, None, column_sum, math.value(total, str(self.a_shift)), None)
        x = subtract_zero_points(x, depth, row_sum, column_sum, a_zero, b_zero)
        result = finish(math, self.epilogue, x, inputs)
        signature = (
            "out_t finish(const job_t *job, sum_t sum, const row_terms *row, const column_terms *column)"
        )
        return function(signature, math.statements, result.name)


class _Inputs:
    def __init__(self, math: Emitter, output: Output) -> None:
        self._math, self._output = math, output

    def term(self, name: str) -> Value:
        if f"{name}_matrix" in self._output.terms:
            return self._element(f"{name}_matrix")
        side = "row" if name in _ROW_TERMS else "column"
        return self._math.value(self._output.terms[name].dtype, f"{side}->{name}")

    def scalar(self, name: str, dtype: DType) -> Value:
        return self._math.value(dtype, f"({c_type(dtype)})job->{name}")

    def previous(self) -> Value:
        return self._element("out")

    def _element(self, name: str) -> Value:
        dtype = self._output.operands[name].dtype
        place = f"job->{name} + row->{name} + column->index * job->{name}_step"
        return self._math.value(dtype, f"*(global const {c_type(dtype)} *)({place})")
