"""The first kernel of the backward pass, which gives each query the two numbers that dS needs.

They are its log-sum-exp in base 2, and delta: the dot product of its output and the output's
gradient, less the gradient of the log-sum-exp.
"""

import math

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr, PrimFunc
from tirx_prof.kernels.addresses import buffer_at
from tirx_prof.kernels.attention.token_maps import address_in, view_parameter
from tirx_prof.kernels.hopper.softmax import LOG2_E
from tirx_prof.kernels.hopper.threads import WHOLE_WARP

TERMS = 4  # floats in a row, of which two are used: TMA moves no less than 16 bytes
_THREADS = 256


def _eight_floats(tensor: Buffer, *at: Expr) -> list[Expr]:
    words = T.alloc_local((4,), "uint32")
    T.evaluate(T.ptx["ld.global.v4.b32"](*(words[i] for i in range(4)), address_in(tensor, *at)))
    halves = (T.Cast("uint16", words[i // 2] >> T.uint32(i % 2 * 16)) for i in range(8))
    return [T.Cast("float32", T.reinterpret(str(tensor.dtype), it)) for it in halves]


def _dot(one: Buffer, other: Buffer, *at: Expr) -> Expr:
    pairs = zip(_eight_floats(one, *at), _eight_floats(other, *at), strict=True)
    return sum(a * b for a, b in pairs)


def _parameters(dtype: str) -> tuple[Buffer, ...]:
    rows, dim = [T.int32() for _ in range(3)], T.int32()
    return (
        view_parameter("out", (*rows, dim), dtype),
        view_parameter("d_out", (*rows, dim), dtype),
        view_parameter("terms", (*rows, TERMS), "float32"),
        T.arg("lse", T.Buffer(rows, "float32", align=4)),
    )


def make_row_terms(dtype: str, head_dim: int) -> PrimFunc:
    """The kernel, whose arguments are d_lse's address or 0, out, d_out, terms and lse."""
    lanes = head_dim // 8

    @T.prim_func
    def row_terms(d_lse_at: T.int64) -> None:
        out, d_out, terms, lse = T.meta_var(_parameters(dtype))
        batch, queries, heads, dim = T.meta_var(tuple(out.shape))
        d_lse = buffer_at(d_lse_at, (batch, queries, heads))

        T.device_entry()
        block = T.cta_id([T.ceildiv(batch * queries * heads, _THREADS // lanes)])
        thread = T.thread_id([_THREADS])
        row = block * (_THREADS // lanes) + thread // lanes
        token, head = T.truncdiv(row, heads), T.truncmod(row, heads)
        at = T.meta_var((T.truncdiv(token, queries), T.truncmod(token, queries), head))
        delta = T.float32(0)
        if at[0] < batch and thread % lanes * 8 < dim:
            delta = _dot(out, d_out, *at, thread % lanes * 8)
        for bit in T.unroll(lanes.bit_length() - 1):
            delta = delta + T.tvm_warp_shuffle_xor(T.uint32(WHOLE_WARP), delta, 1 << bit, 32, 32)
        if at[0] < batch and thread % lanes == 0:
            if d_lse_at != 0:
                delta = delta - d_lse[at]
            # All scores of a query that sees no key are masked, so any finite number will do.
            is_blind = lse[at] == T.float32(-math.inf)
            log2_sum = T.Select(is_blind, T.float32(0), lse[at] * T.float32(LOG2_E))
            delta = T.Select(is_blind, T.float32(0), delta)
            T.ptx["st.global.v4.f32"](address_in(terms, *at, 0), log2_sum, delta, log2_sum, delta)

    return row_terms
