"""Warpgroup MMAs (wgmma) and their accumulators."""

import contextlib
import operator
from collections.abc import Callable, Iterator

from tvm.script import tirx as T

from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.ir import Buffer, Expr, constant, device_call
from tirx_prof.kernels.hopper.checks import Bound, Kind, noted, refusal, warn
from tirx_prof.kernels.hopper.shared import FP8, SharedTiles, is_anchored, tile_bound

WGMMA_ROWS, WGMMA_DEPTH = 64, 16
WARP_ROWS = WGMMA_ROWS // 4
_TRANSPOSED, _WIDEST = 1, 256
PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", FP8: "e4m3"}
_PIN = (
    '__forceinline__ __device__ void tirx_pin(float& r) { asm volatile("" : "+f"(r)::"memory"); }\n'
)


@T.meta_class
class Accumulator:
    """A warpgroup's 64 x `columns` float32 tile, of which each thread has `count` `registers`."""

    def __init__(self, columns: int) -> None:
        if columns < 8 or columns % 8:
            raise refusal(f"an accumulator's columns are a multiple of 8, not {columns}")
        self.columns = columns
        self.count = columns // 2
        self.registers = T.alloc_local((self.count,), "float32")

    def multiply(
        self,
        a: SharedTiles,
        a_tile: Expr,
        b: SharedTiles,
        b_tile: Expr,
        *,
        a_row: Expr = 0,
        accumulate: Expr = True,
        a_transposed: bool = False,
        b_transposed: bool = False,
        b_row: Expr = None,
    ) -> None:
        """Start `a[a_row : a_row + 64] @ b.T`, inside a `wgmma_batch`.

        In a transposed tile, K runs along the rows; FP8 has none. `b_row` takes a part of a wider
        `b`: as many rows from there as the accumulator has columns.
        """
        a_rows, depth = (a.columns, a.rows) if a_transposed else (a.rows, a.columns)
        b_rows, b_depth = (b.columns, b.rows) if b_transposed else (b.rows, b.columns)
        _check_operands(a, b, depth, b_depth, a_transposed or b_transposed)
        self._check_width(b_rows, is_part=b_row is not None or is_anchored(b))
        b_row = 0 if b_row is None else b_row
        a_beyond = (
            f"a_row reaches {{}}, but a's tiles have {a_rows} rows; count it from the first "
            "consumer warpgroup"
        )
        b_beyond = f"b_row reaches {{}}, which leaves under {self.columns} of b's {b_rows} rows"
        bounds = (
            *(tile_bound(a, a_tile), tile_bound(b, b_tile)),
            *(Bound(a_row, a_rows, a_beyond), Bound(b_row, b_rows - self.columns + 1, b_beyond)),
        )
        layouts = () if a.dtype == FP8 else (int(a_transposed), int(b_transposed))
        facts = {"tiles": (a_tile, b_tile), "operands": ((a.buffer, a.dtype), (b.buffer, b.dtype))}
        with noted(Kind.MMA, self.registers, amount=accumulate, bounds=bounds, **facts):
            for k in range(0, depth, _depth(a.dtype)):
                operands = (
                    a.descriptor(a_tile, *((k, a_row) if a_transposed else (a_row, k))),
                    b.descriptor(b_tile, *((k, b_row) if b_transposed else (b_row, k))),
                )
                self._issue(a.dtype, *operands, True if k else accumulate, 1, 1, *layouts)

    def multiply_packed(
        self, a: Buffer, b: SharedTiles, b_tile: Expr, *, accumulate: Expr = True
    ) -> None:
        """Start `a @ b`, where `a` is another accumulator after `pack`; inside a `wgmma_batch`."""
        self._check_width(b.columns, is_part=is_anchored(b))
        _require_registers(a, b.rows // 4, f"a tile of {b.rows} rows")
        bounds = (tile_bound(b, b_tile),)
        facts = {"tiles": (b_tile,), "operands": ((a, b.dtype), (b.buffer, b.dtype))}
        with noted(Kind.MMA, self.registers, amount=accumulate, bounds=bounds, **facts):
            for step in range(b.rows // WGMMA_DEPTH):
                operands = (
                    *(a[4 * step + i] for i in range(4)),
                    b.descriptor(b_tile, step * WGMMA_DEPTH),
                )
                self._issue(b.dtype, *operands, True if step else accumulate, 1, 1, _TRANSPOSED)

    def position(self, index: Expr, thread: Expr) -> tuple[Expr, Expr]:
        """The row and the column, within the tile, of register `index` of the block's `thread`."""
        warp, lane = thread % WARPGROUP_THREADS // WARP_THREADS, thread % WARP_THREADS
        row = warp * WARP_ROWS + lane // 4 + index // 2 % 2 * 8
        return row, index // 4 * 8 + lane % 4 * 2 + index % 2

    def fill(self, value: float) -> None:
        """Set every element to `value`."""
        for index in range(self.count):
            T.buffer_store(self.registers, T.float32(value), [index])

    def apply(self, function: Callable[[Expr], Expr]) -> None:
        """Replace every element by a function of it."""
        for index in range(self.count):
            T.buffer_store(self.registers, function(self.registers[index]), [index])

    def combine(self, other: "Accumulator", function: Callable[[Expr, Expr], Expr]) -> None:
        """Replace every element by a function of it and of the same element of `other`."""
        if other.columns != self.columns:
            raise refusal(
                f"accumulators of {self.columns} and {other.columns} columns have no elements in "
                "common places; give both one width"
            )
        for index in range(self.count):
            value = function(self.registers[index], other.registers[index])
            T.buffer_store(self.registers, value, [index])

    def add(self, other: "Accumulator") -> None:
        """Add another accumulator of the same width."""
        self.combine(other, operator.add)

    def scale_rows(self, factors: Buffer) -> None:
        """Multiply this thread's upper row by `factors[0]`, and its lower by `factors[1]`."""
        for index in range(self.count):
            T.buffer_store(self.registers, self.registers[index] * factors[index // 2 % 2], [index])

    def pin(self) -> None:
        """After `wgmma_wait`: keep the compiler from reading the registers any earlier."""
        with noted(Kind.PIN, {self.registers}):
            for index in range(self.count):
                T.evaluate(device_call("tirx_pin", self.registers[index], source=_PIN))

    def pack(self, target: Buffer, dtype: str) -> None:
        """Round to 16 bits, two columns in each register of `target`."""
        if dtype not in ("bfloat16", "float16"):
            raise refusal(f"an accumulator is rounded to bfloat16 or float16, not to {dtype}")
        _require_registers(target, self.count // 2, f"an accumulator of {self.columns} columns")
        convert = T.ptx[f"cvt.rn.{PTX_TYPES[dtype]}x2.f32"]
        with noted(Kind.PACK, target, amount=dtype):
            for pair in range(self.count // 2):
                low, high = self.registers[2 * pair], self.registers[2 * pair + 1]
                T.evaluate(convert(target[pair], high, low))

    def _check_width(self, width: int, is_part: bool) -> None:
        if self.columns > _WIDEST:
            raise refusal(f"an MMA has up to {_WIDEST} columns; use two narrower accumulators")
        message = f"the accumulator has {self.columns} columns, but the product has {width}"
        if self.columns > width:
            raise refusal(f"{message}; give both one width")
        if self.columns < width and not is_part:
            warn(f"{message}; give both one width, or choose a part of b with b_row")

    def _issue(self, dtype: str, *operands: Expr) -> None:
        shape, kind = f"m{WGMMA_ROWS}n{self.columns}k{_depth(dtype)}", PTX_TYPES[dtype]
        instruction = T.ptx[f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind}"]
        T.evaluate(instruction(*(self.registers[i] for i in range(self.count)), *operands))


def _check_operands(
    a: SharedTiles, b: SharedTiles, a_depth: int, b_depth: int, transposed: bool
) -> None:
    if a.dtype != b.dtype:
        raise refusal(f"an MMA takes one type, but a is {a.dtype} and b is {b.dtype}")
    if transposed and a.dtype == FP8:
        raise refusal("the tensor cores take FP8 only with K along a tile's columns")
    message = f"a's tiles are {a_depth} long in K, but b's are {b_depth}; give both one depth"
    if a_depth > b_depth:
        raise refusal(message)
    if a_depth < b_depth and not is_anchored(b):
        warn(message)


def _require_registers(buffer: Buffer, count: int, what: str) -> None:
    size = constant(buffer.shape[0])
    if size is not None and size < count:
        raise refusal(f"{what} takes {count} packed registers, but the buffer has {size}")


def _depth(dtype: str) -> int:
    return 2 * WGMMA_DEPTH if dtype == FP8 else WGMMA_DEPTH


@contextlib.contextmanager
def wgmma_batch() -> Iterator[None]:
    """Fence and commit the wgmma issued in the block, as one group for `wgmma_wait`."""
    T.evaluate(T.ptx.wgmma.fence.sync.aligned())
    yield
    T.evaluate(T.ptx.wgmma.commit_group.sync.aligned())


def wgmma_wait(pending: int = 0) -> None:
    """Wait until at most the newest `pending` wgmma groups are still running."""
    T.evaluate(T.ptx.wgmma.wait_group.sync.aligned(pending))
