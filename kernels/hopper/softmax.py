"""Softmax over scores that arrive block by block."""

import math
import operator
from collections.abc import Callable

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.hopper.threads import WHOLE_WARP
from tirx_prof.kernels.hopper.wgmma import Accumulator

LOG2_E = math.log2(math.e)
# A row keeps its old maximum until a score exceeds it by this much, in powers of two. Weights stay
# far within the range of float16, and the output seldom has to be rescaled.
_HEADROOM = 8.0
# `score * scale - maximum * scale` is one FMA, but its second product is rounded and its first is
# not. Up to this scaled maximum, that changes a weight by less than rounding it to float16 does.
_LARGEST_FUSED = 4096.0
NO_SCORE = -3.4028234e38  # the maximum of a row of masked scores; finite, so that it gives no NaN
# In CUDA, so that the profiler's pass does not take it for a wait.
_END_BLOCK = """
__forceinline__ __device__ void tirx_end_block(bool never) {
  while (__any_sync(0xFFFFFFFF, never)) __nanosleep(0);
}
"""


def _across(value: Expr, distance: int) -> Expr:
    """The value of another of the four threads that share a row."""
    return T.tvm_warp_shuffle_xor(T.uint32(WHOLE_WARP), value, distance, 32, 32)


@T.inline
def keep_columns(
    scores: Accumulator, compare: Callable[[Expr, Expr], Expr], upper: Expr, lower: Expr, lane: Expr
) -> None:
    """Set a score to minus infinity unless `compare(column, edge)`; each row has its own edge."""
    edges = T.alloc_local((2,), "int32")
    edges[0] = upper - lane % 4 * 2
    edges[1] = lower - lane % 4 * 2
    for i in T.unroll(scores.count):
        scores.registers[i] = T.Select(
            compare(i // 4 * 8 + i % 2, edges[i // 2 % 2]),
            scores.registers[i],
            T.float32(-math.inf),
        )


def soft_cap(scores: Accumulator, factor: Expr) -> None:
    """Replace each score by `tanh(score * factor)`. The cap goes into the softmax's scale."""
    for index in range(scores.count):
        score = scores.registers[index]
        T.evaluate(T.ptx["tanh.approx.f32"](score, score * factor))


@T.meta_class
class OnlineSoftmax:
    """The running maximum and total of a thread's two rows of `scores`, as in FlashAttention.

    `scale` is positive, and includes `LOG2_E`.
    """

    def __init__(self, scores: Accumulator, scale: Expr, lane: Expr) -> None:
        self._scores, self._scale, self._lane = scores, scale, lane
        self.maxima = T.alloc_local((2,), "float32")  # unscaled; the weights are relative to them
        self._sum = T.alloc_local((2,), "float32")  # of this thread's columns only
        self._moved = T.alloc_local((1,), "int32")
        self._factors = T.alloc_local((2,), "float32")
        self.totals = T.alloc_local((2,), "float32")
        self.normalizers = T.alloc_local((2,), "float32")
        self.log2_sums = T.alloc_local((2,), "float32")

    @T.inline
    def reset(self) -> None:
        """Start new rows."""
        for row in T.unroll(2):
            self.maxima[row] = T.float32(NO_SCORE)
            self._sum[row] = T.float32(0)

    @T.inline
    def mask(self, upper_visible: Expr, lower_visible: Expr) -> None:
        """Hide all but the first columns of the thread's upper and of its lower row."""
        keep_columns(self._scores, operator.lt, upper_visible, lower_visible, self._lane)

    @T.inline
    def update(self) -> None:
        """Turn a block of scores into weights, in place."""
        scores = T.meta_var(self._scores.registers)
        # Four chains of dependent instructions keep the pipeline fuller than two would.
        chains = T.alloc_local((4,), "float32")
        top = T.alloc_local((2,), "float32")
        offsets = T.alloc_local((2,), "float32")
        for i in T.unroll(4):
            chains[i] = scores[i]
        for i in T.unroll(4, self._scores.count):
            chains[i % 4] = T.max(chains[i % 4], scores[i])
        for row in T.unroll(2):
            top[row] = T.max(chains[2 * row], chains[2 * row + 1])
            offsets[row] = self.maxima[row] * self._scale
        # The vote covers all threads of a row, so only `_move_maxima` needs their shuffles.
        growth = T.max(top[0] * self._scale - offsets[0], top[1] * self._scale - offsets[1])
        is_huge = T.max(T.fabs(offsets[0]), T.fabs(offsets[1])) > _LARGEST_FUSED
        self._moved[0] = T.cuda.any_sync(T.uint32(WHOLE_WARP), T.Or(growth > _HEADROOM, is_huge))
        if self._moved[0] != 0:
            self._move_maxima(top, offsets)
        for i in T.unroll(self._scores.count):
            scores[i] = T.exp2(scores[i] * self._scale - offsets[i // 2 % 2])
        for i in T.unroll(4):
            chains[i] = scores[i]
        for i in T.unroll(4, self._scores.count):
            chains[i % 4] = chains[i % 4] + scores[i]
        for row in T.unroll(2):
            self._sum[row] = self._sum[row] + (chains[2 * row] + chains[2 * row + 1])

    @T.inline
    def _move_maxima(self, top: Buffer, offsets: Buffer) -> None:
        """Raise the rows' maxima to their threads' `top`, and set the `offsets` of the FMA.

        A maximum that is too large for the FMA is subtracted from the scores here, unscaled.
        """
        scores = T.meta_var(self._scores.registers)
        for row in T.unroll(2):
            top[row] = T.max(top[row], _across(top[row], 1))
            top[row] = T.max(T.max(top[row], self.maxima[row]), _across(top[row], 2))
            self._factors[row] = T.exp2((self.maxima[row] - top[row]) * self._scale)
            self._sum[row] = self._sum[row] * self._factors[row]
            self.maxima[row] = top[row]
            offsets[row] = T.Select(top[row] == NO_SCORE, T.float32(0), top[row] * self._scale)
        is_huge = T.max(T.fabs(offsets[0]), T.fabs(offsets[1])) > _LARGEST_FUSED
        if T.cuda.any_sync(T.uint32(WHOLE_WARP), is_huge) != 0:
            for i in T.unroll(self._scores.count):
                scores[i] = scores[i] - top[i // 2 % 2]
            for row in T.unroll(2):
                offsets[row] = T.float32(0)

    @T.inline
    def complete(self) -> None:
        """Have `update` done before a following `wgmma_wait`, which ptxas would move above it.

        A loop on the sums is what holds ptxas back; it is never entered.
        """
        T.cuda.func_call("tirx_end_block", self._sum[0] + self._sum[1] < 0, source_code=_END_BLOCK)

    @T.inline
    def rescale(self, output: Accumulator) -> None:
        """Rescale the output of the earlier blocks to the maxima of the last `update`."""
        if self._moved[0] != 0:
            output.scale_rows(self._factors)

    @T.inline
    def finish(self) -> None:
        """Set the rows' `totals` of weights, their inverses `normalizers`, and `log2_sums`.

        In a row that saw no key, they are 0, 0 and minus infinity.
        """
        for row in T.unroll(2):
            total = self._sum[row] + _across(self._sum[row], 1)
            total = total + _across(total, 2)
            self.totals[row] = total
            self.normalizers[row] = T.Select(total == 0, T.float32(0), 1 / total)
            self.log2_sums[row] = self.maxima[row] * self._scale + T.log2(total)
