import contextlib
import math
import random

import pytest
import torch
from cuda.bindings import driver
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import tirx_prof as tp
from bench.workloads.attention_peers import exact_decode, exact_prefill, unpaged
from tirx_prof.kernels.attention import PagedCache, api, decode, decode_plan, prefill
from tirx_prof.kernels.gemm import Config, gemm

pytestmark = pytest.mark.gpu
GUARD = 4096
KINDS = [(torch.bfloat16, 128), (torch.bfloat16, 64), (torch.float16, 128), (torch.float16, 64)]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def peer(q, k, v, causal=False, scale=None):
    """torch's FlashAttention, on the queries that see a key."""
    q = q[:, -k.shape[1] :] if causal else q
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (k, v))
    mask = causal_lower_right(q.shape[1], k.shape[2]) if causal else None
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q.transpose(1, 2), k, v, mask, scale=scale).transpose(1, 2)


@contextlib.contextmanager
def broken_capture():
    """A launch on the default stream fails while a blocking stream is being captured."""
    stream = driver.cuStreamCreate(0)[1]
    driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    yield
    driver.cuStreamEndCapture(stream)
    driver.cuStreamDestroy(stream)


def guarded(like):
    memory = torch.full((like.numel() + 2 * GUARD,), math.nan, device="cuda", dtype=like.dtype)
    return memory, memory[GUARD:-GUARD].view(like.shape)


def assert_as_good(memory, out, lse, exact, exact_lse, peer_error):
    assert memory[:GUARD].isnan().all()
    assert memory[-GUARD:].isnan().all()
    error = out.double() - exact
    assert error.norm() <= 2 * peer_error.norm()
    assert error.abs().max() <= max(
        2 * peer_error.abs().max(), torch.finfo(out.dtype).eps * exact.abs().max()
    )
    assert not out[exact_lse == -math.inf].any()
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=2e-4)


def check_prefill(q, k, v, causal, scale=None):
    memory, out = guarded(q)
    _, lse = prefill(q, k, v, causal=causal, scale=scale, return_lse=True, out=out)
    exact, exact_lse = exact_prefill(q, k, v, causal, scale)
    theirs = peer(q, k, v, causal, scale)
    assert_as_good(memory, out, lse, exact, exact_lse, theirs - exact[:, -theirs.shape[1] :])
    assert torch.equal(prefill(q, k, v, causal=causal, scale=scale), out)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), KINDS)
@pytest.mark.smoke(dtype=torch.bfloat16, dim=128, causal=True)
def test_prefill(dtype, dim, causal):
    torch.manual_seed(0)
    draw = random.Random(dim)
    lengths = (1, 127, 129, 4097)
    shapes = [(2, queries, keys, 6, 2) for queries in lengths for keys in lengths]
    shapes += [(1, 20_000, 300, 3, 1), (5, 1100, 1100, 7, 7), (70, 64, 64, 5, 5)]
    shapes += [
        (draw.randint(1, 9), draw.randint(1, 1500), draw.randint(1, 1500), 8, 4) for _ in range(6)
    ]
    for batch, queries, keys, heads, kv_heads in shapes:
        k, v = (normal(batch, keys, kv_heads, dim, dtype=dtype) for _ in "kv")
        check_prefill(normal(batch, queries, heads, dim, dtype=dtype), k, v, causal)

    q, k, v = (normal(2, 900, 4, dim, dtype=dtype) for _ in "qkv")
    for scale in (1e-3, 1.0, 30.0):
        check_prefill(q, k, v, causal, scale)
    for ramp in (torch.linspace(0, 40, 900), torch.linspace(40, 0, 900)):  # maxima that keep moving
        check_prefill(q.abs(), (k + ramp.cuda()[:, None, None]).to(dtype), v, causal)


def test_a_new_length_needs_no_new_compile():
    def run(length):
        prefill(*(normal(1, length, 2, 128) for _ in "qkv"), causal=True)

    run(100)
    builds = api.build_kernel.cache_info().currsize
    for length in (1, 777, 5000, 20_000):
        run(length)
    assert api.build_kernel.cache_info().currsize == builds


def test_prefill_without_keys_or_queries():
    out, lse = prefill(
        normal(1, 3, 2, 64), normal(1, 0, 2, 64), normal(1, 0, 2, 64), return_lse=True
    )
    assert (out.shape, out.any(), lse.unique().tolist()) == ((1, 3, 2, 64), False, [-math.inf])
    assert prefill(normal(1, 0, 2, 64), normal(1, 5, 2, 64), normal(1, 5, 2, 64)).shape == (
        1,
        0,
        2,
        64,
    )


def paged(lengths, kv_heads, dim, dtype=torch.bfloat16, page_size=16, layout="NHD"):
    """Shuffled pages, in which everything beyond a request's length is NaN."""
    counts = [-(-length // page_size) for length in lengths]
    indptr = torch.tensor([0, *counts]).cumsum(0)
    indices = torch.randperm(sum(counts) + 3)[: sum(counts)]
    kv = torch.full(
        (sum(counts) + 3, 2, page_size, kv_heads, dim), math.nan, device="cuda", dtype=dtype
    )
    starts = (indptr[:-1] * page_size).tolist()
    token = torch.cat([torch.arange(s, s + n) for s, n in zip(starts, lengths, strict=True)])
    kv[indices[token // page_size], :, token % page_size] = normal(
        len(token), 2, kv_heads, dim, dtype=dtype
    )
    tails = torch.tensor([(length - 1) % page_size + 1 if length else 0 for length in lengths])
    table = (part.to("cuda", torch.int32) for part in (indptr, indices, tails))
    return PagedCache(kv if layout == "NHD" else kv.transpose(2, 3).contiguous(), *table, layout)


def check_decode(q, cache, scale=None):
    memory, out = guarded(q)
    _, lse = decode(q, cache, scale=scale, return_lse=True, out=out)
    exact, exact_lse = exact_decode(q, cache, scale)
    errors = [
        peer(q[index, None, None], k[None], v[None], scale=scale)[0, 0] - exact[index]
        for index, (k, v) in enumerate(unpaged(cache))
        if len(k)
    ]
    assert_as_good(memory, out, lse, exact, exact_lse, torch.stack(errors))


@pytest.mark.parametrize(("dtype", "dim"), KINDS)
@pytest.mark.smoke(dtype=torch.bfloat16, dim=128)
def test_decode(dtype, dim):
    torch.manual_seed(0)
    draw = random.Random(dim)
    many = [draw.choice([1, 16, draw.randint(1, 900)]) * (draw.random() < 0.1) for _ in range(1100)]
    for lengths, heads, kv_heads, page_size, layout in [
        ([1], 8, 2, 16, "NHD"),
        ([0, 1, 127, 0, 0, 129, 4097, 0], 32, 8, 16, "NHD"),
        ([1, 127, 129, 4097], 6, 6, 1, "NHD"),
        ([70_001], 14, 2, 64, "HND"),
        ([5, 30_000, 64, 64, 0], 40, 1, 7, "HND"),
        ([128] * 66 + [0], 16, 8, 128, "NHD"),
        (many, 4, 2, 16, "NHD"),
    ]:
        cache = paged(lengths, kv_heads, dim, dtype, page_size, layout)
        check_decode(normal(len(lengths), heads, dim, dtype=dtype), cache)
    check_decode(normal(3, 8, dim, dtype=dtype), paged([9000, 17, 300], 2, dim, dtype), scale=30.0)


@pytest.mark.parametrize(("dtype", "dim"), KINDS)
def test_huge_scores_pick_their_keys_as_float64_does(dtype, dim):
    """Whole numbers times a power of two give exact scores, and so exact ties."""
    torch.manual_seed(0)
    size = 2.0**12 if dtype == torch.float16 else 2.0**40
    cache, q = paged([3000, 40, 700], 2, dim, dtype), normal(3, 8, dim, dtype=dtype).round() * size
    cache.keys.round_().mul_(size)
    for same_keys in (False, True):
        if same_keys:
            cache.keys.fill_(size)
        for scale in (None, 0.37):
            pairs = [
                (decode(q, cache, scale=scale, return_lse=True), exact_decode(q, cache, scale))
            ]
            k, v = (it[None].contiguous() for it in unpaged(cache)[2])
            queries = normal(1, 300, 8, dim, dtype=dtype).round() * size
            queries[:, ::3] /= (
                size**2 if dtype == torch.bfloat16 else math.inf
            )  # small rows between
            for causal in (False, True):
                ours = prefill(queries, k, v, causal=causal, scale=scale, return_lse=True)
                pairs.append((ours, exact_prefill(queries, k, v, causal, scale)))
            for (out, lse), (exact, exact_lse) in pairs:
                torch.testing.assert_close(out.double(), exact, rtol=0, atol=0.02)
                torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=2e-4)


def test_out_may_not_overlap_the_cache_in_a_first_or_a_repeated_decode():
    q, cache = normal(2, 8, 64), paged([300, 17], 2, 64)
    last_page = cache.values[-1].flatten()[: q.numel()].view_as(q)
    for _ in range(2):
        with pytest.raises(tp.Error, match="out overlaps values"):
            decode(q, cache, out=last_page)
        decode(q, cache, out=torch.empty_like(q))


def test_a_launch_that_fails_is_not_repeated_and_keeps_no_scratch():
    q, cache = normal(2, 8, 64), paged([300, 17], 2, 64)
    a, c, out, config = normal(128, 512), normal(128, 128), q.clone(), Config(tile_n=128, passes=2)
    for call in (lambda: decode(q, cache, out=out), lambda: gemm(a, a, out=c, config=config)):
        call()
        before = torch.cuda.memory_stats()
        with broken_capture(), pytest.raises(tp.DeviceError):
            call()
        after = torch.cuda.memory_stats()
        assert after["allocation.all.allocated"] == before["allocation.all.allocated"] + 1
        assert after["allocation.all.current"] == before["allocation.all.current"]


def test_decode_of_empty_requests_only():
    out, lse = decode(normal(2, 4, 64), paged([0, 0], 2, 64), return_lse=True)
    assert (out.any(), lse.unique().tolist()) == (False, [-math.inf])


@pytest.mark.parametrize(("page_size", "kv_heads"), [(16, 2), (1, 1)])
def test_a_repeated_decode_gives_the_same_bits_in_either_layout(page_size, kv_heads, monkeypatch):
    q, first = normal(2, 8, 64), paged([3000, 17], kv_heads, 64, page_size=page_size)
    keys, values, *table = first.tensors.values()
    turned = tuple(half.transpose(1, 2).contiguous() for half in (keys, values))
    expected = api.prepare_decode(q, first).run(return_lse=True)
    decode(q, first)
    decode(q, first, return_lse=True)
    for cache in (first, PagedCache(turned, *table, "HND")):
        decode(q, cache, out=torch.empty_like(q))
    monkeypatch.delattr(decode_plan, "plan_decode")  # so only the quick path can answer
    held_bytes = torch.cuda.memory_allocated()
    for cache in (first, PagedCache(turned, *table, "HND")):
        torch.testing.assert_close(decode(q, cache, return_lse=True), expected, rtol=0, atol=0)
        assert torch.equal(decode(q, cache, out=torch.empty_like(q)), expected[0])
    assert torch.cuda.memory_allocated() == held_bytes


def test_a_repeated_decode_still_checks_its_operands():
    q, tensors = normal(2, 8, 64), paged([300, 17], 2, 64).tensors
    keys, indptr = tensors["keys"], tensors["indptr"]
    shifted = normal(keys.numel() + 1)[1:].view(keys.shape)
    padded = normal(*keys.shape[:-1], 68)[..., :64]

    def call(**changes):
        return torch.ops.tirx_prof.decode(**{"q": q} | tensors | changes)

    expected = call()
    for changes, message in [
        ({"q": normal(q.numel() + 1)[1:].view_as(q)}, "q is not aligned"),
        ({"q": normal(2, 8, 128)[..., ::2]}, "q has strides"),
        ({"q": q.clone().requires_grad_()}, "q needs a gradient"),
        ({"keys": shifted, "values": shifted}, "aligned to 16 bytes"),
        ({"keys": padded, "values": padded}, "aligned to 16 bytes"),
        ({"values": keys.contiguous()}, "same shape and strides"),
        ({"values": keys.view(torch.float16)}, "values is torch.float16"),
        ({"indptr": indptr[:2]}, "indptr has 2 entries"),
        ({"indptr": indptr.long()}, "indptr must be"),
        ({"indptr": indptr.cpu()}, "indptr is on cpu"),
    ]:
        with pytest.raises(tp.Error, match=message):
            call(**changes)
    assert not call(indices=indptr[:0], indptr=indptr * 0).any()
    assert torch.equal(call(), expected)


def test_a_graph_follows_a_page_table_that_changes():
    cache, q = paged([5000, 300], 2, 128), normal(2, 8, 128)
    decode(q, cache)
    dense = [normal(1, 300, 2, 128) for _ in "qkv"]
    expected = prefill(*dense)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = decode(q, cache), prefill(*dense)
    cache.last_page_len -= 3
    graph.replay()
    assert torch.equal(outputs[0], decode(q, cache))
    assert torch.equal(outputs[1], expected)


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_probes_change_no_bit_and_masked_tiles_are_skipped(mode):
    q, k, v = (normal(1, 1024, 20, 128) for _ in "qkv")
    call = api.prepare_prefill(q, k, v, causal=True)
    summary = tp.profile(api.make_kernel(call.config), mode)(*call.launches["prefill"]).summary()
    assert torch.equal(call.out, prefill(q, k, v, causal=True))
    assert summary.row("softmax").count == 2 * 20 * sum(range(1, 9))

    cache, q = paged([40_000], 8, 128), normal(1, 32, 128)
    call = api.prepare_decode(q, cache)
    capture = tp.profile(api.make_kernel(call.config), mode)["decode"](*call.launches["decode"])
    api.build_kernel(call.config)["merge"](*call.launches["merge"])
    assert torch.equal(call.out, decode(q, cache))
    assert capture.summary().row("attend").count == 8 * 40_000 // 16
