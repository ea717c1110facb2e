"""Prefill: persistent blocks, a TMA producer, and consumers that ping-pong on the tensor cores.

In each step a consumer issues two MMAs, for this key block's scores and the last one's output, and
does the softmax while they and the other consumers' run. The steps go on across the end of a tile.
Keys are visited from the last visible block down, so only a tile's first steps need a mask.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr, PrimFunc
from tirx_prof.kernels.addresses import buffer_at
from tirx_prof.kernels.attention.prefill_arguments import PrefillTensors
from tirx_prof.kernels.attention.sequences import DENSE, Form, Tiles, grid_for
from tirx_prof.kernels.attention.token_maps import Place, TokenMap, clear_padding
from tirx_prof.kernels.hopper import (
    Accumulator,
    OnlineSoftmax,
    Pipeline,
    SharedTiles,
    TileStore,
    Turns,
    set_registers,
    wgmma_batch,
    wgmma_wait,
)
from tirx_prof.kernels.hopper.softmax import keep_columns, soft_cap
from tirx_prof.probes.profiler import CudaProfiler
from tirx_prof.support.integers import round_up

# For the producer and each consumer, by the number of consumers.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class Config:
    """The compile-time choices of prefill. Lengths, heads, batch and scale are not.

    `head_dim` is the width of the tiles, and serves the smaller dimensions too.

    With `defer`, a tile's output is stored during the next tile's steps, which takes more
    registers.
    """

    dtype: str = "bfloat16"
    head_dim: int = 128
    causal: bool = False
    consumers: int = 2
    tile_keys: int = 128
    stages: int = 2
    defer: bool = True
    form: Form = DENSE

    @property
    def tile_queries(self) -> int:
        """The queries in a tile: 64 for each consumer."""
        return 64 * self.consumers

    @property
    def from_end(self) -> bool:
        """Whether a sequence's partial tile is its first, which has the fewest keys to visit."""
        return self.causal and self.consumers == 3 and not self.form.ragged

    def launch(
        self, heads: int, queries: int, sm_count: int, sequences: int = 1
    ) -> tuple[int, int]:
        """The grid's blocks, and the tiles in a unit of work. `heads` are the whole batch's.

        In a ragged batch, `queries` are those of all its `sequences`.
        """
        return grid_for(heads, queries, self.tile_queries, self.causal, sm_count, sequences)


def choose_config(
    dtype: str, head_dim: int, causal: bool, form: Form = DENSE, queries: int | None = None
) -> Config:
    """The prefill config for a type, a head dimension, a mask, a form and a sequence's queries."""
    # Here softmax takes longer than the MMAs, so a third consumer fills the gap, unless a short
    # sequence would leave it idle. With a soft cap, three would spill.
    if head_dim <= 64 and not form.softcap:
        is_short = queries and not form.ragged and (queries <= 128 or 192 < queries <= 256)
        return Config(dtype, 64, causal, 2 if is_short else 3, stages=3, defer=False, form=form)
    if head_dim <= 128:
        return Config(dtype, round_up(head_dim, 64), causal, form=form)
    return Config(dtype, round_up(head_dim, 64), causal, tile_keys=64, defer=False, form=form)


@T.meta_class
class _Operand:
    """The shared tiles, tensor map and pipeline of one of Q, K and V."""

    def __init__(self, config: Config, pool: Any, stages: int, rows: int) -> None:
        self.stages = stages
        self.tiles = SharedTiles(pool, stages, rows, config.head_dim, config.dtype)

    def for_mma(self) -> SharedTiles:
        """The tiles. Of a single stage, ptxas would keep all descriptors in registers for good."""
        return self.tiles.anchored() if self.stages == 1 else self.tiles

    def connect(self, source: TokenMap, pipeline: Pipeline) -> None:
        self.source, self.pipeline = source, pipeline

    @T.inline
    def load(self, ring: Any, place: Place, prof: CudaProfiler) -> None:
        with prof.region("wait empty"):
            ring.acquire()
        self.source.load(ring, self.tiles, place)
        ring.advance()

    @T.inline
    def load_in_warp(self, ring: Any, place: Place, lane: Expr, prof: CudaProfiler) -> None:
        with prof.region("wait empty"):
            ring.acquire()
        T.cuda.warp_sync()  # so that no lane misses a phase of the stage's barrier
        self.source.load_in_warp(ring, self.tiles, place, lane)
        ring.advance()


@T.meta_class
class _Block:
    """The shared memory and pipelines that a block's producer and consumers share."""

    def __init__(
        self, config: Config, call: PrefillTensors, grid: tuple[Expr, Expr], pool: Any, thread: Expr
    ) -> None:
        self.config, self.call, self._grid, self.thread = config, call, grid, thread
        self.q = _Operand(config, pool, 2 if config.head_dim < 256 else 1, config.tile_queries)
        self.k = _Operand(config, pool, config.stages, config.tile_keys)
        self.v = _Operand(config, pool, config.stages, config.tile_keys)
        self.o = TileStore.allocate(pool, config.consumers, config.dtype)
        for operand, source in zip((self.q, self.k, self.v), call.maps, strict=False):
            operand.connect(
                source, Pipeline(pool, operand.stages, thread, consumers=config.consumers)
            )

    def kv_head(self, tiles: Tiles) -> Expr:
        sizes = self.call.sequences
        return T.truncdiv(tiles.head, T.truncdiv(sizes.heads, sizes.kv_heads))

    def tiles(self) -> Tiles:
        config = self.config
        sizes = config.tile_queries, config.tile_keys
        return Tiles(self.call.sequences, self._grid, *sizes, from_end=config.from_end)


@T.inline
def _produce(block: _Block, prof: CudaProfiler) -> None:
    """The producer of dense keys: one thread."""
    q_ring, k_ring = block.q.pipeline.writer(), block.k.pipeline.writer()
    v_ring = block.v.pipeline.writer()
    tiles = block.tiles()
    tiles.start()
    # Values are a step behind keys, as the consumers need them.
    v_batch, v_key, v_head = 0, -1, 0
    while tiles.valid():
        kv_head = block.kv_head(tiles)
        for step in T.serial(tiles.steps, unroll=False):
            key = tiles.other_place(tiles.steps - 1 - step, kv_head).row
            if step == 0:
                block.q.load(q_ring, tiles.own_place(), prof)
            block.k.load(k_ring, Place(tiles.other.batch, key, kv_head), prof)
            if v_key >= 0:
                block.v.load(v_ring, Place(v_batch, v_key, v_head), prof)
            v_batch = tiles.other.batch
            v_key = key
            v_head = kv_head
        tiles.advance()
    block.v.load(v_ring, Place(v_batch, v_key, v_head), prof)


@T.inline
def _produce_one(block: _Block, operand: _Operand, is_q: bool, prof: CudaProfiler) -> None:
    """With tables, one thread has too few registers for all operands, so each has a warp."""
    ring = operand.pipeline.writer()
    tiles = block.tiles()
    tiles.start()
    while tiles.valid():
        if is_q:
            operand.load_in_warp(ring, tiles.own_place(), block.thread % 32, prof)
        else:
            kv_head = block.kv_head(tiles)
            for step in T.serial(tiles.steps, unroll=False):
                place = T.meta_var(tiles.other_place(tiles.steps - 1 - step, kv_head))
                operand.load_in_warp(ring, place, block.thread % 32, prof)
        tiles.advance()


@T.meta_class
class _Consumer:
    """One consumer warpgroup, which computes 64 queries of each of the block's tiles."""

    def __init__(
        self, block: _Block, lse: Any, scale: Expr, warp: Expr, prof: CudaProfiler
    ) -> None:
        config, lane = block.config, block.thread % 32
        self.block, self.config, self.lse, self.prof = block, config, lse, prof
        self.row, self.lane = warp // 4 * 64, lane
        self.thread_row = warp * 16 + lane // 4
        self.q, self.k, self.v = (s.pipeline.reader() for s in (block.q, block.k, block.v))
        self.tiles = block.tiles()
        self.ping_pong = Turns(warp // 4, config.consumers)
        self.scores, self.output = Accumulator(config.tile_keys), Accumulator(config.head_dim)
        self.weights = T.alloc_local((config.tile_keys // 4,), "uint32")
        self.softmax = OnlineSoftmax(self.scores, scale, lane)
        self.store = TileStore(block.call.maps[3].map, block.o, warp, lane, config.head_dim)
        self.done = T.alloc_local((4,), "int32")  # the `Place` of `output`

    @T.inline
    def run(self) -> None:
        self.tiles.start()
        if T.bool(not self.config.form.ragged) or self.tiles.valid():
            self._attend()
        self.ping_pong.finish()
        self.store.finish()

    @T.inline
    def _attend(self) -> None:
        tiles, prof = T.meta_var(self.tiles), T.meta_var(self.prof)
        self._issue_mmas(new_tile=True, with_output=False)
        self._softmax(0, pending=0, new_tile=True)
        self.scores.pack(self.weights, self.config.dtype)
        has_output = False
        while T.bool(True):
            for step in T.serial(1, tiles.steps, unroll=False):
                self._issue_mmas(new_tile=False, with_output=True, accumulate=step > 1)
                if self.config.defer:  # noqa: SIM102
                    if self.store.pending():
                        with prof.region("store"):
                            self.store.step()
                self._softmax(step, pending=1, new_tile=False)
                self._await_output()
                self.softmax.rescale(self.output)
                self.scores.pack(self.weights, self.config.dtype)
            self.q.advance()
            has_output = tiles.steps > 1
            place = T.meta_var(tiles.own_place())
            self.done[0] = place.batch
            self.done[1] = place.row
            if self.config.from_end:  # noqa: SIM102
                if place.row + self.row < 0:  # these rows do not exist, so store them past the end
                    self.done[1] = place.end
            self.done[2] = place.head
            self.done[3] = place.end
            tiles.advance()
            if not tiles.valid():
                break
            self._issue_mmas(new_tile=True, with_output=True, accumulate=has_output)
            self._finish_rows()
            self._softmax(0, pending=1, new_tile=True)
            self._await_output()
            self.scores.pack(self.weights, self.config.dtype)
            self._store_output()
        self._start_output(has_output)
        self._finish_rows()
        self._await_output()
        self._store_output()

    @T.inline
    def _issue_mmas(self, new_tile: bool, with_output: bool, accumulate: Expr = True) -> None:
        with self.prof.region("wait keys"):
            if new_tile:
                self.q.wait()
            self.k.wait()
        with self.prof.region("wait turn"):
            self.ping_pong.wait()
        with self.prof.region("start products"):
            q_tiles = T.meta_var(self.block.q.for_mma())
            with wgmma_batch():
                self.scores.multiply(
                    q_tiles,
                    self.q.stage,
                    self.block.k.tiles,
                    self.k.stage,
                    a_row=self.row,
                    accumulate=False,
                )
            if with_output:
                self._start_output(accumulate)
            self.ping_pong.hand_on()

    @T.inline
    def _start_output(self, accumulate: Expr) -> None:
        self.v.wait()
        with wgmma_batch():
            self.output.multiply_packed(
                self.weights, self.block.v.tiles, self.v.stage, accumulate=accumulate
            )

    @T.inline
    def _softmax(self, step: Expr, pending: int, new_tile: bool) -> None:
        tiles = T.meta_var(self.tiles)
        with self.prof.region("wait scores"):
            wgmma_wait(pending)
            self.scores.pin()
        with self.prof.region("softmax"):
            self.k.release()
            self.k.advance()
            if step == tiles.steps - 1:
                self.q.release()
            if new_tile:
                self.softmax.reset()
            if self.config.form.softcap:
                soft_cap(self.scores, self.block.call.cap_factor)
            key = (tiles.first_step + tiles.steps - 1 - step) * self.config.tile_keys
            if new_tile or self.config.causal:  # noqa: SIM102
                if key + self.config.tile_keys > tiles.end_visible(tiles.first_row + self.row):
                    self._mask(operator.lt, tiles.end_visible, key)
            if self.config.form.window:  # noqa: SIM102
                if key < tiles.first_visible(tiles.first_row + self.row + 63):
                    self._mask(operator.ge, tiles.first_visible, key)
            self.softmax.update()
            self.softmax.complete()

    @T.inline
    def _mask(self, compare: Any, edge: Callable[[Expr], Expr], key: Expr) -> None:
        query = self.tiles.first_row + self.thread_row
        keep_columns(self.scores, compare, edge(query) - key, edge(query + 8) - key, self.lane)

    @T.inline
    def _await_output(self) -> None:
        with self.prof.region("wait output"):
            wgmma_wait()
            self.output.pin()
        self.v.release()
        self.v.advance()

    @T.inline
    def _finish_rows(self) -> None:
        sizes = T.meta_var(self.block.call.sequences)
        self.store.flush()
        self.softmax.finish()
        for half in T.unroll(2):
            query = self.done[1] + self.thread_row + 8 * half
            if self.lse.shape[0] >= sizes.batch * sizes.queries * sizes.heads:  # noqa: SIM102
                if self.lane % 4 == 0 and query < self.done[3]:
                    index = (self.done[0] * sizes.queries + query) * sizes.heads + self.done[2]
                    self.lse[index] = self.softmax.log2_sums[half] * math.log(2)

    @T.inline
    def _store_output(self) -> None:
        with self.prof.region("epilogue"):
            self.output.scale_rows(self.softmax.normalizers)
            done, target = T.meta_var((self.done, self.block.call.maps[3]))
            at = T.meta_var(target.at(Place(done[0], done[1] + self.row, done[2], done[3])))
            self.store.take(self.output, at, target.row_axis)
            if not self.config.defer:
                self.store.flush()


def make_kernel(config: Config, profiler: Callable[[], Any] = CudaProfiler) -> PrimFunc:
    """The prefill kernel; `api.prepare_prefill` gives its arguments.

    It writes the log-sum-exps only if `rows` has a place for each.
    """
    warps = 4 * (1 + config.consumers)
    has_tables = config.form.keys != "dense"
    tile_rows = config.tile_queries, config.tile_keys

    @T.prim_func
    def prefill(
        q: T.handle,
        k: T.handle,
        v: T.handle,
        o: T.handle,
        lse: T.int64,
        rows: T.int32,
        scale: T.float32,
        blocks: T.int32,
        unit_tiles: T.int32,
    ) -> None:
        call = PrefillTensors(
            (q, k, v, o), tile_rows, config.dtype, config.head_dim, config.form, config.causal
        )
        q_map, k_map, v_map, o_map = T.meta_var([it.map for it in call.maps])
        log_sums = buffer_at(lse, (rows,))
        prof = profiler()

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        T.cta_id([blocks])
        warp = T.warp_id([warps])
        thread = T.thread_id([32 * warps])
        if thread == 32:
            q_map.prefetch()
            k_map.prefetch()
            v_map.prefetch()
            o_map.prefetch()
        pool = T.SMEMPool()
        block = _Block(config, call, (blocks, unit_tiles), pool, thread)
        pool.commit()
        block.q.pipeline.publish()

        if warp < 4:
            set_registers(_REGISTERS[config.consumers][0])
            prof.role("producer")
            if has_tables:
                if warp == 0:
                    _produce_one(block, block.k, False, prof)
                elif warp == 1:
                    _produce_one(block, block.v, False, prof)
                elif warp == 2:
                    _produce_one(block, block.q, True, prof)
                elif config.form.ragged:
                    out, offsets = T.meta_var((call.maps[3].tensor, call.sequences.cu_seqlens))
                    clear_padding(out, offsets, blocks, thread % 32, log_sums)
            elif thread == 0:
                _produce(block, prof)
        else:
            set_registers(_REGISTERS[config.consumers][1])
            prof.role("consumer")
            consumer = _Consumer(block, log_sums, scale, warp - 4, prof)
            consumer.run()

    return prefill
