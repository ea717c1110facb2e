"""The backward pass of prefill, which recomputes the weights P from the log-sum-exps.

A block holds a tile of keys and values, 64 rows for each of two consumers, and streams past them
the queries and output gradients dO of every head in their group. Scores are transposed, so that P
and the score gradients dS feed the MMAs of dV and dK from registers. dQ needs dS the other way
round, so that goes through shared memory, and TMA adds each step's dQ to a float32 tensor.

Those additions come in any order. A deterministic config leaves them out, and gets dQ from a second
kernel of the same code, in which a block holds queries and streams keys: 7 MMAs a step, not 5.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr, IRModule, PrimFunc
from tirx_prof.kernels.attention.backward_arguments import BackwardTensors
from tirx_prof.kernels.attention.query_sums import QuerySums
from tirx_prof.kernels.attention.row_terms import TERMS, make_row_terms
from tirx_prof.kernels.attention.sequences import DENSE, Form, Tiles
from tirx_prof.kernels.attention.token_maps import Place, TokenMap, clear_padding
from tirx_prof.kernels.hopper import (
    Accumulator,
    Pipeline,
    SharedTiles,
    TileStore,
    set_registers,
    wgmma_batch,
    wgmma_wait,
)
from tirx_prof.kernels.hopper.softmax import LOG2_E, keep_columns
from tirx_prof.probes.profiler import CudaProfiler

TILE_ROWS = 128
_CONSUMERS, _STAGES = 2, 2


@dataclass(frozen=True)
class Config:
    """The compile-time choices of the backward pass. `head_dim` is 64 or 128, the tiles' width."""

    dtype: str = "bfloat16"
    head_dim: int = 128
    causal: bool = False
    form: Form = DENSE
    deterministic: bool = False

    @property
    def step_rows(self) -> int:
        """The rows streamed in a step: as many as give each consumer 64 x 64 of dQ."""
        return _CONSUMERS * 64 * 64 // self.head_dim


def choose_config(
    dtype: str, head_dim: int, causal: bool, form: Form, deterministic: bool
) -> Config:
    """The config for a head dimension up to 128."""
    return Config(dtype, 64 if head_dim <= 64 else 128, causal, form, deterministic)


@T.meta_class
class _Side:
    """The shared tiles of K and V, or of Q and dO with their rows' `terms`."""

    def __init__(self, config: Config, pool: Any, maps: list[TokenMap], stages: int) -> None:
        self._maps, self._rows = maps, maps[0].rows
        self.first, self.second = (
            SharedTiles(pool, stages, self._rows, config.head_dim, config.dtype) for _ in range(2)
        )
        self.terms = pool.alloc((stages, self._rows, TERMS), "float32", align=128)

    def load(self, ring: Any, place: Place) -> None:
        first, second, *terms = self._maps
        barrier = ring.expect(2 * self.first.tile_bytes + len(terms) * self._rows * TERMS * 4)
        first.map.load_tile(self.first, ring.stage, first.at(place), barrier)
        second.map.load_tile(self.second, ring.stage, second.at(place), barrier)
        for it in terms:
            it.map.load(self.terms.ptr_to([ring.stage, 0, 0]), it.at(place), barrier)


@T.meta_class
class _Block:
    """The shared memory and pipelines that a block's producer and consumers share."""

    def __init__(
        self,
        config: Config,
        call: BackwardTensors,
        grid: tuple[Expr, Expr],
        pool: Any,
        warp: Expr,
        thread: Expr,
    ) -> None:
        self.config, self.call, self._grid, self.thread = config, call, grid, thread
        self.own, self.other = (
            _Side(config, pool, call.own, 1),
            _Side(config, pool, call.other, _STAGES),
        )
        self.staging = TileStore.allocate(pool, _CONSUMERS, config.dtype, buffers=1)
        self.adds_dq = call.sums is not None
        if call.sums is not None:
            self.dq = QuerySums(
                pool, call.sums, _STAGES, config.step_rows, config.dtype, warp - 4, thread % 32
            )
        self.own_pipeline, self.pipeline = (
            Pipeline(pool, stages, thread, consumers=_CONSUMERS) for stages in (1, _STAGES)
        )
        self._group = T.truncdiv(call.sequences.heads, call.sequences.kv_heads)
        self.heads = self._group if call.of_keys else 1  # that stream past a tile

    def tiles(self) -> Tiles:
        call = self.call
        return Tiles(call.sequences, self._grid, TILE_ROWS, self.config.step_rows, call.of_keys)

    def other_place(self, tiles: Tiles, member: Expr, step: Expr) -> Place:
        if self.call.of_keys:
            return tiles.other_place(step, tiles.head * self._group + member)
        return tiles.other_place(step, T.truncdiv(tiles.head, self._group))


@T.inline
def _produce(block: _Block, prof: CudaProfiler) -> None:
    own, ring = block.own_pipeline.writer(), block.pipeline.writer()
    tiles = block.tiles()
    tiles.start()
    while tiles.valid():
        for member in T.serial(block.heads, unroll=False):
            for step in T.serial(tiles.steps, unroll=False):
                with prof.region("wait empty"):
                    ring.acquire()
                block.other.load(ring, block.other_place(tiles, member, step))
                ring.advance()
                if member == 0 and step == 0:  # a stage is free a step before the tile is
                    with prof.region("wait tile"):
                        own.acquire()
                    block.own.load(own, tiles.own_place())
                    own.advance()
        tiles.advance()


@T.meta_class
class _Consumer:
    """One consumer warpgroup. Its `gradient` is dK or dQ, and beside dK it has `dv`."""

    def __init__(self, block: _Block, scale: Expr, warp: Expr, prof: CudaProfiler) -> None:
        config, self.of_keys = block.config, block.call.of_keys
        self.block, self.dtype, self.scale, self.prof = block, config.dtype, scale, prof
        self.row, self.lane = warp // 4 * 64, block.thread % 32
        self.thread_row = warp * 16 + self.lane // 4
        self.own, self.ring = block.own_pipeline.reader(), block.pipeline.reader()
        self.tiles, self.is_narrow = block.tiles(), block.adds_dq and config.head_dim == 64
        self.p, self.ds = (Accumulator(config.step_rows) for _ in range(2))
        self.packed_p, self.packed_ds = (
            T.alloc_local((config.step_rows // 4,), "uint32") for _ in range(2)
        )
        self.results = [Accumulator(config.head_dim) for _ in block.call.results]
        self.gradient, self.dv = self.results[0], self.results[-1]
        self.stores = [
            TileStore(it.map, block.staging, warp, self.lane, config.head_dim)
            for it in block.call.results
        ]

    @T.inline
    def run(self) -> None:
        tiles = T.meta_var(self.tiles)
        tiles.start()
        while tiles.valid():
            self._clear()
            with self.prof.region("wait tile"):
                self.own.wait()
            for member in T.serial(self.block.heads, unroll=False):
                for step in T.serial(tiles.steps, unroll=False):
                    self._score_gradients((tiles.first_step + step) * tiles.step_rows)
                    place = T.meta_var(self.block.other_place(tiles, member, step))
                    if self.is_narrow:
                        self._accumulate_narrow(place)
                    else:
                        self._accumulate(place)
            self.own.release()
            self.own.advance()
            with self.prof.region("epilogue"):
                self._store()
            tiles.advance()
        self.stores[0].wait()

    @T.inline
    def _score_gradients(self, column: Expr) -> None:
        """P = exp(S - lse), and dS = P * (dP - delta), where dP is the product of dO and V."""
        own, other = T.meta_var((self.block.own, self.block.other))
        stage = T.meta_var(self.ring.stage)
        # Anchored in each step, or ptxas would keep all their descriptors in registers for good.
        first, second = T.meta_var((own.first.anchored(self.row), own.second.anchored(self.row)))
        with self.prof.region("wait full"):
            self.ring.wait()
        with wgmma_batch():
            self.p.multiply(first, 0, other.first, stage, accumulate=False)
        with wgmma_batch():
            self.ds.multiply(second, 0, other.second, stage, accumulate=False)
        with self.prof.region("wait scores"):
            wgmma_wait(1)
            self.p.pin()
        with self.prof.region("softmax"):
            self._mask(column)
            self._with_terms(self.p, 0, self._weight)
        with self.prof.region("wait dP"):
            wgmma_wait()
            self.ds.pin()
        with self.prof.region("dS"):
            self._with_terms(self.ds, 1, operator.sub)
            self.ds.combine(self.p, operator.mul)
            if self.of_keys:
                self.p.pack(self.packed_p, self.dtype)
            self.ds.pack(self.packed_ds, self.dtype)

    @T.inline
    def _accumulate(self, place: Place) -> None:
        """dQ comes last, so that the other consumer has long shared its half of dS."""
        block, stage = T.meta_var((self.block, self.ring.stage))
        with self.prof.region("start gradients"):
            with wgmma_batch():
                if self.of_keys:
                    self.dv.multiply_packed(self.packed_p, block.other.second, stage)
                self.gradient.multiply_packed(self.packed_ds, block.other.first, stage)
            if block.adds_dq:
                block.dq.share(self.packed_ds, stage)
        with self.prof.region("wait gradients"):
            wgmma_wait()
            self._pin()
        if block.adds_dq:
            with self.prof.region("start dQ"):
                block.dq.multiply(block.own.first, stage)
        self.ring.release()
        self.ring.advance()
        if block.adds_dq:
            with self.prof.region("add dQ"):
                wgmma_wait()
                block.dq.add(place, self.scale)

    @T.inline
    def _accumulate_narrow(self, place: Place) -> None:
        """The faster order for a head dimension of 64: dQ is added while dK's MMAs run."""
        block, stage = T.meta_var((self.block, self.ring.stage))
        with self.prof.region("start gradients"):
            block.dq.share(self.packed_ds, stage)
            with wgmma_batch():
                self.dv.multiply_packed(self.packed_p, block.other.second, stage)
            block.dq.multiply(block.own.first, stage)
            with wgmma_batch():
                self.gradient.multiply_packed(self.packed_ds, block.other.first, stage)
        with self.prof.region("add dQ"):
            wgmma_wait(1)
            block.dq.add(place, self.scale)
        with self.prof.region("wait gradients"):
            wgmma_wait()
            self._pin()
        self.ring.release()
        self.ring.advance()

    @T.inline
    def _mask(self, column: Expr) -> None:
        """Rows past the sequence's end are masked too: their keys are zeros, but not their P."""
        tiles = T.meta_var(self.tiles)
        first, row = T.meta_var((tiles.first_row + self.row, tiles.first_row + self.thread_row))
        if column + tiles.step_rows > tiles.end_visible(first) or first + 64 > tiles.own.length:
            upper = T.Select(row < tiles.own.length, tiles.end_visible(row) - column, 0)
            lower = T.Select(row + 8 < tiles.own.length, tiles.end_visible(row + 8) - column, 0)
            keep_columns(self.p, operator.lt, upper, lower, self.lane)
        if tiles.has_lower_edge:  # noqa: SIM102
            if column < tiles.first_visible(first + 63):
                edge = tiles.first_visible(row) - column
                keep_columns(self.p, operator.ge, edge, edge + 8, self.lane)

    def _weight(self, score: Expr, log2_sum: Expr) -> Expr:
        return T.exp2(score * (self.scale * T.float32(LOG2_E)) - log2_sum)

    def _with_terms(
        self, it: Accumulator, term: int, combine: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Combine each element with a term of its query, which is its column or its row."""
        for index in range(it.count):
            if self.of_keys:
                column = it.position(index, self.block.thread)[1]
                value = self.block.other.terms[self.ring.stage, column, term]
            else:
                value = self.block.own.terms[0, self.thread_row + index // 2 % 2 * 8, term]
            T.buffer_store(it.registers, combine(it.registers[index], value), [index])

    def _clear(self) -> None:
        for it in self.results:
            it.fill(0)

    def _pin(self) -> None:
        for it in self.results:
            it.pin()

    def _store(self) -> None:
        targets = self.block.call.results
        self.gradient.apply(lambda it: it * self.scale)
        for result, store, target in zip(self.results, self.stores, targets, strict=True):
            store.send(result, target.at(self.tiles.own_place(self.row)), target.row_axis)


def _clear_paddings(call: BackwardTensors, blocks: Expr, lane: Expr) -> None:
    offsets: Buffer = call.sequences.key_bounds if call.of_keys else call.sequences.cu_seqlens
    for result in call.results:
        clear_padding(result.tensor, offsets, blocks, lane)


def _make_pass(config: Config, of_keys: bool, profiler: Callable[[], Any]) -> PrimFunc:
    warps = 4 * (1 + _CONSUMERS)

    @T.prim_func
    def gradients(scale: T.float32, blocks: T.int32, unit_tiles: T.int32) -> None:
        call = BackwardTensors(config, of_keys, TILE_ROWS)
        prof = profiler()

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        T.cta_id([blocks])
        warp = T.warp_id([warps])
        thread = T.thread_id([32 * warps])
        pool = T.SMEMPool()
        block = _Block(config, call, (blocks, unit_tiles), pool, warp, thread)
        pool.commit()
        block.pipeline.publish()

        if warp < 4:
            set_registers(40)
            prof.role("producer")
            if thread == 0:
                _produce(block, prof)
            if config.form.ragged:  # noqa: SIM102
                if warp == 3:
                    _clear_paddings(call, blocks, thread % 32)
        else:
            set_registers(232)
            prof.role("consumer")
            consumer = _Consumer(block, scale, warp - 4, prof)
            consumer.run()

    return gradients


def make_kernel(config: Config, profiler: Callable[[], Any] = CudaProfiler) -> IRModule:
    """The functions "row_terms", "key_gradients" and, if deterministic, "query_gradients".

    `api.prepare_backward` gives their arguments.
    """
    functions = {
        "row_terms": make_row_terms(config.dtype, config.head_dim),
        "key_gradients": _make_pass(config, True, profiler),
    }
    if config.deterministic:
        functions["query_gradients"] = _make_pass(config, False, profiler)
    return tvm.IRModule(
        {name: it.with_attr("global_symbol", name) for name, it in functions.items()}
    )
