"""The second kernel of decode: it joins the partial results of requests that were split."""

import math

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr, PrimFunc
from tirx_prof.kernels.attention.decode_arguments import DecodeArguments
from tirx_prof.kernels.attention.token_line import TokenLine, partial_slot
from tirx_prof.kernels.hopper.softmax import NO_SCORE

MERGE_WARPS = 16
_TINY = 1e-30


def merge_team(workers: int, requests: int) -> int:
    """How many warps merge each head: a power of two that leaves each about four parts."""
    return min(1 << (workers // requests // 4).bit_length(), MERGE_WARPS)


def _load_partial(buffer: Buffer, *at: Expr) -> Expr:
    """Read what decode wrote.

    TVM's pointers are `__restrict__`, so a plain read would be `ld.global.nc`, which the compiler
    may move above `griddepcontrol.wait`.
    """
    value = T.alloc_local((1,), "float32")
    T.evaluate(T.ptx["ld.global.cg.f32"](value[0], buffer.ptr_to(list(at))))
    return value[0]


@T.meta_class
class _RunningMerge:
    """A running weighted mean of partial outputs. Each thread holds `width` columns."""

    def __init__(self, width: int, scale: Expr) -> None:
        self.width, self.scale = width, scale
        self.columns = T.alloc_local((width,), "float32")
        self.maximum, self.total = T.local_scalar("float32"), T.local_scalar("float32")

    @T.inline
    def reset(self) -> None:
        self.maximum = T.float32(NO_SCORE)
        self.total = T.float32(0)
        for i in T.unroll(self.width):
            self.columns[i] = T.float32(0)

    def add_partial(self, call: DecodeArguments, slot: Expr, head: Expr, lane: Expr) -> None:
        """Add one of decode's partial results, whose output is normalised."""
        maximum, total = (_load_partial(call.partial_sums, slot, head, i) for i in range(2))
        columns = range(0, 32 * self.width, 32)
        means = [_load_partial(call.partial_out, slot, head, first + lane) for first in columns]
        self._add(maximum, total, [mean * total for mean in means])

    def add_warp(self, shared: Buffer, warp: Expr, lane: Expr) -> None:
        """Add the running merge that another warp left in its row of `shared`."""
        end = 32 * self.width
        columns = [shared[warp, first + lane] for first in range(0, end, 32)]
        self._add(shared[warp, end], shared[warp, end + 1], columns)

    def _add(self, maximum: Expr, total: Expr, columns: list[Expr]) -> None:
        old, new = T.alloc_local((1,), "float32"), T.alloc_local((1,), "float32")
        self._raise_maximum(maximum, total, old, new)
        for i, column in enumerate(columns):
            T.buffer_store(self.columns, self.columns[i] * old[0] + column * new[0], [i])

    @T.inline
    def _raise_maximum(self, maximum: Expr, total: Expr, old: Buffer, new: Buffer) -> None:
        top = T.max(self.maximum, maximum)
        old[0] = T.exp2((self.maximum - top) * self.scale)
        new[0] = T.exp2((maximum - top) * self.scale)
        self.maximum = top
        self.total = self.total * old[0] + total * new[0]


def make_merge(dtype: str, head_dim: int, general: bool = False) -> PrimFunc:
    """The merge kernel; `api.prepare_decode` gives its arguments."""
    width = head_dim // 32

    @T.prim_func
    def merge() -> None:
        # It starts while decode still runs, and waits only where there is something to merge.
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        call = DecodeArguments(dtype, head_dim, general)
        batch, heads, team = T.meta_var((call.batch, call.heads, call.team))

        T.device_entry()
        block = T.cta_id([T.ceildiv(batch * heads * team, MERGE_WARPS)])
        warp = T.warp_id([MERGE_WARPS])
        lane = T.lane_id([32])
        shared = T.alloc_buffer((MERGE_WARPS, head_dim + 2), "float32", scope="shared")
        # A team of warps shares the partial results of one head of one request.
        row, member = T.truncdiv(block * MERGE_WARPS + warp, team), T.truncmod(warp, team)
        request, head = T.min(T.truncdiv(row, heads), batch - 1), T.truncmod(row, heads)
        line = TokenLine(call.indptr, call.last_page_len, call.page_size, call.slots // 2)
        first = T.truncdiv(line.start(request), line.span)
        last = T.truncdiv(line.end(request) - 1, line.span)
        is_split = row < batch * heads and last > first
        if is_split or block == 0:  # one block always waits, so that this kernel ends after decode
            T.ptx.griddepcontrol.wait()
        merged = _RunningMerge(width, call.scale)
        merged.reset()
        if is_split:
            for index in T.serial(T.ceildiv(last + 1 - first - member, team)):
                worker = first + member + index * team
                merged.add_partial(call, partial_slot(worker, worker == first), head, lane)
        for i in T.unroll(width):
            shared[warp, i * 32 + lane] = merged.columns[i]
        if lane == 0:
            shared[warp, head_dim] = merged.maximum
            shared[warp, head_dim + 1] = merged.total
        T.cuda.cta_sync()
        if is_split and member == 0:
            for other in T.serial(warp + 1, warp + team):
                merged.add_warp(shared, other, lane)
            # Of several tokens, the first may see no key.
            total = T.meta_var(T.max(merged.total, _TINY) if T.bool(general) else merged.total)
            for i in T.unroll(width):
                if T.bool(not general) or i * 32 + lane < call.dim:
                    call.out[request, head, i * 32 + lane] = T.Cast(
                        dtype, merged.columns[i] / total
                    )
            if lane == 0:
                log2_sum = merged.maximum * call.scale + T.log2(merged.total)
                call.log_sums[request, head] = log2_sum * math.log(2)

    return merge
