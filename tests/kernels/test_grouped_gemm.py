"""Groups, batches, block scales and float32 results, against float64 and inside guard zones."""

import itertools

import pytest
import torch

import tirx_prof as tp
from tests.support.products import ACTIVATIONS, FP8
from tirx_prof.kernels.gemm import Config, Form, Problem, candidates, gemm, grouped_gemm, matmul

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GUARD, SENTINEL = 16, -7777.0
RAGGED = (0, 0, 1, 17, 17, 150, 214, 214, 249, 380, 380)


def guarded(device, shape, dtype, guard=torch.nan, flipped=False):
    """A view, and the whole that lies round it on every side."""
    shape = (*shape[:-2], shape[-1], shape[-2]) if flipped else shape
    margins = [1] * (len(shape) - 1) + [GUARD]
    extents = [n + -n % margin + 2 * margin for n, margin in zip(shape, margins, strict=True)]
    whole = torch.full(extents, guard, device=device).to(dtype)
    view = whole[tuple(slice(it, it + n) for n, it in zip(shape, margins, strict=True))]
    return view.mT if flipped else view, whole


def normal(device, *shape, dtype=BF16, flipped=False):
    return guarded(device, shape, dtype, flipped=flipped)[0].copy_(torch.randn(shape))


def block_scales(a, b):
    (m, k), (*groups, n, _) = a.shape, b.shape
    depth, options = -(-k // 128), {"dtype": FP32, "flipped": True}
    scale_a = normal(a.device, m, depth, **options)
    return {
        "scale_a": scale_a,
        "scale_b": normal(a.device, *groups, -(-n // 128), depth, **options),
    }


def scaled(matrix, scales, block_rows):
    rows, k = matrix.shape[-2:]
    if scales is None or scales.ndim < matrix.ndim:
        return matrix.double() * (1 if scales is None else scales.unsqueeze(-1))
    scales = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
    return matrix.double() * scales[..., :rows, :k]


def assert_right(a, b, ends=None, dtype=BF16, functions=(gemm, grouped_gemm), **options):
    """Also that nothing else is written, not even the rows after the last group."""
    x, w = scaled(a, options.get("scale_a"), 1), scaled(b, options.get("scale_b"), 128)
    bias = options.get("bias", w.new_zeros(())).expand(w.shape[:-1])
    out, whole = guarded(a.device, (*a.shape[:-1], b.shape[-2]), dtype, SENTINEL)
    if ends is None:
        functions[0](a, b, out=out, **options)
        exact = x @ w.mT + bias.unsqueeze(-2)
    else:
        functions[1](a, b, torch.tensor(ends, device=a.device).int(), out=out, **options)
        bounds = itertools.pairwise(itertools.accumulate(ends, max, initial=0))
        exact = torch.cat([x[i:j] @ w[g].T + bias[g] for g, (i, j) in enumerate(bounds)])
    exact = ACTIVATIONS[options.get("activation")](exact)
    noise = (2e-2 if a.dtype == FP8 else 1e-4) * a.shape[-1] ** 0.5  # FP8's sums keep 14 bits
    written = out[: len(exact)]
    torch.testing.assert_close(written.double(), exact, rtol=torch.finfo(dtype).eps, atol=noise)
    written.fill_(SENTINEL)
    assert whole.eq(SENTINEL).all()


@pytest.mark.parametrize("config", [Config(tile_n=64, tile_m=64, slabs=2), Config(tile_n=192)])
def test_ragged_empty_and_bad_ends(device, config):
    many = torch.randint(9, (128,), generator=torch.manual_seed(0)).square().floor_divide(9)
    bad = (-5, 90, 20, 2**31 - 1, 100, -(2**31))
    for ends in (RAGGED, many.cumsum(0).tolist(), bad, (0, 0), (400,)):
        a, b = normal(device, 400, 72), normal(device, len(ends), 8 if ends[99:] else 200, 72)
        assert_right(a, b, ends, config=config)


def test_experts_with_a_bias_and_weights_as_k_by_n(device):
    a, b = (
        normal(device, 390, 330, dtype=FP16),
        normal(device, 11, 136, 330, dtype=FP16, flipped=True),
    )
    for bias in (torch.randn(11, 136, device=device), normal(device, 136, dtype=FP32)):
        assert_right(a, b, RAGGED, FP16, bias=bias, activation="silu")


@pytest.mark.parametrize("tile_m", [64, 256])
def test_experts_with_block_scales(device, tile_m):
    a, b = normal(device, 390, 656, dtype=FP8), normal(device, 11, 136, 656, dtype=FP8)
    config = Config("float8_e4m3fn", 128, tile_m=tile_m)
    assert_right(a, b, RAGGED, config=config, **block_scales(a, b))


def test_experts_with_row_scales_and_a_float32_result(device):
    a, b = normal(device, 390, 144, dtype=FP8), normal(device, 11, 72, 144, dtype=FP8)
    scale_a, scale_b = (torch.rand(it.shape[:-1], device=device) for it in (a, b))
    assert_right(a, b, RAGGED, FP32, scale_a=scale_a, scale_b=scale_b)


@pytest.mark.parametrize("tiling", [{"tile_n": 80}, {"tile_n": 48, "tile_m": 64, "split": 2}])
def test_swapped_operands(device, tiling):
    a, b = normal(device, 90, 136), normal(device, 264, 136, flipped="split" in tiling)
    assert_right(a, b, config=Config(swap=True, **tiling), bias=normal(device, 264))


@pytest.mark.parametrize("tiling", [{"cluster": 2}, {"split": 2}, {"passes": 2}], ids=str)
def test_dense_block_scales_with_a_float32_result_and_bias(device, tiling):
    config = Config("float8_e4m3fn", 64, **tiling)
    for m, n, k in ((300, 200, 656), (5, 8, 1300), (1, 136, 16)):
        a, b = normal(device, m, k, dtype=FP8), normal(device, n, k, dtype=FP8)
        bias = normal(device, n, dtype=FP32)
        assert_right(a, b, dtype=FP32, config=config, bias=bias, **block_scales(a, b))


def test_batches(device):
    for batch, m, n, k in ((3, 70, 136, 100), (1, 9, 8, 7), (40, 2, 8, 8)):
        a, b = normal(device, batch, m, k), normal(device, batch, n, k, flipped=True)
        assert_right(a, b, config=(config := Config(tile_n=128)))
    a, b = (torch.randint(4, (2, 3, *it), device=device).to(BF16) for it in ((5, 16), (16, 24)))
    assert torch.equal(matmul(a, b, config=config), a @ b)
    assert torch.equal(matmul(a, b[0, 0]), a @ b[0, 0])
    assert matmul(a[:0], b[:0]).shape == (0, 3, 5, 24)


def test_compiled_with_dynamic_sizes(device):
    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    functions = [torch.compile(it, **options) for it in (gemm, grouped_gemm)]
    for m in (390, 400):
        a, b = normal(device, m, 144, dtype=FP8), normal(device, 11, 136, 144, dtype=FP8)
        config = Config("float8_e4m3fn", 128, tile_m=64)
        assert_right(a, b, RAGGED, BF16, functions, config=config, **block_scales(a, b))
        a, b = normal(device, 3, m // 9, 24), normal(device, 3, 40, 24, flipped=True)
        assert_right(a, b, None, BF16, functions, config=Config(tile_n=128))


@pytest.mark.gpu
def test_a_graph_reads_the_ends_at_each_replay():
    a, b = normal("cuda", 400, 256), normal("cuda", 11, 512, 256)
    ends, graph = torch.zeros(11, device="cuda").int(), torch.cuda.CUDAGraph()
    grouped_gemm(a, b, ends)
    with torch.cuda.graph(graph):
        out = grouped_gemm(a, b, ends)
    ends.copy_(torch.tensor(RAGGED))
    graph.replay()
    assert torch.equal(out[:380], grouped_gemm(a, b, ends)[:380])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_every_config_for_groups_on_a_full_gpu(dtype):
    a, b = normal("cuda", 9000, 1040, dtype=dtype), normal("cuda", 128, 776, 1040, dtype=dtype)
    ends, scales = torch.randint(9000, (128,)).sort()[0].tolist(), dtype == FP8
    form = Form(block_scales=scales, groups="ragged")
    for config in candidates(Problem(9000, 776, 1040, str(dtype)[6:], form, groups=128)):
        assert_right(a, b, ends, config=config, **block_scales(a, b) if scales else {})


A, B, ENDS = torch.zeros(8, 256).to(FP8), torch.zeros(2, 256, 256).to(FP8), torch.ones(2).int()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ends": ENDS.long()}, "ends is an int32 for each of the 2 groups"),
        ({"ends": None}, "ends must be a torch tensor"),
        ({"b": B[0]}, "groups x N x K"),
        ({"scale_b": torch.ones(2, 2)}, r"\(8, 2\) and \(2, 2, 2\) for blocks"),
        ({"fast_accum": True}, "rules out fast_accum"),
        ({"bias": torch.ones(8, 256)}, r"bias must be \(256,\) or \(2, 256\)"),
        ({"out": torch.ones(256, 8).T}, "out must be contiguous along N"),
    ],
)
def test_what_is_refused(change, message):
    with pytest.raises(tp.Error, match=message):
        grouped_gemm(**{"a": A, "b": B, "ends": ENDS} | block_scales(A, B) | change)
