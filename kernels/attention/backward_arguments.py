"""The tensors of the backward pass as its kernels see them."""

from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.kernels.attention.query_sums import SUM_BOX
from tirx_prof.kernels.attention.row_terms import TERMS
from tirx_prof.kernels.attention.sequences import Sequences
from tirx_prof.kernels.attention.token_maps import TokenMap, result_map, view_parameter


@T.meta_class
class BackwardTensors:
    """Adds q, k, v, dO, the row terms, the results, and `Sequences` to a function's parameters.

    A kernel `of_keys` has the `results` dK and dV, followed by the float32 `sums` of dQ unless it
    is deterministic. The other kernel has dQ. `own` are the maps of what a block holds, and `other`
    those of what it streams.
    """

    def __init__(self, config: Any, of_keys: bool, tile_rows: int) -> None:
        names = "batch", "queries", "keys", "heads", "kv_heads", "dim"
        batch, queries, keys, heads, kv_heads, dim = (T.Var(it, "int32") for it in names)
        self.of_keys, form = of_keys, config.form

        def like_q(name: str, dtype: str = config.dtype, width: Expr = dim) -> Buffer:
            return view_parameter(name, (batch, queries, heads, width), dtype)

        def like_k(name: str) -> Buffer:
            return view_parameter(name, (batch, keys, kv_heads, dim), config.dtype)

        q, k, v, d_out = like_q("q"), like_k("k"), like_k("v"), like_q("d_out")
        terms = like_q("terms", "float32", TERMS)
        results = [like_k("dk"), like_k("dv")] if of_keys else [like_q("dq")]
        sums = like_q("sums", "float32") if of_keys and not config.deterministic else None
        self.sequences = Sequences(form, config.causal, q, k)

        key_rows, query_rows = (tile_rows, config.step_rows)[:: 1 if of_keys else -1]
        key_maps = [TokenMap(it, key_rows, form.keys == "bounded") for it in (k, v)]
        query_maps = [TokenMap(it, query_rows, form.ragged) for it in (q, d_out)]
        query_maps.append(TokenMap(terms, query_rows, form.ragged, TERMS))
        self.own, self.other = (key_maps, query_maps) if of_keys else (query_maps, key_maps)
        self.results = [result_map(it, self.own[0].is_clipped) for it in results]
        self.sums = None if sums is None else TokenMap(sums, SUM_BOX[0], form.ragged, SUM_BOX[1])
