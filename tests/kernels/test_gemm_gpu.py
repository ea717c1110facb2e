import dataclasses
import gc
import random

import pytest
import torch

import tirx_prof as tp
from bench.overhead import counted_steps
from tests.support.products import FP8, assert_right, operands, random_options
from tirx_prof.kernels.gemm import (
    Config,
    Form,
    Problem,
    build_kernel,
    candidates,
    gemm,
    make_kernel,
    matmul,
    prepare,
    space,
)
from tirx_prof.support.gpu import require_gpu

pytestmark = pytest.mark.gpu
SHARES = 12
TWO_PASSES = Config(tile_n=128, passes=2)


def random_shape(draw, most=3000):
    m, n, k = (draw.choice([1, 9, 70, 300, most]) // 2 + draw.randint(1, most // 9) for _ in "mnk")
    return m, n + -n % 8, k


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (127, 264, 72), (129, 8, 4096), (2048, 2048, 2048), (3000, 5000, 2504)]
)
def test_against_float64(shape, dtype):
    assert_right(*operands(*shape, dtype))


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("tile_n", [64, 128, 256])
def test_a_given_config_on_random_shapes(tile_n, cluster):
    draw = random.Random(tile_n + cluster)
    for _ in range(8):
        shape = draw.randint(1, 6000), 8 * draw.randint(1, 700), 8 * draw.randint(1, 50)
        assert_right(*operands(*shape), config=Config(tile_n=tile_n, cluster=cluster))


@pytest.mark.parametrize("share", range(SHARES))
def test_the_narrowest_the_widest_and_another_config_of_each_family(share):
    draw = random.Random(share)
    families = space._families("bfloat16", Form(), False, True)[share::SHARES]
    for config in (it for own in families for it in (own[0], own[-1], draw.choice(own))):
        for shape in (random_shape(draw), random_shape(draw), (2901, 3000, 200), (1, 8, 1)):
            assert_right(*operands(*shape), config=config)


@pytest.mark.parametrize("seed", range(SHARES))
def test_random_layouts_types_and_epilogues(seed):
    draw = random.Random(seed)
    for _ in range(4):
        dtype = draw.choice([torch.bfloat16, torch.float16, FP8])
        m, n, k = random_shape(draw, draw.choice([400, 4000]))
        transposed_out = draw.random() < 0.3
        m, n = (n, m) if transposed_out else (m, n)
        flipped = [dtype != FP8 and draw.random() < 0.5 for _ in "ab"]
        a, b = operands(m, n, k, dtype, flipped)
        assert_right(a, b, transposed_out, **random_options(draw, a, b))


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.smoke(per_row=True, fast_accum=False)
def test_fp8_is_as_exact_as_torch_in_the_same_mode(per_row, fast_accum):
    a, b = operands(2048, 2048, 4096, FP8)
    scales = [torch.rand((2048, 1) if per_row else (), device="cuda") + 0.5 for _ in "ab"]
    scale_a, scale_b = scales[0], scales[1].t()
    exact = a.double() @ b.double().T * scale_a * scale_b
    ours = gemm(a, b, scale_a=scale_a, scale_b=scale_b, fast_accum=fast_accum)
    theirs = torch._scaled_mm(
        a, b.T, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )
    assert (ours - exact).norm() < 1.05 * (theirs - exact).norm()


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.smoke(activation="gelu")
def test_activations_over_their_whole_range(activation):
    a = torch.linspace(-30, 30, 4096 * 8, device="cuda").half().view(-1, 8)
    a[0], a[1], a[2] = 60000, -60000, float("nan")
    assert_right(a, torch.eye(8, device="cuda").half(), activation=activation)


def test_matmul_takes_b_as_k_by_n():
    a, b = operands(300, 520, 136, flipped=(False, True))
    assert b.T.stride(1) == 1
    assert torch.equal(matmul(a, b.T), assert_right(a, b))


def test_out_may_be_other_columns_of_the_same_matrix():
    whole, b = operands(100, 64, 128)
    a, out = whole[:, :64], whole[:, 64:]
    assert torch.equal(gemm(a, b[:, :64]), gemm(a, b[:, :64], out=out))


@pytest.mark.parametrize("seed", range(6))
def test_two_passes_with_random_layouts_types_and_epilogues(seed):
    draw, dtype = random.Random(seed), [torch.bfloat16, torch.float16, FP8][seed % 3]
    config = dataclasses.replace(TWO_PASSES, dtype=str(dtype).removeprefix("torch."))
    for transposed_out in (False, True):
        m, n, _ = random_shape(draw, 400)
        m, n = (n, m) if transposed_out else (m, n)
        flipped = [dtype != FP8 and draw.random() < 0.5 for _ in "ab"]
        a, b = operands(m, n, draw.randint(500, 5000), dtype, flipped)
        assert_right(a, b, transposed_out, config=config, **random_options(draw, a, b))


def test_two_passes_keep_no_memory_and_share_none_between_streams():
    pairs = [operands(200, 264, k) for k in (20_000, 20_008)]
    expected = [gemm(*pair, config=TWO_PASSES) for pair in pairs]
    outs, streams = [c * float("nan") for c in expected], [torch.cuda.Stream() for _ in pairs]
    torch.cuda.synchronize()
    gc.collect()
    before = torch.cuda.memory_allocated()
    for repeat in range(20):
        for pair, out, stream in zip(pairs, outs, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(0 if repeat else 20_000_000)
                gemm(*pair, out=out, config=TWO_PASSES)
    torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() == before
    assert all(map(torch.equal, outs, expected))


@pytest.mark.parametrize("way", [(8, 1), (1, 2)])
@pytest.mark.smoke
def test_a_split_sum_repeats_bit_for_bit(way):
    a, b = operands(16, 256, 16384)
    config = next(c for c in candidates(Problem(16, 256, 16384)) if (c.split, c.passes) == way)
    first = assert_right(a, b, config=config)
    assert all(torch.equal(gemm(a, b, config=config), first) for _ in range(200))


def test_a_new_m_builds_only_for_a_new_config():
    a, b = operands(8192, 4096, 256)
    out, configs = torch.empty(8192, 4096, device="cuda", dtype=a.dtype), set()
    build_kernel.cache_clear()
    for m in range(8130, 8192, 3):
        configs.add(prepare(a[:m], b, out[:m])[0])
        gemm(a[:m], b)
    assert build_kernel.cache_info().misses == len(configs) <= 2


def test_a_repeated_call_still_checks_its_addresses():
    a, b = operands(64, 64, 64)
    spare = torch.zeros(64 * 64 + 1, device="cuda", dtype=a.dtype)
    a, b = a.contiguous(), b.contiguous()
    gemm(a, b, out=spare[:-1].view(64, 64))
    with pytest.raises(tp.Error, match="out is not aligned"):
        gemm(a, b, out=spare[1:].view(64, 64))
    with pytest.raises(tp.Error, match="out overlaps b"):
        gemm(a, b, out=b)
    with pytest.raises(tp.Error, match="must fit in shared memory"):
        gemm(a, b, config=dataclasses.replace(Config(), stages=9))


def test_more_than_two_billion_elements_of_output():
    a, b = operands(70_000, 32_768, 8)
    torch.testing.assert_close(gemm(a, b)[-64:], a[-64:] @ b.T)


def test_empty_operands():
    assert gemm(*operands(0, 8, 8)).shape == (0, 8)
    assert gemm(*operands(4, 8, 0)).tolist() == [[0] * 8] * 4
    bias = torch.arange(-4, 4, device="cuda").bfloat16()
    assert gemm(*operands(1, 8, 0), bias=bias, activation="relu").tolist() == [[0] * 5 + [1, 2, 3]]


@pytest.mark.parametrize("config", [None, TWO_PASSES], ids=["one pass", "two passes"])
def test_on_the_current_stream_and_in_a_graph(config):
    a, b = operands(512, 512, 512)
    expected = gemm(a, b, config=config)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(a)
        torch.cuda._sleep(20_000_000)
        late.copy_(a)
        assert torch.equal(gemm(late, b, config=config), expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gemm(a, b, config=config)
    a *= 2
    graph.replay()
    assert torch.equal(out, 2 * expected)


def test_gradients_are_refused_unless_switched_off():
    a, b = operands(8, 8, 8)
    weight = torch.nn.Parameter(b)
    with torch.no_grad():
        assert torch.equal(gemm(a, weight), gemm(a, b))
    with pytest.raises(tp.Error, match="b needs a gradient"):
        gemm(a, weight)


@pytest.mark.parametrize("mode", ["trace", "summary"])
@pytest.mark.parametrize("shape", [(2048, 4096, 1024), (16, 256, 8192), (520, 640, 16384)])
def test_probes_change_no_bit_and_miss_no_step(shape, mode):
    a, b = operands(*shape)
    out = torch.full(shape[:2], float("nan"), device="cuda", dtype=a.dtype)
    config, arguments = prepare(a, b, out)
    summary = tp.profile(make_kernel(config), mode)(*arguments).summary()
    assert torch.equal(out, gemm(a, b))
    counts = summary.row("load", "producer").count, summary.row("mma", "consumer").count
    assert counts == counted_steps(config, Problem(*shape), require_gpu().sm_count)
    assert 0.5 < summary.row("tile").share <= 1
