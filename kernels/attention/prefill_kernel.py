"""Prefill: persistent blocks, a TMA producer, and consumers that ping-pong on the tensor cores.

In each step a consumer issues two MMAs, for this key block's scores and the last one's output, and
does the softmax while they and the other consumers' run. The steps go on across the end of a tile.
Keys are visited from the last visible block down, so only a tile's first steps need a mask.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr, PrimFunc
from tirx_prof.kernels.addresses import buffer_at
from tirx_prof.kernels.attention.prefill_arguments import PrefillTensors
from tirx_prof.kernels.hopper import (
    Accumulator,
    OnlineSoftmax,
    Pipeline,
    SharedTiles,
    TensorMap,
    TileOrder,
    TileStore,
    Turns,
    persistent_blocks,
    set_registers,
    wgmma_batch,
    wgmma_wait,
)
from tirx_prof.probes.profiler import CudaProfiler
from tirx_prof.support.integers import ceil_div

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

    @property
    def tile_queries(self) -> int:
        """The queries in a tile: 64 for each consumer."""
        return 64 * self.consumers

    def launch(self, heads: int, queries: int, sm_count: int) -> tuple[int, int]:
        """The grid's blocks, and the tiles in a unit of work. `heads` are the whole batch's."""
        tiles = ceil_div(queries, self.tile_queries)
        unit_tiles = 2 if self.causal and heads > 1 and heads * tiles > sm_count else 1
        return persistent_blocks(ceil_div(heads, unit_tiles) * tiles, sm_count), unit_tiles


def choose_config(dtype: str, head_dim: int, causal: bool) -> Config:
    """The prefill config for a type, a head dimension and a mask."""
    if head_dim <= 64:  # softmax takes longer than the MMAs, so a third consumer fills the gap
        return Config(dtype, 64, causal, consumers=3, stages=3, defer=False)
    return Config(dtype, max(head_dim, 128), causal)


@dataclass(frozen=True)
class _Sizes:
    batch: Expr
    queries: Expr
    keys: Expr
    heads: Expr
    kv_heads: Expr
    blocks: Expr
    unit_tiles: Expr


@T.meta_class
class _Tiles:
    """A block's tiles of queries, with the keys that each sees.

    The tiles of one head run at the same time, and share its keys in L2. Causal tiles differ in
    length, so they come in units of two: a long one of one head, and a short one of the next.
    """

    def __init__(self, config: Config, sizes: _Sizes) -> None:
        self._config, self._sizes = config, sizes
        self.first_query, self.key_blocks = T.local_scalar("int32"), T.local_scalar("int32")

    def start(self) -> None:
        sizes = self._sizes
        self._order = TileOrder(
            *(sizes.queries, sizes.heads, T.cuda.mov_sreg(32, "ctaid.x"), sizes.blocks),
            band=None,
            tile_rows=self._config.tile_queries,
            groups=sizes.batch,
            unit_tiles=sizes.unit_tiles,
        )
        self.batch, self.head = self._order.group, self._order.column
        self._count_keys()

    def valid(self) -> Expr:
        return self._order.valid()

    def advance(self) -> None:
        self._order.advance()
        self._count_keys()

    def visible_keys(self, query: Expr) -> Expr:
        """How many keys a query sees. The causal mask is aligned to the last key."""
        keys = self._sizes.keys
        return T.min(keys, query + 1 + keys - self._sizes.queries) if self._config.causal else keys

    @T.inline
    def _count_keys(self) -> None:
        config = T.meta_var(self._config)
        self.first_query = self._order.first_row
        visible = self.visible_keys(self.first_query + config.tile_queries - 1)
        # A tile that sees no key still takes one step, which writes its zeros.
        self.key_blocks = T.truncdiv(T.max(visible, 1) + config.tile_keys - 1, config.tile_keys)


@T.meta_class
class _Operand:
    """The shared tiles, tensor map and pipeline of one of Q, K and V."""

    def __init__(self, config: Config, pool: Any, stages: int, rows: int) -> None:
        self.stages = stages
        self.tiles = SharedTiles(pool, stages, rows, config.head_dim, config.dtype)

    def connect(self, source: TensorMap, pipeline: Pipeline) -> None:
        self.source, self.pipeline = source, pipeline

    @T.inline
    def load(self, ring: Any, at: tuple[Expr, ...], prof: CudaProfiler) -> None:
        with prof.region("wait empty"):
            ring.acquire()
        self.source.load_tile(self.tiles, ring.stage, at, ring.expect(self.tiles.tile_bytes))
        ring.advance()


@T.meta_class
class _Block:
    """The shared memory and pipelines that a block's producer and consumers share."""

    def __init__(
        self, config: Config, sizes: _Sizes, pool: Any, maps: list[TensorMap], thread: Expr
    ) -> None:
        self.config, self.sizes, self.thread = config, sizes, thread
        self.q = _Operand(config, pool, 2, config.tile_queries)
        self.k = _Operand(config, pool, config.stages, config.tile_keys)
        self.v = _Operand(config, pool, config.stages, config.tile_keys)
        self.o = TileStore.allocate(pool, config.consumers, config.dtype)
        for operand, source in zip((self.q, self.k, self.v), maps, strict=True):
            operand.connect(
                source, Pipeline(pool, operand.stages, thread, consumers=config.consumers)
            )


@T.inline
def _produce(block: _Block, prof: CudaProfiler) -> None:
    config, sizes = T.meta_var(block.config), T.meta_var(block.sizes)
    q_ring, k_ring = block.q.pipeline.writer(), block.k.pipeline.writer()
    v_ring = block.v.pipeline.writer()
    tiles = _Tiles(config, sizes)
    tiles.start()
    # Values are a step behind keys, as the consumers need them.
    v_batch, v_key, v_head = 0, -1, 0
    while tiles.valid():
        kv_head = T.truncdiv(tiles.head, T.truncdiv(sizes.heads, sizes.kv_heads))
        for step in T.serial(tiles.key_blocks, unroll=False):
            key = (tiles.key_blocks - 1 - step) * config.tile_keys
            if step == 0:
                block.q.load(q_ring, (tiles.batch, tiles.first_query, tiles.head, 0), prof)
            block.k.load(k_ring, (tiles.batch, key, kv_head, 0), prof)
            if v_key >= 0:
                block.v.load(v_ring, (v_batch, v_key, v_head, 0), prof)
            v_batch = tiles.batch
            v_key = key
            v_head = kv_head
        tiles.advance()
    block.v.load(v_ring, (v_batch, v_key, v_head, 0), prof)


@T.meta_class
class _Consumer:
    """One consumer warpgroup, which computes 64 queries of each of the block's tiles."""

    def __init__(
        self, block: _Block, o_map: TensorMap, lse: Any, scale: Expr, warp: Expr, prof: CudaProfiler
    ) -> None:
        config, lane = block.config, block.thread % 32
        self.block, self.config, self.lse, self.prof = block, config, lse, prof
        self.row, self.lane = warp // 4 * 64, lane
        self.thread_row = warp * 16 + lane // 4
        self.q, self.k, self.v = (s.pipeline.reader() for s in (block.q, block.k, block.v))
        self.tiles = _Tiles(config, block.sizes)
        self.ping_pong = Turns(warp // 4, config.consumers)
        self.scores, self.output = Accumulator(config.tile_keys), Accumulator(config.head_dim)
        self.weights = T.alloc_local((config.tile_keys // 4,), "uint32")
        self.softmax = OnlineSoftmax(self.scores, scale, lane)
        self.store = TileStore(o_map, block.o, warp, lane, config.head_dim)
        self.done = T.alloc_local((3,), "int32")  # batch, first query and head of `output`

    @T.inline
    def run(self) -> None:
        tiles, prof = T.meta_var(self.tiles), T.meta_var(self.prof)
        tiles.start()
        self._issue_mmas(new_tile=True, with_output=False)
        self._softmax(0, pending=0, new_tile=True)
        self.scores.pack(self.weights, self.config.dtype)
        has_output = False
        while T.bool(True):
            for step in T.serial(1, tiles.key_blocks, unroll=False):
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
            has_output = tiles.key_blocks > 1
            self.done[0] = tiles.batch
            self.done[1] = tiles.first_query
            self.done[2] = tiles.head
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
        self.ping_pong.finish()
        self.store.finish()

    @T.inline
    def _issue_mmas(self, new_tile: bool, with_output: bool, accumulate: Expr = True) -> None:
        with self.prof.region("wait keys"):
            if new_tile:
                self.q.wait()
            self.k.wait()
        with self.prof.region("wait turn"):
            self.ping_pong.wait()
        with self.prof.region("start products"):
            with wgmma_batch():
                self.scores.multiply(
                    self.block.q.tiles,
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
            if step == tiles.key_blocks - 1:
                self.q.release()
            if new_tile:
                self.softmax.reset()
            key = (tiles.key_blocks - 1 - step) * self.config.tile_keys
            if new_tile or self.config.causal:  # noqa: SIM102
                if key + self.config.tile_keys > tiles.visible_keys(tiles.first_query + self.row):
                    query = tiles.first_query + self.thread_row
                    self.softmax.mask(
                        tiles.visible_keys(query) - key, tiles.visible_keys(query + 8) - key
                    )
            self.softmax.update()
            self.softmax.complete()

    @T.inline
    def _await_output(self) -> None:
        with self.prof.region("wait output"):
            wgmma_wait()
            self.output.pin()
        self.v.release()
        self.v.advance()

    @T.inline
    def _finish_rows(self) -> None:
        sizes = T.meta_var(self.block.sizes)
        self.store.flush()
        self.softmax.finish()
        for half in T.unroll(2):
            query = self.done[1] + self.thread_row + 8 * half
            if self.lse.shape[0] >= sizes.batch * sizes.queries * sizes.heads:  # noqa: SIM102
                if self.lane % 4 == 0 and query < sizes.queries:
                    index = (self.done[0] * sizes.queries + query) * sizes.heads + self.done[2]
                    self.lse[index] = self.softmax.log2_sums[half] * math.log(2)

    @T.inline
    def _store_output(self) -> None:
        with self.prof.region("epilogue"):
            self.output.scale_rows(self.softmax.normalizers)
            self.store.take(
                self.output, (self.done[0], self.done[1] + self.row, self.done[2], 0), row_axis=1
            )
            if not self.config.defer:
                self.store.flush()


def make_kernel(config: Config, profiler: Callable[[], Any] = CudaProfiler) -> PrimFunc:
    """The prefill kernel; `api.prepare_prefill` gives its arguments.

    It writes the log-sum-exps only if `rows` has a place for each.
    """
    warps = 4 * (1 + config.consumers)
    box_rows = config.tile_queries, config.tile_keys, config.tile_keys, TileStore.BOX[0]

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
        call = PrefillTensors((q, k, v, o), box_rows, config.dtype, config.head_dim)
        q_map, k_map, v_map, o_map = T.meta_var(call.maps)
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
        sizes = T.meta_var(
            _Sizes(
                call.batch, call.queries, call.keys, call.heads, call.kv_heads, blocks, unit_tiles
            )
        )
        block = _Block(config, sizes, pool, [q_map, k_map, v_map], thread)
        pool.commit()
        block.q.pipeline.publish()

        if warp < 4:
            set_registers(_REGISTERS[config.consumers][0])
            prof.role("producer")
            if thread == 0:
                _produce(block, prof)
        else:
            set_registers(_REGISTERS[config.consumers][1])
            prof.role("consumer")
            consumer = _Consumer(block, o_map, log_sums, scale, warp - 4, prof)
            consumer.run()

    return prefill
