"""Tiles in shared memory, in the one layout that TMA writes and wgmma reads."""

import copy
from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr, as_integer
from tirx_prof.kernels.hopper.checks import Bound, refusal, require_uncommitted
from tirx_prof.kernels.hopper.threads import held

ELEMENT_BYTES = 2
SWIZZLE_128B = 3  # TVM's and the driver's number for it
SLAB_COLUMNS = 128 // ELEMENT_BYTES
SLAB_BYTES = 128
FP8 = "float8_e4m3fn"
_SWIZZLE_ROWS = 8
_UNIT_BYTES = 16  # what the swizzle moves as a whole, and what descriptors count in


def element_bytes(dtype: str) -> int:
    """The bytes of one element; raises for a type that tiles cannot hold."""
    if dtype not in ("bfloat16", "float16", FP8):
        raise refusal(f"shared tiles hold bfloat16, float16 or {FP8}, not {dtype}")
    return 1 if dtype == FP8 else ELEMENT_BYTES


@T.meta_class
class SharedTiles:
    """`count` shared tiles, each made of slabs: 128 swizzled bytes, or 64 16-bit columns, wide."""

    def __init__(self, pool: Any, count: int, rows: int, columns: int, dtype: str) -> None:
        size = element_bytes(dtype)
        self.slab_columns, self._unit = SLAB_BYTES // size, _UNIT_BYTES // size
        if rows % _SWIZZLE_ROWS or columns % self.slab_columns:
            raise refusal(
                f"a {rows}x{columns} tile is not made of {_SWIZZLE_ROWS}x{self.slab_columns} "
                f"parts; its rows are a multiple of {_SWIZZLE_ROWS}, and its columns of "
                f"{self.slab_columns}"
            )
        self.count, self.rows, self.columns, self.dtype = count, rows, columns, dtype
        self.tile_bytes = rows * columns * size
        stored = "uint8" if dtype == FP8 else dtype  # which needs no header
        self.buffer = pool.alloc((count * rows * columns,), stored, align=1024)
        require_uncommitted(pool)
        self._anchor: Expr | None = None

    def anchored(self, row: Expr = 0, column: Expr = 0) -> "SharedTiles":
        """The same tiles, with descriptors relative to this corner that cost one addition."""
        tiles = copy.copy(self)
        tiles._anchor = held(T.Cast("uint32", self.descriptor(0, row, column)))
        return tiles

    def pointer(self, tile: Expr, row: Expr = 0, column: Expr = 0) -> Expr:
        """The address of a TMA box: its row is a multiple of 8, and its column starts a slab."""
        return self.buffer.ptr_to([self._offset(tile, row, column)])

    def swizzled_pointer(self, tile: Expr, row: Expr, column: Expr) -> Expr:
        """The swizzled address of the aligned 16 bytes that start at this row and column."""
        unit = (column % self.slab_columns // self._unit) ^ (row % _SWIZZLE_ROWS)
        slab = column // self.slab_columns * self.slab_columns
        return self.buffer.ptr_to([self._offset(tile, row, slab) + unit * self._unit])

    def descriptor(self, tile: Expr, row: Expr = 0, column: Expr = 0) -> Expr:
        """The wgmma matrix descriptor of an operand at a multiple of 8 rows and of 16 bytes."""
        base = T.alloc_local((1,), "uint64")
        to_next_slab = self.rows * SLAB_BYTES // _UNIT_BYTES
        to_next_rows = _SWIZZLE_ROWS * SLAB_BYTES // _UNIT_BYTES
        T.evaluate(
            T.cuda.wgmma.encode_matrix_descriptor(
                T.address_of(base[0]), self.pointer(0), to_next_slab, to_next_rows, SWIZZLE_128B
            )
        )
        # The address is in the low bits and cannot carry, so one 32-bit add moves it.
        units = as_integer(self._offset(tile, row, column) // self._unit, "uint32")
        low = (T.Cast("uint32", base[0]) if self._anchor is None else self._anchor) + units
        return (base[0] >> T.uint64(32) << T.uint64(32)) | T.Cast("uint64", low)

    def _offset(self, tile: Expr, row: Expr, column: Expr) -> Expr:
        width = self.slab_columns
        slab = tile * (self.columns // width) + column // width
        return (slab * self.rows + row) * width + column % width


def tile_bound(tiles: SharedTiles, tile: Expr) -> Bound:
    """The check that an index names one of the tiles."""
    message = (
        f"the index of this tile reaches {{}}, but there are {tiles.count} such tiles; allocate "
        "one for each stage of the pipeline"
    )
    return Bound(tile, tiles.count, message)


def is_anchored(tiles: SharedTiles) -> bool:
    """Whether descriptors count from a corner that the author chose."""
    return tiles._anchor is not None
