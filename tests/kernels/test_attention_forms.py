"""Ragged, padded and paged attention, windows and soft caps, in the emulator and on a GPU."""

import math

import pytest
import torch

import tirx_prof as tp
from tests.kernels.attention_cases import assert_attends, cache_of, ints, normal, packed
from tirx_prof.kernels.attention import BlockTableCache, api, decode, prefill

pytestmark = pytest.mark.compiler
CAUSAL = {"causal": True}
EVERYTHING = {"causal": True, "window": 70, "softcap": 2.0, "scale": 0.3}


def draw(device, queries, keys, dim, heads=4, kv_heads=2, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = ((queries, heads), (keys, kv_heads), (keys, kv_heads))
    return [[normal(device, n, h, dim, dtype=dtype) for n in lengths] for lengths, h in shapes]


@pytest.mark.parametrize(("dim", "options"), [(128, CAUSAL), (40, {}), (256, EVERYTHING)])
def test_a_ragged_batch_keeps_its_sequences_apart(device, dim, options):
    qs, ks, vs = draw(device, [0, 1, 300, 0, 17, 129, 40, 5], [3, 1, 300, 0, 270, 70, 40, 0], dim)
    for it in (qs, ks, vs):
        it[6].fill_(math.nan)
    (q, cu_q, rows), (k, cu_k, _), (v, _, _) = packed(qs), packed(ks, 0), packed(vs, 0)
    out, lse = prefill(q, k, v, cu_seqlens=cu_q, cu_seqlens_k=cu_k, return_lse=True, **options)
    for index in (1, 2, 4, 5, 7):
        assert_attends(
            out[rows[index]], lse[rows[index]], qs[index], ks[index], vs[index], **options
        )
    for padding in (slice(3), slice(-21, None)):
        assert (out[padding].any(), lse[padding].unique().tolist()) == (False, [-math.inf])


def test_no_table_leads_outside_a_tensor_or_needs_a_new_build(device):
    q, k, v = (normal(device, 2, 200, 128) for _ in "qkv")
    memory = torch.full((2, 240, 128), 7.0, dtype=q.dtype, device=device)
    for bounds in ([0, 200], [-50, 90, 10**9], [150, 20, 180, 0], [0, 0], [0, 1, 2, 200]):
        cu_seqlens = ints(bounds, device)
        out = prefill(
            q, k, v, causal=True, cu_seqlens=cu_seqlens, layout="HND", out=memory[:, 20:220]
        )
        assert out.isfinite().all()
        assert (memory[:, :20] == 7).all() & (memory[:, 220:] == 7).all()
        if bounds == [0, 200]:
            builds = api.build_kernel.cache_info().currsize
    assert api.build_kernel.cache_info().currsize == builds


def test_narrow_heads_take_any_length_without_a_new_build(device):
    builds = set()
    for queries, keys in ((197, 197), (130, 300), (257, 140), (400, 400), (500, 520), (3, 70)):
        q, k, v = map(torch.stack, draw(device, [queries] * 2, [keys] * 2, 64, 2, 1))
        out, lse = prefill(q, k, v, causal=True, return_lse=True)
        for i in range(2):
            assert_attends(out[i], lse[i], q[i], k[i], v[i], causal=True)
        builds.add(api.build_kernel.cache_info().currsize)
    assert len(builds) == 1


@pytest.mark.parametrize(("dim", "options"), [(64, CAUSAL), (128, {})])
def test_a_key_range_hides_padding(device, dim, options):
    ranges = [(0, 300), (131, 300), (5, 140), (77, 77)]
    q, k, v = map(torch.stack, draw(device, [270] * 4, [300] * 4, dim))
    for index, (start, end) in enumerate(ranges):
        k[index, :start] = k[index, end:] = v[index, :start] = v[index, end:] = math.nan
    out, lse = prefill(q, k, v, key_range=ints(ranges, device), return_lse=True, **options)
    for i, (start, end) in enumerate(ranges):
        assert_attends(out[i], lse[i], q[i], k[i, start:end], v[i, start:end], **options)


def test_a_window_skips_the_tiles_that_it_hides(device):
    q, k, v = map(torch.stack, draw(device, [200], [900], 192, 2, 1, torch.float16))
    hidden = v.clone()
    hidden[:, :320] = math.nan
    for window in (1, 64, 129, 380):
        out, lse = prefill(q, k, hidden, causal=True, window=window, return_lse=True)
        assert_attends(out[0], lse[0], q[0], k[0], v[0], causal=True, window=window)


@pytest.mark.parametrize(("dim", "options"), [(128, EVERYTHING), (64, CAUSAL)])
def test_prefill_reads_pages_of_any_size(device, dim, options):
    qs, ks, vs = draw(device, [140, 0, 3, 20, 2], [333, 9, 3, 128, 0], dim, 2, 1)
    q, cu_seqlens, rows = packed(qs)
    for how in ((16,), (1,), (24, "HND", True), (7, "NHD", True), (256, "HND")):
        cache = cache_of(ks, vs, *how)
        out, lse = prefill(q, cache, cu_seqlens=cu_seqlens, return_lse=True, **options)
        for row, *sequence in zip(rows, qs, ks, vs, strict=True):
            assert_attends(out[row], lse[row], *sequence, **options)


@pytest.mark.parametrize(
    ("dim", "tokens", "options"),
    [(128, 5, {}), (80, 3, {"window": 70, "softcap": 2.0}), (256, 1, {"window": 1}), (8, 90, {})],
)
def test_decode_takes_several_tokens_of_a_view(device, dim, tokens, options):
    lengths = [700, 0, 2, 70, 17]
    qs, ks, vs = draw(device, [tokens] * 5, lengths, dim, 12)
    q = torch.stack(qs)[:, :, 2:10]
    for how in ((16,), (5, "HND", True)):
        out, lse = decode(q, cache_of(ks, vs, *how), return_lse=True, **options)
        for it in zip(out, lse, q, ks, vs, strict=True):
            assert_attends(*it, causal=True, **options)


def test_pages_before_a_window_may_be_gone(device):
    qs, ks, vs = draw(device, [4, 4], [400, 100], 128)
    cache, q = cache_of(ks, vs, 16, is_2d=True), torch.stack(qs)
    cache.keys[cache.block_table[0, :20]] = cache.values[cache.block_table[0, :20]] = math.nan
    cache.block_table[0, :10] = -1
    for results in (
        decode(q, cache, window=70, return_lse=True),
        prefill(q, cache, causal=True, window=70, return_lse=True),
    ):
        for it in zip(*results, q, ks, vs, strict=True):
            assert_attends(*it, causal=True, window=70)


@pytest.mark.parametrize("dim", [128, 256])
def test_decode_follows_a_block_table_and_takes_dense_tensors(device, dim):
    qs, ks, vs = draw(device, [1] * 40, [100] * 40, dim)
    cache, q = cache_of(ks, vs, 16, is_2d=True), torch.cat(qs)
    for length in (100, 33):
        cache.lengths.fill_(length)
        k, v = (torch.stack(it)[:, :length] for it in (ks, vs))
        for source in (cache, (k, v)):
            for it in zip(*decode(q, source, return_lse=True), q, k, v, strict=True):
                assert_attends(*(part[None] for part in it[:3]), *it[3:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 4}, "pass causal=True"),
        ({"window": 0, "causal": True}, "window is the number of keys"),
        ({"softcap": -1}, "softcap must be a positive"),
        ({"cu_seqlens": [0, 4]}, "cu_seqlens must be a torch tensor"),
        ({"cu_seqlens": ints([0, 4], "cpu")}, r"with cu_seqlens, q is \[tokens, heads, dim\]"),
        ({"cu_seqlens_k": ints([0, 4], "cpu")}, "cu_seqlens_k goes with cu_seqlens"),
        (
            {"key_range": torch.tensor([[0, 4]])},
            "key_range must be a contiguous 2-D tensor of int32",
        ),
        ({"key_range": ints([[0, 4]] * 2, "cpu")}, r"key_range must be \(1, 2\)"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(tp.Error, match=message):
        prefill(*normal("cpu", 3, 1, 4, 2, 64), **options)


@pytest.mark.parametrize(
    ("table", "lengths", "message"),
    [
        ([[0, 3]], [5], "block_table names page 3"),
        ([[0, 1]], [9], r"lengths\[0\] is 9"),
        ([[0, 1]], [1, 1], "1 rows for 2 lengths"),
        ([0, 1], [1], "2-D tensor of int32"),
    ],
)
def test_a_bad_block_table_is_named(table, lengths, message):
    with pytest.raises(tp.Error, match=message):
        BlockTableCache(normal("cpu", 3, 2, 4, 2, 64), ints(table, "cpu"), ints(lengths, "cpu"))


def test_a_block_table_of_one_column_may_have_any_stride(device):
    q, kv, lengths = normal(device, 2, 2, 64), normal(device, 3, 2, 16, 2, 64), ints([3, 4], device)
    table = ints([[0, 1], [2, 2]], device).T[:, :1]
    found, expected = (
        decode(q, BlockTableCache(kv, it, lengths)) for it in (table, ints([[0], [1]], device))
    )
    assert torch.equal(found, expected)
