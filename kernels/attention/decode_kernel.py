"""Decode: one query token for each request, or a few, on a paged cache.

The tokens of all the page table's pages form one line, which is cut into equal spans, one for each
worker. So ragged requests need no plan, and one long request fills the GPU. A worker has a warp
for each KV head, and each warp streams its keys and values through a ring of its own. A request
that reaches across spans leaves partial results, which a second kernel merges.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr, IRModule, PrimFunc
from tirx_prof.kernels.attention.decode_arguments import DecodeArguments
from tirx_prof.kernels.attention.decode_rows import HeadRows, TokenRows
from tirx_prof.kernels.attention.merge_kernel import make_merge
from tirx_prof.kernels.attention.token_line import STEP_TOKENS, TokenLine, partial_slot
from tirx_prof.kernels.hopper import Accumulator, OnlineSoftmax, SharedTiles
from tirx_prof.kernels.hopper.softmax import soft_cap
from tirx_prof.kernels.hopper.threads import WHOLE_WARP
from tirx_prof.kernels.hopper.warp_mma import MMA_ROWS, warp_multiply
from tirx_prof.probes.profiler import CudaProfiler
from tirx_prof.support.integers import ceil_div


@dataclass(frozen=True)
class Config:
    """The compile-time choices of decode. Lengths, heads, page size and layout are not.

    A `general` config takes several tokens, any view as q, a window and a smaller head dimension.
    """

    dtype: str = "bfloat16"
    head_dim: int = 128
    warps: int = 4
    stages: int = 3
    general: bool = False
    softcap: bool = False

    def launch(self, heads: int, kv_heads: int, sm_count: int) -> tuple[int, int]:
        """The grid's number of blocks, and the number of workers that share the tokens."""
        worker_warps = kv_heads * ceil_div(heads, kv_heads * MMA_ROWS)
        workers = max(sm_count * self.warps // worker_warps, 1)
        return ceil_div(workers * worker_warps, self.warps), workers


def choose_config(
    dtype: str, head_dim: int, general: bool = False, softcap: bool = False
) -> Config:
    """The config for a head dimension. Each has about as many bytes in flight; more are slower."""
    width = max(64, 1 << (head_dim - 1).bit_length())
    general = general or softcap or width != head_dim
    return Config(dtype, width, stages=max(3 * 128 // width, 2), general=general, softcap=softcap)


@T.meta_class
class _Ring:
    """A warp's keys and values in shared memory. Tokens past the end arrive as zeros."""

    def __init__(self, config: Config, tiles: SharedTiles, warp: Expr, lane: Expr) -> None:
        self.config, self.tiles, self._lane = config, tiles, lane
        self._first_tile = warp * config.stages * 2
        # The cache is read once, so it should not push the page table and results out of L2.
        self._policy = T.alloc_local((1,), "uint64")
        T.evaluate(T.ptx["createpolicy.fractional.L2::evict_first.b64"](self._policy[0]))

    def _copy(self, tile: Expr, row: Expr, column: Expr, address: Expr, size: Expr) -> None:
        """Start a copy of 16 bytes into a tile, of which those past `size` are zeros."""
        copy = T.ptx["cp.async.cg.shared.global.L2::cache_hint"]
        target = self.tiles.swizzled_pointer(tile, row, column)
        T.evaluate(copy(target, T.reinterpret("handle", address), 16, size, self._policy[0]))

    def keys(self, step: Expr) -> Expr:
        return self._first_tile + T.truncmod(step, self.config.stages) * 2

    def values(self, step: Expr) -> Expr:
        return self.keys(step) + 1

    @T.inline
    def fetch(self, step: Expr, position: Expr, end: Expr, cache: Any) -> None:
        """Start one step's copies as one group, which is empty past the end."""
        lanes_per_row = T.meta_var(self.config.head_dim // 8)
        if position < end:
            own = cache.offset(T.min(position + self._lane % STEP_TOKENS, end - 1))
            for part in T.unroll(STEP_TOKENS * lanes_per_row // 32):
                row = part * (32 // lanes_per_row) + self._lane // lanes_per_row
                column = self._lane % lanes_per_row * 8
                offset = T.tvm_warp_shuffle(T.uint32(WHOLE_WARP), own, row, 32, 32) + T.Cast(
                    "int64", column * 2
                )
                size = T.Select(position + row < end, T.uint32(16), T.uint32(0))
                if self.config.general:  # noqa: SIM102
                    if column >= cache.dim:
                        size = T.uint32(0)
                self._copy(self.keys(step), row, column, cache.keys + offset, size)
                self._copy(self.values(step), row, column, cache.values + offset, size)
        T.ptx.cp.async_.commit_group()


@dataclass(frozen=True)
class _Cache:
    """One KV head of the cache. Addresses and strides are in bytes."""

    keys: Expr
    values: Expr
    indices: Buffer
    dim: Expr
    page_size: Expr
    page_stride: Expr
    token_stride: Expr

    def offset(self, position: Expr) -> Expr:
        page = T.Cast("int64", self.indices[T.truncdiv(position, self.page_size)])
        token = T.Cast("int64", T.truncmod(position, self.page_size))
        return page * self.page_stride + token * self.token_stride


@T.meta_class
class _Warp:
    """One warp's attention for up to 16 rows of queries of one KV head."""

    def __init__(
        self, ring: _Ring, call: DecodeArguments, first: Expr, count: Expr, lane: Expr
    ) -> None:
        self.ring, self.config, self.call, self.lane = ring, ring.config, call, lane
        self.rows = (TokenRows if self.config.general else HeadRows)(call, first, count, lane)
        self.queries = T.alloc_local((self.config.head_dim // 4,), "uint32")
        self.weights = T.alloc_local((STEP_TOKENS // 4,), "uint32")
        self.scores, self.output = Accumulator(STEP_TOKENS), Accumulator(self.config.head_dim)
        self.softmax = OnlineSoftmax(self.scores, call.scale, lane)

    def _multiply(self, into: Accumulator, a: Buffer, tile: Expr, transposed: bool) -> None:
        warp_multiply(into, a, self.ring.tiles, tile, self.lane, transposed=transposed)

    @T.inline
    def attend(
        self,
        request: Expr,
        start: Expr,
        end: Expr,
        request_end: Expr,
        cache: _Cache,
        prof: CudaProfiler,
    ) -> None:
        """Attend to a request's tokens from `start` to `end`."""
        ring, ahead = T.meta_var(self.ring), T.meta_var(self.config.stages - 1)
        with prof.region("fill"):
            for step in T.serial(ahead, unroll=False):
                ring.fetch(step, start + step * STEP_TOKENS, end, cache)
            for i in T.unroll(self.config.head_dim // 4):
                offset = self.lane // 4 + i % 2 * 8
                self.queries[i] = self.rows.query_pair(request, offset, i // 2 * 4 + self.lane % 4)
        self.softmax.reset()
        self.output.fill(0)
        for step in T.serial(T.ceildiv(end - start, STEP_TOKENS), unroll=False):
            with prof.region("fetch"):
                ring.fetch(step + ahead, start + (step + ahead) * STEP_TOKENS, end, cache)
            with prof.region("wait"):
                T.ptx.cp.async_.wait_group(ahead)
                T.cuda.warp_sync()
            with prof.region("attend"):
                self.scores.fill(0)
                self._multiply(self.scores, self.queries, ring.keys(step), transposed=True)
                if self.config.softcap:
                    soft_cap(self.scores, self.call.cap_factor)
                visible = end - start - step * STEP_TOKENS
                self.rows.mask(self.scores, visible, visible + request_end - end)
                self.softmax.update()
                self.softmax.rescale(self.output)
                self.scores.pack(self.weights, self.config.dtype)
                self._multiply(self.output, self.weights, ring.values(step), transposed=False)
                T.cuda.warp_sync()
        self.softmax.finish()
        self.output.scale_rows(self.softmax.normalizers)

    @T.inline
    def write(self, output: Buffer, sums: Buffer, index: Expr, is_partial: bool) -> None:
        """Store `output[index]`, and in `sums` a result's log-sum-exp or a part's two terms of it.

        Beside a huge maximum, a sum of both terms would lose the total that weighs the part.
        """
        for half in T.unroll(2):
            row = self.rows.first + self.lane // 4 + 8 * half
            if row < self.rows.first + self.rows.count:
                head = self.rows.result_row(row)
                for i in T.unroll(self.config.head_dim // 4):
                    value = self.output.registers[i // 2 * 4 + 2 * half + i % 2]
                    column = T.meta_var(i // 2 * 8 + self.lane % 4 * 2 + i % 2)
                    if i // 2 * 8 < output.shape[2]:
                        output[index, head, column] = T.Cast(output.dtype, value)
                if self.lane % 4 == 0:
                    if is_partial:
                        sums[index, head, 0] = self.softmax.maxima[half]
                        sums[index, head, 1] = self.softmax.totals[half]
                    else:
                        sums[index, head] = self.softmax.log2_sums[half] * math.log(2)


@T.inline
def _prefetch(table: Buffer, sector: Expr) -> None:
    """Prefetch one 32-byte sector of an int32 table into L2, if the table is that long."""
    if sector * 8 < table.shape[0]:
        T.ptx["prefetch.global.L2"](table.ptr_to([sector * 8]))


def _make_decode(config: Config, profiler: Callable[..., Any]) -> PrimFunc:
    @T.prim_func
    def decode(then_merge: T.int32) -> None:
        call = DecodeArguments(config.dtype, config.head_dim, config.general)
        with T.attr({"tirx.device_entry": T.bool(True)}):
            _decode(config, call, profiler)
        if then_merge != 0:
            T.call_cpacked("merge", *call.all)

    return decode


@T.inline
def _decode(config: Config, call: DecodeArguments, profiler: Callable[..., Any]) -> None:
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
    block = T.cta_id([call.blocks])
    warp = T.warp_id([config.warps])
    lane = T.lane_id([32])
    prof = profiler(lanes="warp")
    prof.role("worker")
    T.ptx.griddepcontrol.launch_dependents()
    pool = T.SMEMPool()
    tiles = SharedTiles(
        pool, config.warps * config.stages * 2, STEP_TOKENS, config.head_dim, config.dtype
    )
    pool.commit()

    # The search and the first copies depend on the table, so all of it starts towards L2 now.
    _prefetch(call.indices, (block * config.warps + warp) * 32 + lane)
    _prefetch(call.last_page_len, warp * 32 + lane)
    _prefetch(call.indptr, warp * 32 + lane)
    group = T.truncdiv(call.heads, call.kv_heads)
    parts = T.ceildiv(group, MMA_ROWS)
    worker = T.truncdiv(block * config.warps + warp, call.kv_heads * parts)
    place = block * config.warps + warp - worker * call.kv_heads * parts
    kv_head, first = T.truncdiv(place, parts), T.truncmod(place, parts) * MMA_ROWS
    head_offset = T.Cast("int64", kv_head) * call.byte_strides[2]
    keys, values = T.meta_var((call.keys + head_offset, call.values + head_offset))
    cache = T.meta_var(
        _Cache(keys, values, call.indices, call.dim, call.page_size, *call.byte_strides[:2])
    )
    ring = _Ring(config, tiles, warp, lane)
    own = _Warp(ring, call, kv_head * group + first, T.min(group - first, MMA_ROWS), lane)
    line = TokenLine(call.indptr, call.last_page_len, call.page_size, call.slots // 2)
    low, high = worker * line.span, (worker + 1) * line.span
    request = T.alloc_local((1,), "int32")
    with prof.region("search"):
        line.find_first(request, low, lane)
    while worker < call.slots // 2 and request[0] < call.batch:
        start, end = line.start(request[0]), line.end(request[0])
        if start >= high:
            break
        if start >= low or end > low:
            begin = T.meta_var(T.max(own.rows.first_visible(start, end), low))
            own.attend(request[0], begin, T.min(end, high), end, cache, prof)
            with prof.region("store"):
                if start >= low and end <= high:
                    own.write(call.out, call.log_sums, request[0], is_partial=False)
                else:
                    slot = partial_slot(worker, start >= low)
                    own.write(call.partial_out, call.partial_sums, slot, is_partial=True)
        request[0] = request[0] + 1


def make_kernel(config: Config, profiler: Callable[..., Any] = CudaProfiler) -> IRModule:
    """The functions "decode" and "merge"; `api.prepare_decode` gives their arguments.

    "decode" goes on to "merge" if its first argument is not 0, which saves a call from Python.
    """
    decode = _make_decode(config, profiler)
    merge = make_merge(config.dtype, config.head_dim, config.general)
    return tvm.IRModule({"decode": decode, "merge": merge})
