"""What the host prepares for a GEMM launch, and what the roles of a block share."""

from collections.abc import Sequence
from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.gemm.config import Config
from tirx_prof.kernels.gemm.fused import EpilogueVectors
from tirx_prof.kernels.gemm.split_k import SplitKWorkspace
from tirx_prof.kernels.hopper import (
    ClusterSum,
    Divisor,
    Pipeline,
    TensorMap,
    TileGrid,
    TileLoader,
    TileOrder,
    TileStore,
)
from tirx_prof.kernels.hopper.epilogue import TransposedStore


@T.meta_class
class Params:
    """A launch's tensor maps, tile grid and loop bounds. Create it before `T.device_entry()`.

    `a` and `m` are those of a tile's rows, and `b` and `n` those of its columns, also with `swap`.
    """

    def __init__(
        self, config: Config, matrices: Sequence[Buffer], vectors: EpilogueVectors, clusters: Expr
    ) -> None:
        A, B, C = matrices
        A, B = (B, A) if config.swap else (A, B)
        form, m, n, k = config.form, A.shape[-2], B.shape[-2], A.shape[-1]
        self.config, self.vectors, self.m, self.n = config, vectors, m, n
        self.is_ragged = form.groups == "ragged"
        self.groups = {"groups": B.shape[0]}  # as TileOrder takes them
        if self.is_ragged:
            self.groups = {"ends": T.arg("ends", T.Buffer((B.shape[0],), "int32", align=4))}
        self.a = TileLoader(
            *(A, config.tile_m, config.tile_k),
            transposed=config.transposed[0],
            sharers=config.cluster_n,
            ragged=self.is_ragged,
        )
        self.b = TileLoader(
            B, config.tile_n, config.tile_k, transposed=config.transposed[1], sharers=config.cluster
        )
        self.store = TransposedStore if config.swap else TileStore
        self.c = TensorMap(C, (1, *self.store.box(config.tile_n))[-len(C.shape) :])
        rows = T.ceildiv(m, config.tile_m * config.cluster)
        columns = T.ceildiv(n, config.tile_n * config.cluster_n)
        self.grid = TileGrid(rows, columns, config.band)
        # A split's partial results arrive in the stages, so such a cluster takes just one tile.
        self.clusters = rows * columns if config.split > 1 else clusters
        self.k_steps = T.truncdiv(k - 1, config.tile_k * config.split) + 1
        if config.passes > 1:
            count = T.max(T.truncdiv(clusters, rows * columns), 1)
            self.tiles = Divisor(rows * columns)
            self.workspace = SplitKWorkspace(C, self.c, vectors, count)
            self.clusters = rows * columns * count
            self.k_steps = T.truncdiv(self.k_steps - 1, count) + 1

    def prefetch(self) -> None:
        """Fetch the tensor maps."""
        self.b.prefetch()
        self.a.prefetch()
        if self.config.out_dtype != "float32":
            self.c.prefetch()


@T.meta_class
class Tile:
    """A tile's first `row` and `column`, its `group`, and the `end_row` of that group."""

    def __init__(self, row: Expr, column: Expr, group: Expr, end_row: Expr) -> None:
        self.row, self.column, self.group, self.end_row = row, column, group, end_row


def _variable(value: Expr) -> Expr:
    slot = T.alloc_local((1,), "int32")
    T.buffer_store(slot, value, [0])
    return slot[0]


@T.meta_class
class Block:
    """A block's shared memory and its place in its cluster, whose ranks run down the rows."""

    def __init__(self, params: Params, pool: Any, index: Expr, thread: Expr) -> None:
        config = params.config
        self.params, self.config, self.thread = params, config, thread
        self.k_slice = index % config.split
        if config.passes > 1:  # neighbours take the same slice, and so share lines of L2
            self.k_slice = params.tiles.into(index // config.blocks_per_cluster)
        self._row_rank = index % config.cluster
        self._column_rank = index // config.cluster % config.cluster_n
        params.a.allocate(pool, config.stages)
        params.b.allocate(pool, config.stages)
        if (dtype := config.out_dtype) != "float32":
            self.c = TileStore.allocate(pool, config.consumers, dtype, config.store_buffers)
        if config.split > 1:
            self.cluster_sum = ClusterSum(pool, *config.split_shape, self.k_slice, thread)
        sharing = config.cluster * config.cluster_n
        self.pipeline = Pipeline(
            pool, config.stages, thread, consumers=config.consumers, cluster=sharing
        )

    def order(self) -> TileOrder:
        """A new walk over the block's tiles; one that roles shared would need a low register."""
        config, params, grid = self.config, self.params, self.params.grid
        first = T.cuda.mov_sreg(32, "ctaid.x") // config.blocks_per_cluster
        if config.form.groups:
            work = (params.m, grid.columns, first, params.clusters, config.band)
            return TileOrder(*work, tile_rows=config.tile_m, **params.groups)
        if config.passes > 1:
            first -= self.k_slice * grid.rows * grid.columns
        return grid.order(first, params.clusters)

    def tile(self, order: TileOrder) -> Tile:
        """This block's tile at the order's position. It stays the same when the order advances."""
        config = self.config
        column = (order.column * config.cluster_n + self._column_rank) * config.tile_n
        if config.form.groups:
            return Tile(*map(_variable, (order.first_row, column, order.group, order.end_row)))
        row = (order.row * config.cluster + self._row_rank) * config.tile_m
        return Tile(_variable(row), _variable(column), 0, self.params.m)

    def load_bytes(self, tile: Tile) -> Expr:
        """The bytes that arrive in a stage for each k-tile."""
        a, b = self.params.a, self.params.b
        return a.size_bytes(tile.row, tile.end_row) + b.size_bytes(tile.column)

    def load(self, stage: Expr, tile: Tile, k: Expr, barrier: Expr) -> None:
        """Start this block's share of one k-tile's TMA loads."""
        height, width = self.config.cluster, self.config.cluster_n
        same_column = (1 << height) - 1 << self._column_rank * height
        same_row = sum(1 << rank * height for rank in range(width)) << self._row_rank
        a, b, where = self.params.a, self.params.b, {"group": tile.group, "end_row": tile.end_row}
        b.load(stage, tile.column, k, barrier, self._row_rank, same_column, **where)
        a.load(stage, tile.row, k, barrier, self._column_rank, same_row, **where)
