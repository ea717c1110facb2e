"""Tracing needs no GPU: meta tensors go through the operators' descriptions."""

import pytest
import torch

import tirx_prof as tp
from tirx_prof.kernels.attention import PagedCache, decode, prefill
from tirx_prof.kernels.gemm import Config, gemm, matmul

CONFIG = Config()


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compiled(function, graphs):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)


def test_a_model_is_one_graph_for_any_number_of_tokens():
    def layer(x, weight, bias):
        q = gemm(x, weight, bias=bias, activation="gelu", config=CONFIG).view(1, -1, 4, 64)
        attended, lse = prefill(q, q, q, causal=True, return_lse=True)
        return matmul(attended.view(-1, 256), weight), lse

    graphs = []
    run = compiled(layer, graphs)
    for tokens in (10, 24, 37, 500):
        x = meta(tokens, 128)
        torch._dynamo.mark_dynamic(x, 0)
        out, lse = run(x, meta(256, 128), meta(256))
        assert (out.shape, lse.shape, lse.dtype) == ((tokens, 128), (1, tokens, 4), torch.float32)
    (graph,) = graphs
    called = [str(node.target) for node in graph.graph.nodes if "tirx_prof" in str(node.target)]
    assert called == [f"tirx_prof.{name}.default" for name in ("gemm", "prefill_with_lse", "gemm")]


def test_a_paged_cache_may_be_made_inside_or_outside():
    parts = (meta(3, 2, 4, 2, 64), *(meta(n, dtype=torch.int32) for n in (3, 3, 2)))
    q, cache = meta(2, 4, 64), PagedCache(*parts, check=False)
    assert compiled(lambda: decode(q, cache), [])().shape == q.shape
    assert compiled(lambda: decode(q, PagedCache(*parts, check=False)), [])().shape == q.shape
    with pytest.raises(Exception, match="pass check=False"):
        compiled(lambda: decode(q, PagedCache(*parts)), [])()


def test_fp8_gives_the_type_that_is_asked_for():
    a, scale = meta(32, 32, dtype=torch.float8_e4m3fn), meta(32, dtype=torch.float32)
    run = compiled(lambda **more: gemm(a, a, scale_a=scale, scale_b=scale, **more), [])
    assert run().dtype == torch.bfloat16
    assert run(out_dtype=torch.float16).dtype == torch.float16
    assert run(out=meta(32, 32, dtype=torch.float16)).dtype == torch.float16


def test_gradients_are_refused_while_tracing():
    x, weight = meta(8, 8), torch.nn.Parameter(meta(8, 8))
    with pytest.raises(Exception, match="b needs a gradient, and there is none"):
        compiled(gemm, [])(x, weight)
    with pytest.raises(tp.Error, match="b needs a gradient"):
        torch.ops.tirx_prof.gemm(x, weight)
    q = meta(1, 4, 2, 64).requires_grad_()
    with pytest.raises(tp.Error, match="q needs a gradient"):
        torch.ops.tirx_prof.prefill(q, q, q)
    with torch.no_grad():
        assert not compiled(gemm, [])(x, weight).requires_grad
