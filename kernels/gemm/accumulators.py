"""A GEMM consumer's accumulators: the MMAs into them, and their epilogue."""

from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr
from tirx_prof.kernels.gemm.block_scales import BlockScales
from tirx_prof.kernels.gemm.fused import FusedEpilogue
from tirx_prof.kernels.gemm.params import Block, Tile
from tirx_prof.kernels.hopper import (
    Accumulator,
    TileOrder,
    held,
    wgmma_batch,
    wgmma_wait,
    when,
)
from tirx_prof.kernels.hopper.epilogue import store_float32
from tirx_prof.kernels.hopper.wgmma import WARP_ROWS, WGMMA_ROWS


@T.meta_class
class TileAccumulators:
    """One or two accumulators, for a warpgroup's 64 or 128 rows of each tile."""

    def __init__(self, block: Block, warp: Expr) -> None:
        config, count = block.config, block.config.accumulators
        self._block, self._params, self.config = block, block.params, config
        self._warp, self._lane = warp, block.thread % 32
        self._all = [Accumulator(config.tile_n) for _ in range(count)]
        self._rows = [(warp // 4 * count + index) * WGMMA_ROWS for index in range(count)]
        if config.promotes:
            self._partial = Accumulator(config.tile_n)
        if config.form.block_scales:
            self.scales = BlockScales(block, list(map(self._warp_row, range(count))), self._lane)
        if config.out_dtype != "float32":
            self.store = block.params.store(
                block.params.c, block.c, warp, self._lane, config.tile_n
            )

    def anchor(self) -> None:
        """Compute the operands' base descriptors; call it before the first MMA."""
        a, first = self._params.a, self._rows[0]
        self._a = a.tiles.anchored(0, first) if a.transposed else a.tiles.anchored(first)
        self._b = self._params.b.tiles.anchored()

    def look_ahead(self, order: TileOrder) -> None:
        """Start loading the block scales, if any, of the tile that comes next."""
        if self.config.form.block_scales:
            with when(order.valid()):
                self.scales.start(self._block.tile(order))

    def meets_output(self, tile: Tile) -> Expr:
        """Whether any of the warpgroup's part of the tile lies within C and within its group."""
        inside = T.And(tile.row + self._rows[0] < tile.end_row, tile.column < self._params.n)
        return held(T.Cast("int32", inside))

    def multiply(self, stage: Expr, accumulate: Expr) -> None:
        """Issue one k-tile's MMAs, as one wgmma group."""
        with wgmma_batch():
            for index, into in enumerate(self._all):
                self._start(into, index, stage, accumulate)

    def clear(self) -> None:
        """Zero the accumulators, before the first `promote` of a tile."""
        for into in self._all:
            into.fill(0)

    def promote(self, ring: Any, step: Expr) -> None:
        """Multiply one k-tile on its own, release its stage, and add the result in float32."""
        is_scaled = self.config.form.block_scales
        for index, into in enumerate(self._all):
            with wgmma_batch():
                self._start(self._partial, index, ring.stage, False)
            if is_scaled:
                self.scales.share(index, step)
            wgmma_wait()
            self._partial.pin()
            if into is self._all[-1]:
                ring.release()
            (self.scales.add if is_scaled else Accumulator.add)(into, self._partial)

    def pin(self) -> None:
        """Keep reads of the accumulators after the wait for the last MMAs."""
        for into in self._all:
            into.pin()

    def fetch(self, tile: Tile) -> FusedEpilogue:
        """Start loading the scales and the bias that `write` needs."""
        rows = [tile.row + self._warp_row(index) for index in range(len(self._all))]
        vectors, columns = self._params.vectors, self.config.tile_n
        return FusedEpilogue(vectors, rows, tile.column, columns, self._lane, tile.group)

    def write(self, fused: FusedEpilogue, tile: Tile, has_next: Expr) -> None:
        """Store the tile, or defer that to the next tile's main loop."""
        config, mine = self.config, tile.column < self._params.n
        if config.split > 1:
            self._block.cluster_sum.add(self._all, self._warp, self._lane, self._has_rows(tile, 0))
            mine = self._block.cluster_sum.owns(self._warp)
        for index, accumulator in enumerate(self._all):
            with when(T.And(mine, self._has_rows(tile, index))):
                if config.passes > 1:
                    own = tile.row + self._warp_row(index)
                    self._params.workspace.store_partial(
                        accumulator, self._block.k_slice, own, tile.column, self._lane
                    )
                else:
                    fused.apply(index, accumulator)
                    self._store(index, tile, has_next)

    def _store(self, index: int, tile: Tile, has_next: Expr) -> None:
        accumulator, target = self._all[index], self._params.c
        is_wide = self.config.out_dtype == "float32"
        row = tile.row + (self._warp_row(index) if is_wide else self._rows[index])
        at = (tile.group, row, tile.column)[-target.rank :]
        end_row = tile.end_row if self._params.is_ragged else None
        at, row_axis = (at[::-1], -1) if self.config.swap else (at, -2)
        if is_wide:
            store_float32(accumulator, target, at, tile.end_row, self._lane)
        elif self.config.defers_stores:
            with T.If(has_next):
                with T.Then():
                    self.store.take(accumulator, at, row_axis, end_row)
                with T.Else():
                    self.store.send(accumulator, at, row_axis, end_row)
        else:
            self.store.send(accumulator, at, row_axis, end_row)

    def _start(self, into: Accumulator, index: int, stage: Expr, accumulate: Expr) -> None:
        # Under a tile of fewer than 64 rows, wgmma reads what follows it, into unused rows.
        into.multiply(
            *(self._a, stage, self._b, stage),
            a_row=index * WGMMA_ROWS,
            accumulate=accumulate,
            a_transposed=self._params.a.transposed,
            b_transposed=self._params.b.transposed,
        )

    def _warp_row(self, index: int) -> Expr:
        return self._rows[index] + self._warp % 4 * WARP_ROWS

    def _has_rows(self, tile: Tile, index: int) -> Expr:
        own = self._warp_row(index)
        inside = tile.row + own < tile.end_row
        return T.And(inside, own < self.config.tile_m) if self.config.tile_m < 64 else inside
