"""Storing an accumulator while the tensor cores work on the next one."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.codegen.ir import Expr, constant
from tirx_prof.kernels.hopper.checks import Bound, Kind, noted, refusal
from tirx_prof.kernels.hopper.shared import SLAB_COLUMNS, SharedTiles
from tirx_prof.kernels.hopper.threads import held, when
from tirx_prof.kernels.hopper.tma import TensorMap, require_rank, require_type, row_at
from tirx_prof.kernels.hopper.wgmma import WARP_ROWS, Accumulator
from tirx_prof.support.integers import ceil_div

_WARPS = 4


class Staging(SharedTiles):
    """The shared buffers in which each warp's output waits for TMA."""

    def __init__(self, pool: Any, warpgroups: int, buffers: int, dtype: str) -> None:
        super().__init__(pool, warpgroups * _WARPS * buffers, WARP_ROWS, SLAB_COLUMNS, dtype)
        self.buffers = buffers


@T.meta_class
class TileStore:
    """Stores a warpgroup's accumulators to global memory, through shared memory and TMA.

    `send` stores an accumulator at once. `take` instead rounds it into registers of its own, which
    frees the accumulator, and each `step` then sends 64 columns. Warps store their own rows, so
    none waits for another.

    With `end_row`, rows from there on are left alone, as at the end of a ragged group. The one warp
    whose rows cross it stores them from its registers, without TMA.
    """

    BOX = (WARP_ROWS, SLAB_COLUMNS)
    _column_axis = -1

    @staticmethod
    def box(columns: int) -> tuple[int, int]:
        """The box for the target's tensor map. A tile under 64 columns has a multiple of 16."""
        return WARP_ROWS, min(columns, SLAB_COLUMNS)

    @staticmethod
    def allocate(pool: Any, warpgroups: int, dtype: str, buffers: int = 2) -> Staging:
        """Allocate the staging for that many warpgroups: 8 KiB for each of their buffers."""
        return Staging(pool, warpgroups, buffers, dtype)

    def __init__(
        self, target: TensorMap, staging: Staging, warp: Expr, lane: Expr, columns: int
    ) -> None:
        """`warp` counts through all the warpgroups that `staging` was allocated for."""
        require_type(target, staging)
        if columns % (8 if columns >= SLAB_COLUMNS else 16):
            raise refusal(
                f"a stored tile has a multiple of 8 columns, or of 16 under 64; not {columns}"
            )
        self._target, self._staging, self._warp, self._lane = target, staging, warp, lane
        self._columns, self._width = columns, min(columns, SLAB_COLUMNS)
        self._slabs = ceil_div(columns, self._width)
        self._packed = T.alloc_local((columns // 4,), "uint32")
        self._at = T.alloc_local((target.rank,), "int32")
        self._left = T.alloc_local((1,), "int32")
        self._first_buffer = T.alloc_local((1,), "int32")  # the buffer of a tile's first slab
        T.buffer_store(self._left, 0, [0])
        T.buffer_store(self._first_buffer, 0, [0])

    def pending(self) -> Expr:
        """Whether some of the last tile is still in registers."""
        return self._left[0] > 0

    def take(
        self, accumulator: Accumulator, at: Sequence[Expr], row_axis: int = -2, end_row: Expr = None
    ) -> None:
        """Copy a tile whose first element goes to `at`; the last one must have been flushed."""

        def keep() -> None:
            T.buffer_store(self._left, self._slabs, [0])

        self._store(Kind.TAKE, accumulator, at, row_axis, end_row, keep)

    def send(
        self, accumulator: Accumulator, at: Sequence[Expr], row_axis: int = -2, end_row: Expr = None
    ) -> None:
        """Store a tile at once: `take` and `flush`, without their branches."""

        def send_all() -> None:
            for slab in range(self._slabs):
                self._send(slab)

        self._store(Kind.STORE, accumulator, at, row_axis, end_row, send_all)

    def step(self) -> None:
        """Send the next 64 columns; only while `pending`."""
        with noted(Kind.STORE_STEP, self):
            self._send(self._slabs - self._left[0])
            T.buffer_store(self._left, self._left[0] - 1, [0])

    def flush(self) -> None:
        """Send all that is still in registers."""
        with T.While(self.pending()):
            self.step()

    def finish(self) -> None:
        """Flush, and keep shared memory alive until TMA has read it."""
        self.flush()
        self.wait()

    def wait(self) -> None:
        """Wait until TMA has read all that was sent."""
        with noted(Kind.STORE_WAIT), when(self._lane == 0):
            T.evaluate(T.ptx["cp.async.bulk.wait_group.read"](0))

    def _store(
        self,
        kind: Kind,
        accumulator: Accumulator,
        at: Sequence[Expr],
        row_axis: int,
        end_row: Expr,
        through_tma: Callable[[], None],
    ) -> None:
        require_rank(self._target, at)
        row_axis %= len(at)
        self._check(accumulator, row_axis)
        warps = self._staging.count // self._staging.buffers
        beyond = (
            f"the store's warp reaches {{}}, but its staging is for {warps} warps; count from the "
            "first consumer's first warp, and allocate for all consumers"
        )
        bounds = (
            Bound(self._warp, warps, beyond),
            Bound(self._lane, WARP_THREADS, "the store's lane reaches {}; pass thread % 32"),
        )
        with noted(kind, self, bounds=bounds):
            accumulator.pack(self._packed, self._staging.dtype)
            for axis, start in enumerate(at):
                own_rows = self._warp % _WARPS * WARP_ROWS if axis == row_axis else 0
                T.buffer_store(self._at, start + own_rows, [axis])
            if end_row is None:
                self._rotate_buffers()
                through_tma()
                return
            with when(self._at[row_axis] + WARP_ROWS <= end_row):
                self._rotate_buffers()
                through_tma()
            # As an `else`, this makes ptxas take the next main loop to be divergent.
            with when(held(self._at[row_axis]) + WARP_ROWS > end_row):
                self._store_rows(row_axis, end_row)

    def _check(self, accumulator: Accumulator, row_axis: int) -> None:
        if accumulator.columns != self._columns:
            raise refusal(
                f"the accumulator has {accumulator.columns} columns, but the store was made for "
                f"{self._columns}; give both one width"
            )
        box = [WARP_ROWS if axis == row_axis else 1 for axis in range(self._target.rank)]
        box[self._column_axis] = self._width
        if [constant(it) for it in self._target.box] != box:
            raise refusal(
                f"the store needs a tensor map whose box is {tuple(box)}, not "
                f"{self._target.box}; TileStore.box(columns) gives its rows and columns"
            )

    def _rotate_buffers(self) -> None:
        if self._slabs % self._staging.buffers:
            following = (self._first_buffer[0] + self._slabs) % self._staging.buffers
            T.buffer_store(self._first_buffer, following, [0])

    def _store_rows(self, row_axis: int, end_row: Expr) -> None:
        """Store the warp's rows before `end_row`, each pair of columns from its own register."""

        def store(place: Expr, pair: int, is_inside: Expr) -> None:
            T.evaluate(T.ptx["st.global.b32"](place, self._packed[pair], pred=is_inside))

        at = [self._at[axis] for axis in range(self._target.rank)]
        _store_pairs(self._target, at, row_axis, end_row, self._lane, self._columns, 2, store)

    def _send(self, slab: Expr) -> None:
        buffers = self._staging.buffers
        first = self._first_buffer[0] if self._slabs % buffers else 0
        buffer = self._warp * buffers + (first + slab) % buffers
        with when(self._lane == 0):
            T.evaluate(T.ptx["cp.async.bulk.wait_group.read"](buffers - 1))
        T.evaluate(T.cuda.warp_sync())
        if isinstance(slab, int):
            self._stage(slab, buffer)
        else:  # registers cannot be indexed at run time, so each slab has its own branch
            for index in range(self._slabs):
                with when(slab == index):
                    self._stage(index, buffer)
        T.evaluate(T.ptx.fence.proxy.async_.shared__cta())
        T.evaluate(T.cuda.warp_sync())
        at = [self._at[axis] for axis in range(self._target.rank)]
        at[self._column_axis] += self._start(slab)
        with when(self._lane == 0):
            self._target.store(self._staging.pointer(buffer), at)

    def _start(self, slab: Expr) -> Expr:
        """A slab's first column. One that would reach past the tile overlaps the one before."""
        start, last = slab * self._width, self._columns - self._width
        if self._columns % self._width == 0:
            return start
        return min(start, last) if isinstance(slab, int) else T.min(start, last)

    def _stage(self, slab: int, buffer: Expr) -> None:
        row, half = self._lane % WARP_ROWS, self._lane // WARP_ROWS
        for column in range(0, self._width, 16):
            if self._width == SLAB_COLUMNS:
                place = self._staging.swizzled_pointer(buffer, row, column + 8 * half)
            else:
                within = row * self._width + column + 8 * half
                place = self._staging.buffer.ptr_to([buffer * WARP_ROWS * SLAB_COLUMNS + within])
            first = (self._start(slab) + column) // 4
            values = (self._packed[first + index] for index in range(4))
            T.evaluate(T.ptx["stmatrix.sync.aligned.m8n8.x4.shared.b16"](place, *values))


@T.meta_class
class TransposedStore(TileStore):
    """A `TileStore` whose accumulator's rows are the target's columns; pass `row_axis=-1`."""

    _column_axis = -2

    @staticmethod
    def box(columns: int) -> tuple[int, int]:
        """The box for the target's tensor map."""
        return min(columns, SLAB_COLUMNS), WARP_ROWS

    def _stage(self, slab: int, buffer: Expr) -> None:
        own, half = self._lane // 16 * 8 + self._lane % 8, self._lane // 8 % 2
        for column in range(0, self._width, 16):
            within = (buffer * SLAB_COLUMNS + column + own) * WARP_ROWS + 8 * half
            first = (self._start(slab) + column) // 4
            values = (self._packed[first + index] for index in range(4))
            store = T.ptx["stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"]
            T.evaluate(store(self._staging.buffer.ptr_to([within]), *values))


def store_float32(
    accumulator: Accumulator, target: TensorMap, at: Sequence[Expr], end_row: Expr, lane: Expr
) -> None:
    """Store a warp's 16 rows from `at`, unrounded and without TMA. Four lanes fill a sector."""

    def store(place: Expr, pair: int, is_inside: Expr) -> None:
        values = (accumulator.registers[2 * pair + odd] for odd in range(2))
        T.evaluate(T.ptx["st.global.v2.f32"](place, *values, pred=is_inside))

    _store_pairs(target, at, -2, end_row, lane, accumulator.columns, 4, store)


def _store_pairs(
    target: TensorMap,
    corner: Sequence[Expr],
    row_axis: int,
    end_row: Expr,
    lane: Expr,
    width: int,
    element_bytes: int,
    store: Callable[[Expr, int, Expr], None],
) -> None:
    """Call `store(address, index, is_inside)` for each of a lane's pairs of columns."""
    left = corner[-1] + lane % 4 * 2
    for half in range(2):
        at = list(corner)
        at[row_axis] += lane // 4 + 8 * half
        start, columns = row_at(target, at[:-1])
        start = T.Bind(start + element_bytes * T.Cast("int64", left))
        columns = T.Bind(T.Select(at[row_axis] < end_row, columns, 0))
        for column in range(0, width, 8):
            is_inside = T.And(left + column >= 0, left + column < columns)
            address = T.reinterpret("handle", start + element_bytes * column)
            store(address, column // 4 + half, is_inside)
