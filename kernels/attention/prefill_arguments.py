"""Prefill's tensors as TMA sees them."""

from collections.abc import Sequence

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr
from tirx_prof.kernels.hopper import TensorMap
from tirx_prof.kernels.hopper.host import require
from tirx_prof.kernels.hopper.shared import ELEMENT_BYTES, SLAB_BYTES


@T.meta_class
class PrefillTensors:
    """Matches the handles of q, k, v and the output, each with strides of its own.

    `rows` are the tokens in each one's box. The head dimension may be below `head_dim`: TMA then
    fills the rest of a tile with zeros, which add nothing to a score, and does not store it.
    """

    def __init__(
        self, handles: Sequence[Expr], rows: Sequence[int], dtype: str, head_dim: int
    ) -> None:
        names = "batch", "queries", "keys", "heads", "kv_heads", "dim"
        batch, queries, keys, heads, kv_heads, dim = (T.Var(name, "int32") for name in names)
        self.batch, self.queries, self.keys = batch, queries, keys
        self.heads, self.kv_heads = heads, kv_heads
        of_queries, of_keys = (batch, queries, heads, dim), (batch, keys, kv_heads, dim)
        buffers = [
            T.match_buffer(it, shape, dtype, strides=(T.int32(), T.int32(), T.int32(), 1), align=1)
            for it, shape in zip(handles, (of_queries, of_keys, of_keys, of_queries), strict=True)
        ]
        require(dim <= head_dim, "the head dimension is larger than the config's")
        # With this use on the host, TVM passes the product to the kernel, which needs it too.
        require(batch * queries * heads > 0, "there are no queries")
        self.maps = [
            TensorMap(buffer, (1, tokens, 1, SLAB_BYTES // ELEMENT_BYTES))
            for buffer, tokens in zip(buffers, rows, strict=True)
        ]
