"""The tile scheduler: which tile a persistent block works on next."""

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr, as_integer
from tirx_prof.kernels.hopper.checks import Kind, is_on_device, noted, refusal
from tirx_prof.kernels.hopper.threads import when
from tirx_prof.support.integers import ceil_div


def persistent_blocks(tiles: int, available: int) -> int:
    """The fewest blocks that finish `tiles` in as many waves as all `available` would.

    The SMs that stay idle leave their power to the others.
    """
    rounds = ceil_div(tiles, available)
    return ceil_div(tiles, rounds)


@T.meta_class
class Divisor:
    """Division by a positive number as one multiplication. Create it before `T.device_entry()`."""

    def __init__(self, value: Expr) -> None:
        if is_on_device():
            raise refusal(
                "the host prepares a TileGrid or Divisor; create it before T.device_entry()"
            )
        shift = T.Cast("int64", 62 - T.clz(as_integer(value, "int32") * 2 - 1))
        wide = as_integer(value, "int64")
        # By way of the host's stack, because TVM would move plain expressions into the kernel.
        self._words = T.decl_buffer((2,), "int64", data=T.tvm_stack_alloca("shape", 2))
        T.buffer_store(self._words, shift, [0])
        T.buffer_store(self._words, ((T.int64(1) << shift) + wide - 1) // wide, [1])
        self._shift, self._factor = (T.Bind(T.Cast("uint32", self._words[i])) for i in range(2))

    def into(self, value: Expr) -> Expr:
        """The quotient `value // divisor`, for an int32 that is not negative."""
        product = T.Cast("uint64", T.Cast("uint32", value)) * T.Cast("uint64", self._factor)
        return T.Cast("int32", product >> T.Cast("uint64", self._shift))


@T.meta_class
class _RaggedGroups:
    """A cursor that walks forward through groups of rows whose bounds are in a device buffer."""

    def __init__(self, bounds: Buffer, has_start: bool, rows: Expr, tile_rows: int) -> None:
        self._bounds, self._skip = bounds, int(has_start)
        self._rows, self._tile_rows = rows, tile_rows
        self.count = bounds.shape[0] - self._skip
        self.group, self.start, self.end = (T.local_scalar("int32") for _ in range(3))
        self.row_tiles = T.local_scalar("int32")
        self.first_unit, self.end_unit = T.local_scalar("int32"), T.local_scalar("int32")
        self._rewind()

    @T.inline
    def seek(self, unit: Expr, units_per_row: Expr) -> None:
        """Go to the group that holds a unit of work, or to `count` if none does."""
        while unit >= self.end_unit and self.group < self.count:
            self.group = self.group + 1
            self.start = self.end
            if self.group < self.count:
                self.end = self._bound(self.group + self._skip, self.start)
            self.row_tiles = T.truncdiv(
                self.end - self.start + self._tile_rows - 1, self._tile_rows
            )
            self.first_unit = self.end_unit
            self.end_unit = self.end_unit + self.row_tiles * units_per_row

    @T.inline
    def _rewind(self) -> None:
        self.group = -1
        self.end_unit = 0
        self.end = 0
        if self._skip == 1:  # noqa: SIM102
            if self.count > 0:
                self.end = self._bound(0, 0)

    def _bound(self, index: Expr, least: Expr) -> Expr:
        """A bound from the buffer. It is clamped, so no table leads outside the tensor."""
        return T.max(T.min(self._bounds[index], self._rows), least)


@T.meta_class
class TileOrder:
    """The tile scheduler of a persistent block, for dense, grouped and variable-length work.

    The work is a list of groups: a GEMM's batches or experts, or attention's sequences. A group's
    rows are cut into tiles, and each such row of tiles has `columns` tiles: along N, or for the
    heads. Each role takes its own order, and calls `advance` while it is `valid`.

    At each position, `group`, `row` and `column` count tiles. The tile begins at `first_row`, in a
    group that has the rows from `start_row` to before `end_row`. `index` numbers the units of work.

    Args:
        rows: The rows of each group; with `ends` or `offsets`, those of the whole tensor.
        columns: The tiles in a row of tiles.
        first, step: The block takes the units of work `first`, `first + step` and so on.
        band: The height of a raster group, whose tiles share operands in L2. Each runs the other
            way than the one before, and so starts on columns that are still warm. With None, the
            order is attention's: column by column, from the last row to the first.
        tile_rows: The rows in a tile. By default `rows` counts tiles.
        groups: The number of groups, if all have `rows` rows.
        ends: An int32 buffer with the end row of each group. Groups may be empty, and the host
            never reads their sizes. A bound is clamped between the one before it and `rows`.
        offsets: The same as `ends`, after the first group's start row, as in `cu_seqlens`.
        unit_tiles: 1 or 2, without a `band`. With 2, a unit is a tile and the mirrored one of the
            next column, so that units under a causal mask take equally long.

    Raises:
        CompileError: The arguments contradict each other.
    """

    def __init__(
        self,
        rows: Expr,
        columns: Expr,
        first: Expr,
        step: Expr,
        band: int | None,
        *,
        tile_rows: int = 1,
        groups: Expr = None,
        ends: Buffer = None,
        offsets: Buffer = None,
        unit_tiles: Expr = None,
    ) -> None:
        if sum(it is not None for it in (groups, ends, offsets)) > 1:
            raise refusal("a TileOrder takes only one of groups, ends and offsets")
        if band is not None and unit_tiles is not None:
            raise refusal("unit_tiles is for attention's order; pass band=None")
        self._rows, self._columns, self._step, self._band = rows, columns, step, band
        self._tile_rows, self._unit_tiles = tile_rows, 1 if unit_tiles is None else unit_tiles
        self._is_dense = band is not None and all(it is None for it in (groups, ends, offsets))
        self._groups = 1 if groups is None else groups
        self._is_ragged = ends is not None or offsets is not None
        self._by_columns = band is None
        self.index = T.local_scalar("int32")
        self.row, self.column = T.local_scalar("int32"), T.local_scalar("int32")
        if self._by_columns:
            self._second, self._height = T.local_scalar("int32"), T.local_scalar("int32")
        if self._is_ragged:
            bounds = offsets if ends is None else ends
            if len(bounds.shape) != 1 or str(bounds.dtype) != "int32":
                raise refusal("the groups' bounds are a vector of int32")
            self._ragged = ragged = _RaggedGroups(bounds, ends is None, rows, tile_rows)
            self._groups, self._row_tiles = ragged.count, ragged.row_tiles
            self.group, self.start_row, self.end_row = ragged.group, ragged.start, ragged.end
        else:
            self._row_tiles = rows if tile_rows == 1 else T.ceildiv(rows, tile_rows)
            self.group = 0 if self._is_dense else T.local_scalar("int32")
            self.start_row, self.end_row = 0, rows
        self.first_row = self.start_row + self.row * tile_rows
        with noted(Kind.ORDER, self.valid()):
            self._start(first)

    def valid(self) -> Expr:
        """Whether there is a tile at this position."""
        if self._is_dense:
            return self.index < self._row_tiles * self._columns
        return self.group < self._groups

    def advance(self) -> None:
        """Go to this block's next tile."""
        self._advance()

    @T.inline
    def _start(self, first: Expr) -> None:
        self.index = first
        if self._by_columns:
            self._second = 0
        self._locate()

    @T.inline
    def _advance(self) -> None:
        if self._by_columns:
            has_next_column = self._has_next_column()
            if self._second + 1 < self._unit_tiles and has_next_column:
                self._second = 1
            else:
                self._second = 0
                self.index = self.index + self._step
        else:
            self.index = self.index + self._step
        self._locate()

    def _has_next_column(self) -> Expr:
        """Groups of one size form one line of columns, so a unit may reach into the next group."""
        if self._is_ragged:
            return self.column + 1 < self._columns
        return self.group * self._columns + self.column + 1 < self._groups * self._columns

    def _locate(self) -> None:
        unit = self.index
        if self._is_ragged:
            self._ragged.seek(unit, T.ceildiv(self._columns, self._unit_tiles))
            with when(self.valid()):
                locate = self._down_columns if self._by_columns else self._in_raster
                locate(unit - self._ragged.first_unit)
        elif self._by_columns:
            self._down_columns(unit)
        elif self._is_dense:
            self._in_raster(unit)
        else:
            self._in_equal_groups()

    @T.inline
    def _in_equal_groups(self) -> None:
        tiles: T.let = self._row_tiles * self._columns
        self.group = T.truncdiv(self.index, tiles)
        self._in_raster(self.index - self.group * tiles)

    @T.inline
    def _down_columns(self, unit: Expr) -> None:
        self._height = self._row_tiles
        pair: T.let = T.truncdiv(unit, self._height)
        place: T.let = unit - pair * self._height
        column: T.let = pair * self._unit_tiles + self._second
        if self._is_ragged:
            self.column = column
        else:
            self.group = T.truncdiv(column, self._columns)
            self.column = column - self.group * self._columns
        self.row = T.Select(self._second == 1, place, self._height - 1 - place)

    @T.inline
    def _in_raster(self, unit: Expr) -> None:
        band: T.let = self._band_of(unit)
        within: T.let = unit - band * self._band * self._columns
        height: T.let = T.max(T.min(self._row_tiles - band * self._band, self._band), 1)
        column: T.let = self._column_of(within, height)
        self.row = band * self._band + within - column * height
        self.column = T.Select(band % 2 == 0, column, self._columns - 1 - column)

    def _band_of(self, index: Expr) -> Expr:
        return T.truncdiv(index, self._band * self._columns)

    def _column_of(self, within: Expr, height: Expr) -> Expr:
        return T.truncdiv(within, height)


@T.meta_class
class TileGrid:
    """Makes dense `TileOrder`s whose divisions the host has prepared, so that they advance faster.

    Create it before `T.device_entry()`.
    """

    def __init__(self, rows: Expr, columns: Expr, band: int) -> None:
        self.rows, self.columns, self.band = rows, columns, band
        self.band_tiles, self.height = Divisor(band * columns), Divisor(band)
        self.last_height = Divisor((rows - 1) % band + 1)

    def order(self, first: Expr, step: Expr) -> TileOrder:
        """A walk over the tiles `first`, `first + step` and so on. Each role takes its own."""
        return _PreparedOrder(self, first, step)


@T.meta_class
class _PreparedOrder(TileOrder):
    def __init__(self, grid: TileGrid, first: Expr, step: Expr) -> None:
        self._grid = grid
        super().__init__(grid.rows, grid.columns, first, step, grid.band)

    def _band_of(self, index: Expr) -> Expr:
        return self._grid.band_tiles.into(index)

    def _column_of(self, within: Expr, height: Expr) -> Expr:
        grid = self._grid
        return T.Select(
            height == grid.band, grid.height.into(within), grid.last_height.into(within)
        )
