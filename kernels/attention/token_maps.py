"""Tensors of `[batch, tokens, heads, dim]` as TMA sees them: whole, by sequences, or by pages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm.script import tirx as T

from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.codegen.ir import Buffer, Expr, as_integer
from tirx_prof.kernels.hopper import SharedTiles, TensorMap, when
from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES, on_host, require
from tirx_prof.kernels.hopper.shared import SLAB_COLUMNS
from tirx_prof.kernels.hopper.wgmma import WARP_ROWS, WGMMA_ROWS

_FAR = 1 << 30


class Place(NamedTuple):
    """The first `row` of a tile. The tile needs no row from `end` on, and none before `begin`."""

    batch: Expr
    row: Expr
    head: Expr
    end: Expr = None
    begin: Expr = 0


def match_view(handle: Expr, shape: Sequence[Expr], dtype: str) -> Buffer:
    """A function's tensor parameter, which may have any strides but its last."""
    strides = (*(T.int32() for _ in shape[1:]), 1)
    return T.match_buffer(handle, shape, dtype, strides=strides, align=1)


def view_parameter(name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
    """Add such a tensor to a function's parameters."""
    strides = (*(T.int32() for _ in shape[1:]), 1)
    return T.arg(name, T.Buffer(shape, dtype, strides=strides, align=1))


@T.meta_class
class TokenMap:
    """Copies tiles of `rows` tokens of one head. Create it before `T.device_entry()`.

    A `clipped` map stops at the end of a sequence as it would at the end of the tensor: it loads
    zeros beyond, so that a neighbour's NaN never meets a weight of zero. For that, a copy starts
    as many rows before the end of a very long axis as the sequence has left. A second axis takes
    that distance off again, modulo 2^64, and a third, in units of 16 bytes, leads to the token and
    the head. The map's base stays inside the tensor, as TMA's loads need it to be mapped.
    """

    def __init__(
        self,
        tensor: Buffer,
        rows: Expr,
        clipped: bool,
        columns: int = SLAB_COLUMNS,
        box_rows: int | None = None,
    ) -> None:
        self.tensor, self.rows, self.is_clipped = tensor, rows, clipped
        self.row_axis = 3 if clipped else 1
        if not clipped:
            self.map = TensorMap(tensor, (1, box_rows or rows, 1, columns))
            return
        batch, tokens, heads, dim = tensor.shape
        outer, token, head = (as_integer(it, "int64") for it in tensor.strides[:3])
        unit = T.int64(TMA_ALIGNMENT_BYTES // tensor.dtype.itemsize)
        token = T.Select(tokens == 1, unit, token)  # torch gives such an axis any stride
        steps = [on_host(T.truncdiv(it, unit)) for it in (token, head)]
        self._token_step, self._head_step = (T.Cast("int32", it) for it in steps)
        units = tokens * steps[0] + (heads - 1) * steps[1] + 1
        require(units < 1 << 31, "an entry of the batch, or a page, spans 32 GiB or more")
        shape = (batch, _FAR + 1, T.Cast("int32", units), _FAR, dim)
        strides = (outer, T.int64((1 << 64) // _FAR) - token, unit, token, T.int64(1))
        self._view = T.decl_buffer(shape, tensor.dtype, tensor.data, strides, align=1)
        self.map = TensorMap(self._view, (1, 1, 1, box_rows or rows, columns))

    def at(self, place: Place, column: Expr = 0) -> tuple[Expr, ...]:
        """The coordinates of the box at a place."""
        if not self.is_clipped:
            return place.batch, place.row, place.head, column
        count = T.max(T.min(place.end - place.row, self.rows), 0)
        end = (place.row + count) * self._token_step + place.head * self._head_step
        return place.batch, _FAR, end, _FAR - count, column

    def load(self, ring: Any, tiles: SharedTiles, place: Place) -> None:
        """Fill the tile of a stage that the pipeline's writer has acquired."""
        self.map.load_tile(tiles, ring.stage, self.at(place), ring.expect(tiles.tile_bytes))

    def load_in_warp(self, ring: Any, tiles: SharedTiles, place: Place, lane: Expr) -> None:
        """As `load`, called by a whole warp."""
        with when(lane == 0):
            self.load(ring, tiles, place)


def result_map(tensor: Buffer, clipped: bool) -> TokenMap:
    """The map for a `TileStore`, whose warps each store their part of a warpgroup's rows."""
    return TokenMap(tensor, WGMMA_ROWS, clipped, box_rows=WARP_ROWS)


def address_in(tensor: Buffer, *at: Expr) -> Expr:
    """A pointer to an element of a view. Indexing the buffer would ignore its strides."""
    offset = sum(as_integer(i, "int64") * step for i, step in zip(at, tensor.strides, strict=True))
    start = T.reinterpret("int64", tensor.data)
    return T.reinterpret("handle", start + offset * tensor.dtype.itemsize)


@T.meta_class
class PagedMap(TokenMap):
    """Gathers tiles of `tile_rows` from `[pages, page_size, heads, dim]`, with a whole warp.

    A box is the largest power of two that divides both a page and a tile. A place's rows count
    along the pages that `indices` lists. A box that the tile does not need is filled with zeros,
    and its entry in `indices` is not read.
    """

    def __init__(self, pages: Buffer, tile_rows: int, indices: Buffer) -> None:
        self._page_size, self._indices = pages.shape[1], indices
        either = self._page_size | tile_rows
        super().__init__(pages, either & -either, clipped=True)

    def load_in_warp(self, ring: Any, tiles: SharedTiles, place: Place, lane: Expr) -> None:
        """As `load`, called by a whole warp, whose lanes each look up a page."""
        with when(lane == 0):
            barrier = ring.expect(tiles.tile_bytes)
        T.evaluate(T.cuda.warp_sync())
        self._gather(tiles, ring.stage, place, barrier, lane)

    @T.inline
    def _gather(
        self, tiles: SharedTiles, stage: Expr, place: Place, barrier: Expr, lane: Expr
    ) -> None:
        row = lane * self.rows
        while row < tiles.rows:
            position = place.row + row
            left = T.Select(position + self.rows > place.begin, place.end - position, 0)
            slot = T.truncdiv(position, self._page_size)
            page = T.if_then_else(left > 0, self._indices[slot], 0)
            token = position - slot * self._page_size
            for slab in T.unroll(tiles.columns // SLAB_COLUMNS):
                self.map.load(
                    tiles.pointer(stage, row, slab * SLAB_COLUMNS),
                    self.at(Place(page, token, place.head, token + left), slab * SLAB_COLUMNS),
                    barrier,
                )
            row = row + WARP_THREADS * self.rows


def _clear_lse(lse: Buffer, row: Expr, rows: Expr) -> None:
    if lse is not None:
        with when(lse.shape[0] >= rows):
            T.buffer_store(lse, T.float32("-inf"), [row])


@T.inline
def clear_padding(
    tensor: Buffer, offsets: Buffer, blocks: Expr, lane: Expr, lse: Any = None
) -> None:
    """Write zeros to a ragged tensor's rows that no sequence owns, with one warp of each block."""
    tokens, heads = T.meta_var((tensor.shape[1], tensor.shape[2]))
    first = T.max(T.min(offsets[0], tokens), 0)
    owned = T.max(T.min(offsets[offsets.shape[0] - 1], tokens), first) - first
    index = T.cuda.mov_sreg(32, "ctaid.x")
    while index < (tokens - owned) * heads:
        row = T.Select(index < first * heads, index, index + owned * heads)
        column = lane * 8
        if column < tensor.shape[3]:
            at = T.meta_var((0, T.truncdiv(row, heads), T.truncmod(row, heads), column))
            place = T.meta_var(address_in(tensor, *at))
            T.ptx["st.global.v4.b32"](place, T.uint32(0), T.uint32(0), T.uint32(0), T.uint32(0))
        if lane == 0:
            _clear_lse(lse, row, tokens * heads)
        index = index + blocks
