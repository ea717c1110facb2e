"""Loading one GEMM operand into a ring of shared tiles, with TMA and multicast."""

from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.hopper.checks import Kind, noted, refusal
from tirx_prof.kernels.hopper.shared import SLAB_BYTES, SharedTiles, element_bytes, tile_bound
from tirx_prof.kernels.hopper.threads import when
from tirx_prof.kernels.hopper.tma import TensorMap
from tirx_prof.support.integers import round_up

_RAGGED_HEIGHTS = (8, 32, 64, 128)


@T.meta_class
class TileLoader:
    """Loads `rows` x `depth` tiles of a matrix whose last axis is K, or of a stack of them.

    Create it before `T.device_entry()`, and `allocate` its tiles after. A `transposed` matrix is
    contiguous along its first axis, and so are its tiles. With `sharers`, that many blocks of a
    cluster each load a part for all.

    Rows beyond the matrix keep what they held, because TMA takes several times as long to fill a
    row with zeros as to load it. They reach only results that lie outside the output.

    A `ragged` matrix holds groups of rows, and a tile may start at any row. Its calls take the
    group's `end_row`, and load the shortest of a few boxes that reaches it.
    """

    def __init__(
        self,
        matrix: Buffer,
        rows: int,
        depth: int,
        *,
        transposed: bool = False,
        sharers: int = 1,
        ragged: bool = False,
    ) -> None:
        if ragged and (transposed or sharers > 1):
            raise refusal("a ragged matrix is neither transposed nor shared in a cluster")
        self.transposed, self._sharers, self._is_ragged = transposed, sharers, ragged
        self._dtype, self._extent = str(matrix.dtype), matrix.shape[-2]
        self._slab = slab = SLAB_BYTES // element_bytes(self._dtype)
        self._shape = (depth, round_up(rows, slab)) if transposed else (rows, depth)
        self._part = self._shape[0] // sharers
        self._heights = [self._part]
        if ragged:
            self._heights += [height for height in _RAGGED_HEIGHTS[::-1] if height < rows]
        elif not transposed:  # a second map, whose box is the matrix's last rows
            self._heights.append((self._extent - 1) % self._part + 1)
        stack = [1] * (len(matrix.shape) - 2)
        if transposed and stack:
            shape, strides = ([it[0], it[2], it[1]] for it in (matrix.shape, matrix.strides))
            self._view = T.decl_buffer(shape, self._dtype, matrix.data, strides, align=1)
            matrix = self._view
        self._maps = [
            TensorMap(matrix, (*stack, height, slab), transposed=transposed and not stack)
            for height in self._heights
        ]

    def allocate(self, pool: Any, stages: int) -> None:
        """Allocate `tiles`, one for each stage, from a shared memory pool."""
        self.tiles = SharedTiles(pool, stages, *self._shape, self._dtype)

    def prefetch(self) -> None:
        """Prefetch the tensor maps."""
        for tensor_map in self._maps:
            tensor_map.prefetch()

    def size_bytes(self, row: Expr, end_row: Expr = None) -> Expr:
        """The bytes that all sharers load for the tile at this row; the barrier expects them."""
        rows, columns = self._shape
        inside = T.max(self._extent - row, 0)
        if self.transposed:
            return T.ceildiv(T.min(inside, columns), self._slab) * rows * SLAB_BYTES
        loaded = self._height(end_row - row) if self._is_ragged else T.min(inside, rows)
        return loaded * (columns // self._slab * SLAB_BYTES)

    def load(
        self,
        stage: Expr,
        row: Expr,
        k: Expr,
        barrier: Expr,
        rank: Expr = 0,
        mask: Expr = None,
        *,
        group: Expr = 0,
        end_row: Expr = None,
    ) -> None:
        """Start the copies of the sharer with this `rank`; `mask` has a bit for each sharer.

        `group` chooses the matrix of a stack.
        """
        own, columns = rank * self._part, range(0, self._shape[1], self._slab)

        def copy(source: TensorMap, column: int, at: tuple[Expr, Expr]) -> None:
            target, corner = self.tiles.pointer(stage, own, column), (group, *at)[-source.rank :]
            with noted(Kind.TOUCH, bounds=(tile_bound(self.tiles, stage),)):
                source.load(target, corner, barrier, multicast=self._sharers, mask=mask)

        if self.transposed:
            for column in columns:
                with when(row + column < self._extent):
                    copy(self._maps[0], column, (k + own, row + column))
            return
        left = self._extent - row - own
        fits = [left >= self._part, T.And(left > 0, left < self._part)]
        if self._is_ragged:
            fits = [self._height(end_row - row) == height for height in self._heights]
        for source, condition in zip(self._maps, fits, strict=True):
            with when(condition):
                for column in columns:
                    copy(source, column, (row + own, k + column))

    def _height(self, rows: Expr) -> Expr:
        """The height of the shortest box that has these rows, or of the tallest."""
        chosen = self._heights[0]
        for height in self._heights[1:]:
            chosen = T.Select(rows <= height, height, chosen)
        return chosen
