"""Both kernels of decode behind one host function, which checks layouts far quicker than Python."""

from tvm.script import tirx as T

from tirx_prof.codegen.tvm_compat import IRModule, PrimFunc
from tirx_prof.kernels.attention.decode_kernel import Config
from tirx_prof.kernels.attention.paged_cache import MOST_TOKENS
from tirx_prof.kernels.hopper.shared import ELEMENT_BYTES
from tirx_prof.kernels.operands import TMA_ALIGNMENT_BYTES

ENTRY = "decode_and_merge"


def with_entry(module: IRModule, config: Config) -> IRModule:
    """The module of `decode_kernel.make_kernel`, with the function `ENTRY` added."""
    module[ENTRY] = _make_entry(config.dtype, config.head_dim)
    return module


def _make_entry(dtype: str, head_dim: int) -> PrimFunc:
    @T.prim_func
    def decode_and_merge(
        q: T.handle,
        keys: T.handle,
        values: T.handle,
        indptr: T.handle,
        indices: T.handle,
        last_page_len: T.handle,
        o: T.handle,
        # TVM's host code cannot turn a tensor's pointer into a number.
        q_at: T.int64,
        keys_at: T.int64,
        values_at: T.int64,
        indptr_at: T.int64,
        last_page_len_at: T.int64,
        lse: T.int64,
        partial_o: T.int64,
        partial_lse: T.int64,
        scale: T.float32,
        blocks: T.int32,
        team: T.int32,
        slots: T.int32,
    ) -> None:
        batch, heads, listed = T.int32(), T.int32(), T.int32()
        pages, page_size, kv_heads = T.int64(), T.int64(), T.int64()
        shape = T.meta_var((pages, page_size, kv_heads, T.int64(head_dim)))
        page, token, head = T.int64(), T.int64(), T.int64()
        strides = T.meta_var((page, token, head, T.int64(1)))
        _q = T.match_buffer(q, (batch, heads, head_dim), dtype, align=16)
        _keys = T.match_buffer(keys, shape, dtype, strides=strides, align=16)
        _values = T.match_buffer(values, shape, dtype, strides=strides, align=16)
        bounds = T.match_buffer(indptr, (batch + 1,), "int32", align=4)
        page_ids = T.match_buffer(indices, (listed,), "int32", align=4)
        tails = T.match_buffer(last_page_len, (batch,), "int32", align=4)
        output = T.match_buffer(o, (batch, heads, head_dim), dtype, align=16)

        bits = T.meta_var(q_at | keys_at | values_at | (page | token | head) * ELEMENT_BYTES)
        assert bits % TMA_ALIGNMENT_BYTES == 0, "an operand is not aligned"
        assert listed > 0, "there are no pages"
        assert listed * page_size <= MOST_TOKENS, "there are too many tokens"
        byte_strides = T.meta_var([stride * ELEMENT_BYTES for stride in strides[:3]])
        own = T.meta_var((q_at, page_ids, keys_at, values_at, *byte_strides, kv_heads))
        shared = T.meta_var((page_size, output, slots, lse, partial_o, partial_lse))
        T.call_cpacked("decode", *own, scale, blocks, bounds, tails, *shared)
        T.call_cpacked("merge", team, indptr_at, last_page_len_at, *shared)

    return decode_and_merge
