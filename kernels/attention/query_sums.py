"""dQ in the backward pass: a step's product of dS and K, added to a float32 tensor by TMA."""

from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.attention.token_maps import Place, TokenMap
from tirx_prof.kernels.hopper import Accumulator, SharedTiles, named_barrier, wgmma_batch, when

SUM_BOX = (16, 32)  # a warp's rows, and 128 swizzled bytes
_KEYS, _WARPS, _COLUMNS = 128, 8, 64


@T.meta_class
class QuerySums:
    """Two consumers `share` their halves of dS, and each then computes and adds 64 x 64 of dQ.

    Each consumer has a named barrier for each stage, at which the other one only arrives, so they
    need not keep in step. A tile of dS is written again two steps later. The barrier of the step
    between shows that the other consumer is done with it.
    """

    def __init__(
        self,
        pool: Any,
        target: TokenMap,
        stages: int,
        queries: int,
        dtype: str,
        warp: Expr,
        lane: Expr,
    ) -> None:
        self._target, self._warp, self._lane = target, warp, lane
        self._ds = SharedTiles(pool, stages, _KEYS, queries, dtype)
        boxes = (_WARPS, _COLUMNS // SUM_BOX[1], *SUM_BOX)
        self._staging = pool.alloc(boxes, "float32", align=1024)
        half = self._warp // 4 * 64
        self._query: Expr = half if queries > 64 else 0
        self._column: Expr = 0 if queries > 64 else half
        self._dq = Accumulator(_COLUMNS)

    def share(self, packed: Buffer, stage: Expr) -> None:
        """Write the warp's 16 keys of the transposed dS to shared memory."""
        row = self._warp * 16 + self._lane % 16
        for column in range(0, self._ds.columns, 16):
            place = self._ds.swizzled_pointer(stage, row, column + self._lane // 16 * 8)
            values = (packed[column // 4 + index] for index in range(4))
            T.evaluate(T.ptx["stmatrix.sync.aligned.m8n8.x4.shared.b16"](place, *values))
        T.evaluate(T.ptx.fence.proxy.async_.shared__cta())
        named_barrier("arrive", 2 + 2 * stage - self._warp // 4)

    def multiply(self, keys: SharedTiles, stage: Expr) -> None:
        """Wait for the other consumer's half of dS, and start the product as one wgmma batch."""
        named_barrier("sync", 1 + 2 * stage + self._warp // 4)
        with wgmma_batch():
            self._dq.multiply(
                *(self._ds, stage, keys, 0),
                a_row=self._query,
                b_row=self._column,
                a_transposed=True,
                b_transposed=True,
                accumulate=False,
            )

    def add(self, place: Place, scale: Expr) -> None:
        """After the wait for the product: add it, scaled, to the queries of a step."""
        rows, columns = SUM_BOX
        self._dq.pin()
        self._dq.apply(lambda it: it * scale)
        with when(self._lane == 0):
            T.evaluate(T.ptx["cp.async.bulk.wait_group.read"](0))
        T.evaluate(T.cuda.warp_sync())
        for pair in range(self._dq.count // 2):
            self._stage(pair)
        T.evaluate(T.ptx.fence.proxy.async_.shared__cta())
        T.evaluate(T.cuda.warp_sync())
        place = place._replace(row=place.row + self._query + self._warp % 4 * rows)
        with when(self._lane == 0):
            for box in range(_COLUMNS // columns):
                at = self._target.at(place, self._column + box * columns)
                self._target.map.add(self._staging.ptr_to([self._warp, box, 0, 0]), at)

    def _stage(self, pair: int) -> None:
        """Store two columns. Odd rows take those 16 further on first, which uses all banks."""
        registers, is_odd = self._dq.registers, self._lane // 4 % 2
        values = (
            T.Select(is_odd == 1, registers[2 * (pair ^ 4) + i], registers[2 * pair + i])
            for i in range(2)
        )
        row = self._lane // 4 + pair % 2 * 8
        unit = (pair // 2 % 4 * 2 + self._lane % 4 // 2) ^ (4 * is_odd) ^ (row % 8)
        at = [self._warp, pair // 8, row, unit * 4 + self._lane % 2 * 2]
        T.evaluate(T.ptx["st.shared.v2.f32"](self._staging.ptr_to(at), *values))
