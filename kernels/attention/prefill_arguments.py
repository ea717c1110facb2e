"""Prefill's tensors and tables as its kernel sees them."""

from collections.abc import Sequence

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr
from tirx_prof.kernels.attention.sequences import Form, Sequences
from tirx_prof.kernels.attention.token_maps import PagedMap, TokenMap, match_view, result_map
from tirx_prof.kernels.hopper.host import require


@T.meta_class
class PrefillTensors:
    """Matches the handles of q, k, v and the output, each with strides of its own.

    `rows` are the tokens in a tile of queries and of keys. The head dimension may be below
    `head_dim`: TMA then fills the rest of a tile with zeros, and does not store it.

    The function's parameters go on with those of `Sequences`, and then with `cap_factor`, which is
    the softmax's scale over the soft cap, if the form has one.
    """

    def __init__(
        self,
        handles: Sequence[Expr],
        rows: Sequence[int],
        dtype: str,
        head_dim: int,
        form: Form,
        causal: bool,
    ) -> None:
        names = "batch", "pages", "queries", "keys", "heads", "kv_heads", "dim"
        batch, pages, queries, keys, heads, kv_heads, dim = (T.Var(it, "int32") for it in names)
        is_paged = form.keys == "paged"
        of_queries = (batch, queries, heads, dim)
        of_keys = (pages if is_paged else batch, keys, kv_heads, dim)
        shapes = of_queries, of_keys, of_keys, of_queries
        q, k, v, out = (match_view(*it, dtype) for it in zip(handles, shapes, strict=True))
        self.sequences = Sequences(form, causal, q, k)
        self.cap_factor = T.arg("cap_factor", T.float32()) if form.softcap else None
        require(dim <= head_dim, "the head dimension is larger than the config's")
        # With this use on the host, TVM passes the product to the kernel, which needs it too.
        require(batch * queries * heads > 0, "there are no queries")
        self.maps = [TokenMap(q, rows[0], form.ragged)]
        for tensor in (k, v):
            self.maps.append(
                PagedMap(tensor, rows[1], self.sequences.indices)
                if is_paged
                else TokenMap(tensor, rows[1], form.keys == "bounded")
            )
        self.maps.append(result_map(out, form.ragged))
