"""The second kernel of decode: it joins the partial results of requests that were split."""

import math

from tvm.script import tirx as T

from tirx_prof.codegen.tvm_compat import Buffer, Expr, PrimFunc
from tirx_prof.kernels.addresses import buffer_at
from tirx_prof.kernels.attention.token_line import TokenLine, partial_slot

MERGE_WARPS = 16


def merge_team(workers: int, requests: int) -> int:
    """How many warps merge each head: a power of two that leaves each about four parts."""
    return min(1 << (workers // requests // 4).bit_length(), MERGE_WARPS)


@T.meta_class
class _Blend:
    """A weighted mean of partial outputs, of which each thread of a warp holds `width` columns."""

    def __init__(self, width: int, lane: Expr) -> None:
        self.width, self.lane = width, lane
        self.columns = T.alloc_local((width,), "float32")
        self.maximum, self.total = T.local_scalar("float32"), T.local_scalar("float32")

    @T.inline
    def reset(self) -> None:
        self.maximum = T.float32(-3e38)
        self.total = T.float32(0)
        for i in T.unroll(self.width):
            self.columns[i] = T.float32(0)

    @T.inline
    def add(self, log2_scale: Expr, total: Expr, source: Buffer, at: tuple[Expr, ...]) -> None:
        top = T.max(self.maximum, log2_scale)
        old, new = T.exp2(self.maximum - top), T.exp2(log2_scale - top)
        self.maximum = top
        self.total = self.total * old + total * new
        for i in T.unroll(self.width):
            self.columns[i] = self.columns[i] * old + source[(*at, i * 32 + self.lane)] * new


def make_merge(dtype: str, head_dim: int) -> PrimFunc:
    """The kernel; `api.prepare_decode` gives its arguments."""
    width = head_dim // 32

    @T.prim_func
    def merge(
        team: T.int32,
        indptr: T.int64,
        last_page_len: T.int64,
        page_size: T.int32,
        o: T.handle,
        slots: T.int32,
        lse: T.int64,
        partial_o: T.int64,
        partial_lse: T.int64,
    ) -> None:
        # It starts while decode still runs, and waits only where there is something to merge.
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        batch, heads = T.int32(), T.int32()
        output = T.match_buffer(o, (batch, heads, head_dim), dtype, align=16)
        bounds = buffer_at(indptr, (batch + 1,), "int32")
        tails = buffer_at(last_page_len, (batch,), "int32")
        log_sums = buffer_at(lse, (batch, heads))
        partial_output = buffer_at(partial_o, (slots, heads, head_dim))
        partial_log_sums = buffer_at(partial_lse, (slots, heads))

        T.device_entry()
        block = T.cta_id([T.ceildiv(batch * heads * team, MERGE_WARPS)])
        warp = T.warp_id([MERGE_WARPS])
        lane = T.lane_id([32])
        shared = T.alloc_buffer((MERGE_WARPS, head_dim + 2), "float32", scope="shared")
        # A team of warps shares the partial results of one head of one request.
        row, member = T.truncdiv(block * MERGE_WARPS + warp, team), T.truncmod(warp, team)
        request, head = T.min(T.truncdiv(row, heads), batch - 1), T.truncmod(row, heads)
        line = TokenLine(bounds, tails, page_size, slots // 2)
        first = T.truncdiv(line.start(request), line.span)
        last = T.truncdiv(line.end(request) - 1, line.span)
        is_split = row < batch * heads and last > first
        if is_split or block == 0:  # one block always waits, so that this kernel ends after decode
            T.ptx.griddepcontrol.wait()
        blend = _Blend(width, lane)
        blend.reset()
        if is_split:
            for index in T.serial(T.ceildiv(last + 1 - first - member, team)):
                worker = first + member + index * team
                slot = partial_slot(worker, worker == first)
                blend.add(partial_log_sums[slot, head], 1.0, partial_output, (slot, head))
        for i in T.unroll(width):
            shared[warp, i * 32 + lane] = blend.columns[i]
        if lane == 0:
            shared[warp, head_dim] = blend.maximum
            shared[warp, head_dim + 1] = blend.total
        T.cuda.cta_sync()
        if is_split and member == 0:
            for other in T.serial(warp + 1, warp + team):
                blend.add(
                    shared[other, head_dim],
                    shared[other, head_dim + 1],
                    shared,
                    (other,),
                )
            for i in T.unroll(width):
                output[request, head, i * 32 + lane] = T.Cast(dtype, blend.columns[i] / blend.total)
            if lane == 0:
                log_sums[request, head] = (blend.maximum + T.log2(blend.total)) * math.log(2)

    return merge
