"""Biases and scales: a value for each row or column of an accumulator."""

from collections.abc import Callable

from tvm.script import tirx as T

from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.hopper.checks import refusal
from tirx_prof.kernels.hopper.threads import WHOLE_WARP
from tirx_prof.kernels.hopper.wgmma import Accumulator
from tirx_prof.support.integers import ceil_div

Combine = Callable[[Expr, Expr], Expr]


def _element(vector: Buffer, index: Expr) -> Expr:
    """An element, or past the end the last one; so a vector of one stands for any length."""
    return vector[T.min(index, vector.shape[0] - 1)]


@T.meta_class
class RowValues:
    """Loads a vector's values for a warp's 16 rows from `first`. Create it before `wgmma_wait`."""

    def __init__(self, vector: Buffer, first: Expr, lane: Expr) -> None:
        self._values = T.alloc_local((2,), str(vector.dtype))
        for half in range(2):
            T.buffer_store(self._values, _element(vector, first + lane // 4 + 8 * half), [half])

    def apply(self, accumulator: Accumulator, combine: Combine) -> None:
        """Replace each element by `combine(element, value)`."""
        registers = accumulator.registers
        for index in range(accumulator.count):
            value = T.Cast("float32", self._values[index // 2 % 2])
            T.buffer_store(registers, combine(registers[index], value), [index])


@T.meta_class
class ColumnValues:
    """Loads a vector's values for `columns` from `first`. Create it before `wgmma_wait`.

    Each thread loads a few, and shuffles hand them round.
    """

    def __init__(self, vector: Buffer, first: Expr, lane: Expr, columns: int) -> None:
        self._lane, count = lane, ceil_div(columns, WARP_THREADS)
        self._columns = count * WARP_THREADS
        self._values = T.alloc_local((count,), str(vector.dtype))
        for index in range(count):
            T.buffer_store(
                self._values, _element(vector, first + index * WARP_THREADS + lane), [index]
            )

    def apply(self, accumulator: Accumulator, combine: Combine) -> None:
        """Replace each element by `combine(element, value)`."""
        if accumulator.columns > self._columns:
            raise refusal(f"the accumulator has {accumulator.columns} columns; load as many values")
        registers, value = accumulator.registers, T.alloc_local((1,), "float32")
        for column in (start + odd for start in range(0, accumulator.columns, 8) for odd in (0, 1)):
            own = T.Cast("float32", self._values[column // WARP_THREADS])
            holder = column % WARP_THREADS + self._lane % 4 * 2
            T.buffer_store(
                value, T.tvm_warp_shuffle(T.uint32(WHOLE_WARP), own, holder, 32, 32), [0]
            )
            for half in range(2):
                index = column // 8 * 4 + 2 * half + column % 2
                T.buffer_store(registers, combine(registers[index], value[0]), [index])
