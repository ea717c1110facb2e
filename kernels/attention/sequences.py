"""Where each sequence's queries and keys lie, which of them meet, and a block's walk over them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.attention.token_maps import Place
from tirx_prof.kernels.hopper import TileOrder, persistent_blocks
from tirx_prof.kernels.hopper.host import require
from tirx_prof.kernels.hopper.wgmma import WGMMA_ROWS
from tirx_prof.support.integers import ceil_div


@dataclass(frozen=True)
class Form:
    """What a prefill has besides dense tensors. Each form is a build of its own.

    `ragged` queries are packed along one axis, with `cu_seqlens`. "bounded" keys have a table of
    their starts and ends: `cu_seqlens_k` if the queries are ragged, and `key_range` if not.
    """

    ragged: bool = False
    keys: Literal["dense", "bounded", "paged"] = "dense"
    window: bool = False
    softcap: bool = False


DENSE = Form()


class Span(NamedTuple):
    """A sequence's queries or keys: `length` tokens from `start`, in one entry of the batch."""

    batch: Expr
    start: Expr
    length: Expr


def grid_for(
    heads: int, tokens: int, tile_rows: int, causal: bool, sm_count: int, sequences: int = 1
) -> tuple[int, int]:
    """The blocks for a `Tiles` walk, and the tiles in a unit of work.

    `heads` are those of the whole batch, and `tokens` are those of that many ragged `sequences`.
    """
    tiles = ceil_div(tokens, tile_rows)
    unit_tiles = 2 if causal and heads > 1 and heads * tiles > sm_count else 1
    units = ceil_div(heads, unit_tiles) * (tiles + sequences - 1)
    blocks = min(units, sm_count) if sequences > 1 else persistent_blocks(units, sm_count)
    return blocks, unit_tiles


@T.meta_class
class Sequences:
    """Adds a form's tables and then its window to a function's parameters, and reads them.

    Every bound is clamped, so no table leads outside a tensor.
    """

    def __init__(self, form: Form, causal: bool, q: Buffer, k: Buffer) -> None:
        self.form, self.causal = form, causal
        self.batch, self.queries, self.heads, _ = q.shape
        _, self.keys, self.kv_heads, _ = k.shape
        offsets = T.int32() if form.ragged else self.batch + 1
        self.cu_seqlens: Any = table_parameter("cu_seqlens", offsets) if form.ragged else None
        self.key_bounds = None
        if form.keys != "dense":
            is_range = form.keys == "bounded" and not form.ragged
            self.key_bounds = table_parameter(
                "key_bounds", *((self.batch, 2) if is_range else (offsets,))
            )
        if form.keys == "paged":
            self.indices = table_parameter("indices", T.int32())
            self._last_page_len = table_parameter("last_page_len", offsets - 1)
        self.window = T.arg("window", T.int32()) if form.window else None
        if form.ragged:
            require(self.batch == 1, "ragged tensors have one entry in their batch")

    def queries_of(self, index: Expr) -> Span:
        """The queries of a sequence."""
        if not self.form.ragged:
            return Span(index, 0, self.queries)
        return Span(0, *_clamped(self.cu_seqlens[index], self.cu_seqlens[index + 1], self.queries))

    def keys_of(self, index: Expr) -> Span:
        """The keys of a sequence."""
        bounds = self.key_bounds
        if bounds is None:
            return Span(index, 0, self.keys)
        if self.form.keys == "paged":
            return paged_span(bounds, self.indices, self._last_page_len, self.keys, index)
        if self.form.ragged:
            return Span(0, *_clamped(bounds[index], bounds[index + 1], self.keys))
        return Span(index, *_clamped(bounds[index, 0], bounds[index, 1], self.keys))


@T.meta_class
class Tiles:
    """A block's tiles of queries, or of keys, and the `steps` over the other side that each takes.

    The tiles of one head run at the same time, and share the other side in L2. Causal tiles differ
    in length, so they come in units of two: a long one of one head, and a short one of the next.

    Rows count from the start of the sequence. The tile begins at `first_row` of the span `own`, and
    meets the rows of `other` in `steps` of `step_rows`, from the step `first_step` on. Tiles
    `from_end` are shifted back by the whole warpgroups' rows that the last would have to spare, so
    the first begins before the sequence.
    """

    def __init__(
        self,
        sequences: Sequences,
        grid: tuple[Expr, Expr],
        tile_rows: int,
        step_rows: int,
        of_keys: bool = False,
        from_end: bool = False,
    ) -> None:
        self._from_end = from_end
        self._sequences, self._grid, self._of_keys = sequences, grid, of_keys
        self.tile_rows, self.step_rows = tile_rows, step_rows
        self.has_lower_edge = sequences.causal if of_keys else sequences.form.window
        self.first_row, self.steps = T.local_scalar("int32"), T.local_scalar("int32")
        self.first_step = T.local_scalar("int32") if self.has_lower_edge else 0

    def start(self) -> None:
        """Go to the block's first tile. A ragged batch may leave it none."""
        it, (blocks, unit_tiles) = self._sequences, self._grid
        rows, heads, offsets, own, other = (
            (it.keys, it.kv_heads, it.key_bounds, it.keys_of, it.queries_of)
            if self._of_keys
            else (it.queries, it.heads, it.cu_seqlens, it.queries_of, it.keys_of)
        )
        groups: dict[str, Any] = {"offsets": offsets} if it.form.ragged else {"groups": it.batch}
        order = self._order = TileOrder(
            *(rows, heads, T.cuda.mov_sreg(32, "ctaid.x"), blocks),
            band=None,
            tile_rows=self.tile_rows,
            unit_tiles=unit_tiles,
            **groups,
        )
        self.head, self._kept = order.column, list[tuple[Buffer, Span]]()
        self.own = self._span(own, self._of_keys)
        self.other = self._span(other, not self._of_keys)
        if self._of_keys and it.causal and it.form.keys == "bounded" and not it.form.ragged:
            blind = T.max(it.queries - self.own.length, 0)  # left padding, which may hold NaN
            self.other = Span(self.other.batch, blind, it.queries - blind)
        self._enter()

    def valid(self) -> Expr:
        """Whether there is a tile at this position."""
        return self._order.valid()

    def advance(self) -> None:
        """Go to the block's next tile."""
        self._order.advance()
        self._enter()

    def first_visible(self, row: Expr) -> Expr:
        """The first row of the other side that a row meets; it may be negative."""
        if not self.has_lower_edge:
            return 0
        diagonal = row + self.other.length - self.own.length
        return diagonal if self._of_keys else diagonal + 1 - self._sequences.window

    def end_visible(self, row: Expr) -> Expr:
        """The end of the rows that a row meets. A causal mask is aligned to the last key."""
        it, length = self._sequences, self.other.length
        reach = it.window if self._of_keys else 1 if it.causal else None
        return length if reach is None else T.min(length, row + reach + length - self.own.length)

    def own_place(self, row: Expr = 0) -> Place:
        """Where a row of the tile lies in its tensor."""
        batch, start, length = self.own
        return Place(batch, start + self.first_row + row, self.head, start + length)

    def other_place(self, step: Expr, head: Expr) -> Place:
        """Where the rows of one of the tile's steps lie in their tensor."""
        batch, start, length = self.other
        row = start + (self.first_step + step) * self.step_rows
        return Place(batch, row, head, start + length, start + self.first_visible(self.first_row))

    def _span(self, find: Callable[[Expr], Span], is_keys: bool) -> Span:
        """A side of the tile's sequence. What it takes from a table is read once for each tile."""
        form, order = self._sequences.form, self._order
        if form.ragged and is_keys == self._of_keys:
            return Span(0, order.start_row, order.end_row - order.start_row)
        span = find(order.group)
        if not (form.keys != "dense" if is_keys else form.ragged):
            return span
        kept = T.alloc_local((2,), "int32")
        self._kept.append((kept, span))
        return Span(span.batch, kept[0], kept[1])

    def _enter(self) -> None:
        if not self._kept:
            self._count_steps()
            return
        with T.If(self.valid()), T.Then():
            for kept, span in self._kept:
                T.buffer_store(kept, span.start, [0])
                T.buffer_store(kept, span.length, [1])
            self._count_steps()

    @T.inline
    def _count_steps(self) -> None:
        self.first_row = self._order.row * self.tile_rows
        if self._from_end:
            spare = self.tile_rows - 1 - T.truncmod(self.own.length - 1, self.tile_rows)
            self.first_row = self.first_row - spare // WGMMA_ROWS * WGMMA_ROWS
        visible = self.end_visible(self.first_row + self.tile_rows - 1)
        # A tile that meets nothing still takes one step, which gives its zeros.
        self.steps = T.truncdiv(T.max(visible, 1) + self.step_rows - 1, self.step_rows)
        if self._of_keys:  # noqa: SIM102
            if self.first_row >= self.own.length:
                self.steps = 1
        if self.has_lower_edge:
            first = T.truncdiv(T.max(self.first_visible(self.first_row), 0), self.step_rows)
            self.first_step = T.min(first, self.steps - 1)
            self.steps = self.steps - self.first_step


def paged_span(
    indptr: Buffer, indices: Buffer, last_page_len: Buffer, page_size: Expr, request: Expr
) -> Span:
    """A request's tokens, counted along the pages of the whole table."""
    first, pages = _clamped(indptr[request], indptr[request + 1], indices.shape[0])
    unused = T.max(page_size - last_page_len[request], 0)
    return Span(0, first * page_size, T.max(pages * page_size - unused, 0))


def table_parameter(name: str, *shape: Expr) -> Buffer:
    """Add a contiguous int32 tensor to a function's parameters."""
    return T.arg(name, T.Buffer(shape, "int32", align=4))


def _clamped(start: Expr, end: Expr, most: Expr) -> tuple[Expr, Expr]:
    """The start and the length of the part of a range that lies between 0 and `most`."""
    start = T.max(T.min(start, most), 0)
    return start, T.max(T.min(end, most), start) - start
