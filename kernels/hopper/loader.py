"""Loading one GEMM operand into a ring of shared tiles, with TMA and multicast."""

from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.hopper.checks import Kind, noted
from tirx_prof.kernels.hopper.shared import SLAB_BYTES, SharedTiles, element_bytes, tile_bound
from tirx_prof.kernels.hopper.threads import when
from tirx_prof.kernels.hopper.tma import TensorMap
from tirx_prof.support.integers import round_up


@T.meta_class
class TileLoader:
    """Loads `rows` x `depth` tiles of a matrix whose second axis is K.

    Create it before `T.device_entry()`, and `allocate` its tiles after. A `transposed` matrix is
    contiguous along its first axis, and so are its tiles. With `sharers`, that many blocks of a
    cluster each load a part for all.

    Rows beyond the matrix keep what they held, because TMA takes several times as long to fill a
    row with zeros as to load it. They reach only results that lie outside the output.
    """

    def __init__(
        self, matrix: Buffer, rows: int, depth: int, *, transposed: bool = False, sharers: int = 1
    ) -> None:
        self.transposed, self._sharers = transposed, sharers
        self._dtype, self._extent = str(matrix.dtype), matrix.shape[0]
        self._slab = slab = SLAB_BYTES // element_bytes(self._dtype)
        self._shape = (depth, round_up(rows, slab)) if transposed else (rows, depth)
        self._part = self._shape[0] // sharers
        self._maps = [TensorMap(matrix, (self._part, slab), transposed=transposed)]
        if not transposed:  # a second map, whose box is the matrix's last rows
            self._maps.append(TensorMap(matrix, ((self._extent - 1) % self._part + 1, slab)))

    def allocate(self, pool: Any, stages: int) -> None:
        """Allocate `tiles`, one for each stage, from a shared memory pool."""
        self.tiles = SharedTiles(pool, stages, *self._shape, self._dtype)

    def prefetch(self) -> None:
        """Prefetch the tensor maps."""
        for tensor_map in self._maps:
            tensor_map.prefetch()

    def size_bytes(self, row: Expr) -> Expr:
        """The bytes that all sharers load for the tile at this row; the barrier expects them."""
        rows, columns = self._shape
        inside = T.max(self._extent - row, 0)
        if self.transposed:
            return T.ceildiv(T.min(inside, columns), self._slab) * rows * SLAB_BYTES
        return T.min(inside, rows) * (columns // self._slab * SLAB_BYTES)

    def load(
        self, stage: Expr, row: Expr, k: Expr, barrier: Expr, rank: Expr = 0, mask: Expr = None
    ) -> None:
        """Start the copies of the sharer with this `rank`; `mask` has a bit for each sharer."""
        own, columns = rank * self._part, range(0, self._shape[1], self._slab)

        def copy(source: TensorMap, column: int, at: tuple[Expr, Expr]) -> None:
            target = self.tiles.pointer(stage, own, column)
            with noted(Kind.TOUCH, bounds=(tile_bound(self.tiles, stage),)):
                source.load(target, at, barrier, multicast=self._sharers, mask=mask)

        if self.transposed:
            for column in columns:
                with when(row + column < self._extent):
                    copy(self._maps[0], column, (k + own, row + column))
            return
        left = self._extent - row - own
        fits = (left >= self._part, T.And(left > 0, left < self._part))
        for source, condition in zip(self._maps, fits, strict=True):
            with when(condition):
                for column in columns:
                    copy(source, column, (row + own, k + column))
