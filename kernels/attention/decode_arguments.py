"""The arguments that decode's two kernels share, and the checks that their host code makes."""

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr
from tirx_prof.kernels.addresses import buffer_at
from tirx_prof.kernels.attention.paged_cache import MOST_TOKENS
from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES, on_host, require
from tirx_prof.kernels.hopper.shared import ELEMENT_BYTES


def scratch_floats(slots: int, batch: int, heads: int, head_dim: int) -> int:
    """How many floats of scratch a decode needs; `DecodeArguments` gives their layout."""
    return slots * heads * (head_dim + 2) + batch * heads


@T.meta_class
class DecodeArguments:
    """Declares the parameters of the decode or the merge function, so create it first.

    They are q, a `PagedCache`'s five tensors and the output; the addresses of the log-sum-exps (or
    0) and of the scratch; and `scale`, `blocks`, `team` and `slots`. The scratch holds each slot's
    partial outputs, then their maxima and totals, then log-sum-exps that nobody asked for.

    If `general`, q is any view of `[batch, tokens, heads, dim]`, with a `dim` up to `head_dim`, and
    `window` and `cap_factor` follow. `heads` then counts the heads of all tokens together.
    """

    def __init__(self, dtype: str, head_dim: int, general: bool = False) -> None:
        self.batch, self.heads, listed = T.int32(), T.int32(), T.int32()
        batch, heads, (pages, page_size, kv_heads) = self.batch, self.heads, _int64s(3)
        self.dim = T.int32() if general else head_dim
        rows = (batch, heads, self.dim)
        shape = (pages, page_size, kv_heads, T.int64() if general else T.int64(head_dim))
        strides = (*_int64s(3), T.int64(1))
        parameters = {
            "q": T.Buffer(rows, dtype, align=1),
            "keys": T.Buffer(shape, dtype, strides=strides, align=1),
            "values": T.Buffer(shape, dtype, strides=strides, align=1),
            "indptr": T.Buffer((batch + 1,), "int32", align=4),
            "indices": T.Buffer((listed,), "int32", align=4),
            "last_page_len": T.Buffer((batch,), "int32", align=4),
            "out": T.Buffer(rows, dtype, align=1),
            **dict(zip(("lse", "scratch"), _int64s(2), strict=True)),
            "scale": T.float32(),
            **{name: T.int32() for name in ("blocks", "team", "slots")},
        }
        if general:
            self.tokens, self.token_heads = T.int32(), T.int32()
            q_shape, q_strides = (batch, self.tokens, self.token_heads, self.dim), _int32s(3)
            parameters["q"] = T.Buffer(q_shape, dtype, strides=(*q_strides, 1), align=1)
            parameters |= {"window": T.int32(), "cap_factor": T.float32()}
        self.all = [T.arg(name, parameter) for name, parameter in parameters.items()]
        q, keys, values, self.indptr, self.indices, self.last_page_len, self.out = self.all[:7]
        lse, scratch, self.scale, self.blocks, self.team, self.slots = self.all[7:13]

        q_at, self.keys, self.values, out_at = (
            on_host(it.data) for it in (q, keys, values, self.out)
        )
        self.byte_strides = [on_host(stride * ELEMENT_BYTES) for stride in strides[:3]]
        page, token, head = self.byte_strides
        bits = q_at | self.keys | self.values | out_at | page | token | head
        require(bits % TMA_ALIGNMENT_BYTES == 0, "an operand is not aligned to 16 bytes")
        require(listed > 0, "there are no pages")
        require(listed * page_size <= MOST_TOKENS, "there are too many tokens")
        self.page_size, self.kv_heads = T.Cast("int32", page_size), T.Cast("int32", kv_heads)
        if general:
            require(shape[3] == self.dim, "q and the cache differ in their head dimension")
            require(self.dim <= head_dim, "the head dimension is larger than the config's")
            require(heads == self.tokens * self.token_heads, "out has other rows than q")
            self.q_at, self.q_strides = q_at, q_strides
            self.window, self.cap_factor = self.all[13:]
        else:
            self.q_pairs = buffer_at(q_at, (batch, heads, head_dim // 2), "uint32")

        row_bytes = T.Cast("int64", self.slots) * heads * 4
        spare = scratch + row_bytes * (head_dim + 2)
        self.partial_out = buffer_at(scratch, (self.slots, heads, head_dim))
        self.partial_sums = buffer_at(
            on_host(scratch + row_bytes * head_dim), (self.slots, heads, 2)
        )
        self.log_sums = buffer_at(on_host(T.Select(lse == 0, spare, lse)), (batch, heads))


def _int32s(count: int) -> list[Expr]:
    return [T.int32() for _ in range(count)]


def _int64s(count: int) -> list[Expr]:
    return [T.int64() for _ in range(count)]
