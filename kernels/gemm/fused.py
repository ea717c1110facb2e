"""The GEMM's fused epilogue: scales, a bias and an activation, before the result is rounded."""

import operator
from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.gemm.config import Config
from tirx_prof.kernels.hopper import ACTIVATIONS, FP8, Accumulator, ColumnValues, RowValues


@T.meta_class
class EpilogueVectors:
    """Adds the scales and the bias to a kernel's parameters, so create it first.

    With groups, a vector for the columns has N values for all of them, or N for each.
    """

    def __init__(self, config: Config, m: Expr, n: Expr) -> None:
        self.config, self.n, form = config, n, config.form
        if form.block_scales:
            self.scale_a = _strided("scale_a", [m, T.int32()])
            self.scale_b = _strided("scale_b", [T.int32() for _ in range(3 if form.groups else 2)])
        elif config.dtype == FP8:
            self.scale_a = T.arg("scale_a", T.Buffer((T.int32(),), "float32", align=4))
            self.scale_b = T.arg("scale_b", T.Buffer((T.int32(),), "float32", align=4))
        if form.bias:
            length = T.int32() if form.groups else n if form.bias == "columns" else m
            dtype = form.bias_dtype or config.out_dtype
            self.bias = T.arg("bias", T.Buffer((length,), dtype, align=2))


def _strided(name: str, shape: list[Expr]) -> Buffer:
    """A float32 parameter with any strides. Under TVM's default layout, loads would ignore them."""
    strides = [T.int32() for _ in shape]
    layout = T.TileLayout(T.S[tuple(shape) : tuple(strides)])
    return T.arg(name, T.Buffer(shape, "float32", strides=strides, align=4, layout=layout))


@T.meta_class
class FusedEpilogue:
    """Scales, bias and activation for a warp's `rows`. They load while the last MMAs run."""

    def __init__(
        self,
        vectors: EpilogueVectors,
        rows: list[Expr],
        column: Expr,
        columns: int,
        lane: Expr,
        group: Expr = 0,
    ) -> None:
        config, form, n = vectors.config, vectors.config.form, vectors.n
        self._activation = form.activation
        self._steps: list[tuple[list[Any], Any]] = []

        def of_rows(vector: Buffer) -> list[Any]:
            return [RowValues(vector, row, lane) for row in rows]

        def of_columns(vector: Buffer) -> list[Any]:
            start = T.Select(vector.shape[0] > n, group * n, 0) if form.groups else 0
            return [ColumnValues(vector, start + column, lane, columns)] * len(rows)

        if config.dtype == FP8 and not form.block_scales:
            self._steps.append((of_rows(vectors.scale_a), operator.mul))
            of_b = of_columns if form.column_scales else of_rows
            self._steps.append((of_b(vectors.scale_b), operator.mul))
        if form.bias:
            of_bias = of_columns if (form.bias == "columns") != config.swap else of_rows
            self._steps.append((of_bias(vectors.bias), operator.add))

    def apply(self, index: int, accumulator: Accumulator) -> None:
        """Apply them all, in place, to the accumulator of `rows[index]`."""
        for values, combine in self._steps:
            values[index].apply(accumulator, combine)
        if self._activation:
            accumulator.apply(ACTIVATIONS[self._activation])
