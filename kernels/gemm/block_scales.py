"""FP8's block scales: the factors by which a consumer adds each k-tile to its accumulators."""

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.gemm.config import SCALE_BLOCK
from tirx_prof.kernels.gemm.params import Block, Tile
from tirx_prof.kernels.hopper import Accumulator, when
from tirx_prof.kernels.hopper.threads import WHOLE_WARP

_AHEAD = 4  # k-tiles, one for each of the lanes that share a row of an accumulator


@T.meta_class
class BlockScales:
    """The scales for a warp's 16 rows from each of `rows`, which count within a tile.

    They are loaded from global memory into registers, so they may have any strides. The four lanes
    of a row each load another k-tile's, four k-tiles ahead, and shuffles hand them round.
    """

    def __init__(self, block: Block, rows: list[Expr], lane: Expr) -> None:
        self._block, self._lane = block, lane
        self._rows = [row + lane // 4 + 8 * half for row in rows for half in range(2)]
        count = len(self._rows)  # and then B's scale
        self._next = T.alloc_local((count + 1,), "float32")
        self._current = T.alloc_local((count,), "float32")
        self._factors = T.alloc_local((2,), "float32")
        self._is_backward = T.alloc_local((1,), "int32")  # the producer turns round at each tile
        T.buffer_store(self._is_backward, 1, [0])

    def start(self, tile: Tile) -> None:
        """Load the first scales of a tile. Call it for each of the block's tiles, in order."""
        T.buffer_store(self._is_backward, 1 - self._is_backward[0], [0])
        self._load(tile, 0)

    def advance(self, tile: Tile, step: Expr) -> None:
        """Go to this k-tile of the main loop."""
        count = len(self._rows)
        with when(step % _AHEAD == 0):
            for index in range(count):
                T.buffer_store(self._current, self._next[index] * self._next[count], [index])
            self._load(tile, step + _AHEAD)

    def share(self, index: int, step: Expr) -> None:
        """Fetch the factors for the accumulator of `rows[index]`, while its MMAs run."""
        for half in range(2):
            own, lanes = self._current[2 * index + half], T.uint32(WHOLE_WARP)
            factor = T.tvm_warp_shuffle(lanes, own, step % _AHEAD, _AHEAD, 32)
            T.buffer_store(self._factors, factor, [half])

    def add(self, total: Accumulator, partial: Accumulator) -> None:
        """Add a k-tile's result, times the factors from `share`."""
        for index in range(total.count):
            scaled = partial.registers[index] * self._factors[index // 2 % 2]
            T.buffer_store(total.registers, total.registers[index] + scaled, [index])

    def _load(self, tile: Tile, first_step: Expr) -> None:
        params = self._block.params
        a, b, steps = params.vectors.scale_a, params.vectors.scale_b, params.k_steps
        step = T.min(first_step + self._lane % _AHEAD, steps - 1)
        step = T.Select(self._is_backward[0] == 1, steps - 1 - step, step)
        k = T.Bind(T.min(self._block.k_slice * steps + step, a.shape[1] - 1))
        values = [_clamped(a, tile.row + row, k) for row in self._rows]
        values.append(_clamped(b, tile.group, tile.column // SCALE_BLOCK, k))
        for index, value in enumerate(values):
            T.buffer_store(self._next, value, [index])


def _clamped(scales: Buffer, *at: Expr) -> Expr:
    """The scale at the last of these coordinates, or the nearest one. Tiles reach past the edge."""
    pairs = zip(at[-len(scales.shape) :], scales.shape, strict=True)
    return scales[tuple(T.min(index, extent - 1) for index, extent in pairs)]
