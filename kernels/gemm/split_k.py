"""Split-K through a workspace: blocks store partial tiles, and a second kernel reduces them."""

from tvm.script import tirx as T

from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.codegen.ir import Buffer, Expr, as_integer
from tirx_prof.kernels.addresses import Scratch
from tirx_prof.kernels.gemm.fused import EpilogueVectors, FusedEpilogue
from tirx_prof.kernels.hopper import Accumulator, TensorMap, when
from tirx_prof.kernels.hopper.epilogue import store_float32
from tirx_prof.kernels.hopper.wgmma import WARP_ROWS

_COLUMNS = 8  # a piece is 16 x 8: four registers in each thread of a warp
_PIECE_FLOATS = WARP_ROWS * _COLUMNS
_WARPS = 8
_LOADS = 8  # that a thread has in flight


@T.meta_class
class SplitKWorkspace:
    """The global scratch for `count` partial results of C. Create it on the host.

    It is made of 16 x 8 pieces in the order of the accumulator's registers, so accesses coalesce.
    """

    def __init__(self, C: Buffer, target: TensorMap, vectors: EpilogueVectors, count: Expr) -> None:
        self._C, self._target, self._vectors, self._count = C, target, vectors, count
        self._across = T.truncdiv(C.shape[1], _COLUMNS)
        self._pieces = T.ceildiv(C.shape[0], WARP_ROWS) * self._across
        self.scratch = Scratch(as_integer(self._pieces, "int64") * self._count * _PIECE_FLOATS)

    def store_partial(
        self, accumulator: Accumulator, k_slice: Expr, row: Expr, column: Expr, lane: Expr
    ) -> None:
        """Store a warp's 16 rows of a tile, as the result of one K slice."""
        first = row // WARP_ROWS * self._across + column // _COLUMNS
        for index in range(accumulator.columns // _COLUMNS):
            with when(column + index * _COLUMNS < self._C.shape[1]):
                values = (accumulator.registers[4 * index + i] for i in range(4))
                place = self._place(first + index, k_slice, lane)
                T.evaluate(T.ptx["st.global.v4.f32"](place, *values))

    @T.inline
    def reduce(self) -> None:
        """Emit the second kernel: a warp for each piece adds its slices, and writes C."""
        with T.attr({"tirx.device_entry": T.bool(True)}):
            # Without this, ptxas halves the loads in flight.
            T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
            block = T.cta_id([T.ceildiv(self._pieces, _WARPS)])
            warp = T.warp_id([_WARPS])
            lane = T.lane_id([WARP_THREADS])
            if block * _WARPS + warp < self._pieces:
                self._finish(block * _WARPS + warp, lane)

    def _finish(self, piece: Expr, lane: Expr) -> None:
        row = T.truncdiv(piece, self._across) * WARP_ROWS
        column = T.truncmod(piece, self._across) * _COLUMNS
        fused = FusedEpilogue(self._vectors, [row], column, _COLUMNS, lane)
        total, *loaded = (Accumulator(_COLUMNS) for _ in range(1 + _LOADS))
        total.fill(0)
        with T.serial(T.ceildiv(self._count, _LOADS), unroll=False) as batch:
            for index, into in enumerate(loaded):
                k_slice, registers = batch * _LOADS + index, (into.registers[i] for i in range(4))
                into.fill(0)
                with when(k_slice < self._count):
                    place = self._place(piece, k_slice, lane)
                    T.evaluate(T.ptx["ld.global.v4.f32"](*registers, place))
            for other in loaded:
                total.add(other)
        fused.apply(0, total)
        if self._target.dtype == "float32":
            store_float32(total, self._target, (row, column), self._C.shape[0], lane)
            return
        packed = T.alloc_local((2,), "uint32")
        total.pack(packed, str(self._C.dtype))
        for half in range(2):
            own = row + lane // 4 + 8 * half
            with when(own < self._C.shape[0]):
                start = T.reinterpret("int64", self._C.data)
                offset = T.Cast("int64", own) * self._C.strides[0] + column + lane % 4 * 2
                place = T.reinterpret("handle", start + 2 * offset)
                T.evaluate(T.ptx["st.global.b32"](place, packed[half]))

    def _place(self, piece: Expr, k_slice: Expr, lane: Expr) -> Expr:
        start = (as_integer(piece, "int64") * self._count + k_slice) * _PIECE_FLOATS
        return self.scratch.buffer.ptr_to([start + 4 * lane])
