import functools
import itertools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode

import tirx_prof as tp
from tests.support.products import ACTIVATIONS
from tirx_prof.kernels import gemm, operands
from tirx_prof.kernels.gemm import Problem, linear, menu, precompile
from tirx_prof.kernels.gemm.gradients import apply_layer
from tirx_prof.kernels.gemm.inputs import Inputs
from tirx_prof.kernels.gemm.padding import padded_product
from tirx_prof.kernels.gemm.plan import make_plan
from tirx_prof.kernels.gemm.precompiling import configs_for
from tirx_prof.support.gpu import Gpu


def empty(*shape, dtype=torch.bfloat16, device="meta"):
    return torch.empty(shape, dtype=dtype, device=device)


def test_each_launch_is_valid_and_precompiled(monkeypatch):
    monkeypatch.setattr(operands, "hopper_of", lambda **_: Gpu(0, "H100", 90, 132, 0, 0))

    def plan(a, b, bias, activation, out):
        (inputs := Inputs(a, b, bias, activation)).check(out)
        assert make_plan(inputs, out, menu.choose_from_menu).config in built

    product = functools.partial(padded_product, plan)
    for n, k, flipped in itertools.product((3, 16, 21), (7, 64), (False, True)):
        layer = torch.nn.Linear(k, n, dtype=torch.bfloat16)
        if flipped:
            layer.weight.data, layer.bias.data = empty(k, n, device="cpu").T, torch.empty(n)
        dtype = torch.float32 if k == 7 else None
        built = configs_for(layer, None, "silu", backward=True, out_dtype=dtype)
        options = layer.weight, layer.bias, "silu", None, dtype
        for m in (1, 5, 8):
            wide = empty(m, 2 * k + 8, device="cpu")
            views = wide[:, :k], wide[:, 1 : k + 1], wide[:, : 2 * k : 2], wide[0, :k].expand(m, k)
            for view in (*views, empty(k, m, device="cpu").T):
                x = view.detach().requires_grad_()
                apply_layer(product, x, *options).sum().backward()
                with torch.no_grad():
                    y = apply_layer(product, x, *options)
                assert y.stride() == (n, 1)


def test_fake_cuda_tensors_under_autocast():
    with FakeTensorMode():
        inputs = [torch.empty(it, device="cuda") for it in ((2, 3, 20), (9, 20), (9,))]
        torch.set_autocast_enabled("cuda", True)  # torch.autocast declines without a GPU
        try:
            y = linear(*inputs)
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert (y.shape, y.dtype, y.device.type) == ((2, 3, 9), torch.float16, "cuda")


def test_training_is_one_graph_for_any_length():
    def count(graph, _):
        products.append(graph.code.count("ops.tirx_prof.padded_gemm"))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    products = []
    torch.compiler.reset()
    layer = torch.compile(linear, fullgraph=True, backend=aot_autograd(fw_compiler=count))
    for tokens in (10, 37):
        inputs = empty(2, tokens, 20), empty(9, 20), empty(9, dtype=torch.float32)
        torch._dynamo.mark_dynamic(inputs[0], 1)
        y = layer(*(it.requires_grad_() for it in inputs), activation="gelu")
        gradients = torch.autograd.grad(y.sum(), inputs)
        assert [(it.shape, it.dtype) for it in gradients] == [(it.shape, it.dtype) for it in inputs]
    assert products == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": empty(4, 7)}, r"x as \[..., K\]"),
        ({"weight": empty(6, 8, dtype=torch.float32)}, "cast them or use torch.autocast"),
        ({"weight": empty(6, 8, device="cpu")}, "weight is on cpu"),
        ({"bias": empty(4, 6)}, "bias must be"),
        ({"residual": empty(4, 6, dtype=torch.float32)}, "residual must be torch.bfloat16"),
    ],
)
def test_linear_names_what_it_refuses(change, message):
    with pytest.raises(tp.Error, match=message):
        linear(**{"x": empty(4, 8), "weight": empty(6, 8)} | change)


def test_llama_needs_twelve_builds_at_a_small_modelled_loss():
    shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    problems = [Problem(m, *shape) for shape in shapes for m in range(1, 16385, 331)]
    cost, choose = gemm.estimate_us, menu.choose_from_menu
    ratios = [cost(choose(p), p) / cost(gemm.choose_config(p), p) for p in problems]
    assert len(configs_for(shapes, None, None, backward=False)) == 12
    assert sum(ratios) / len(ratios) < 1.012  # `bench.gemm --linear` times it


@pytest.mark.compiler
def test_what_is_precompiled_is_a_hit_in_another_process(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TIRX_PROF_CACHE", str(tmp_path))
    monkeypatch.setattr("tirx_prof.kernels.builds.build", None)  # so only a worker can compile
    monkeypatch.setattr(menu, "_TILINGS", [gemm.Config(tile_m=64, tile_n=48)])
    monkeypatch.setattr("tirx_prof.kernels.gemm.precompiling.menu_for", menu.menu_for.__wrapped__)
    assert precompile([(64, 64)]) == precompile([(64, 64)])
    assert capsys.readouterr().err.endswith("[1/1] 64x48\nGEMM builds: 1, to compile: 0\n")


def test_precompile_names_what_it_refuses():
    cases = {"no torch.nn.L": torch.nn.ReLU(), "pass dtype": torch.nn.Linear(8, 8), "N, K": (8, 8)}
    for message, layers in cases.items():
        with pytest.raises(tp.Error, match=message):
            precompile(layers)


def assert_as_float64(layer, device, sizes, dtype=torch.bfloat16, activation="gelu"):
    """The result with and without autograd, and the gradients. The bias is float32."""
    *leading, k, n = sizes
    torch.manual_seed(0)
    shapes = (*leading, k), (n, k), (n,), (*leading, n), (*leading, n)
    x, weight, bias, residual, gradient = (torch.randn(s).to(device, dtype) for s in shapes)
    inputs = [it.requires_grad_() for it in (x, weight / k**0.5, bias.float(), residual)]
    wide = [it.detach().double().requires_grad_() for it in inputs]
    exact = ACTIVATIONS[activation](wide[0] @ wide[1].T + wide[2]) + wide[3]
    y = layer(*inputs[:3], activation=activation, residual=residual)
    with torch.no_grad():
        fused = layer(*inputs[:3], activation=activation, residual=residual)
    ours = (y, fused, *torch.autograd.grad(y, inputs, gradient))
    theirs = (exact, exact, *torch.autograd.grad(exact, wide, gradient.double()))
    for found, expected in zip(ours, theirs, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).norm() <= 2 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(
    "sizes", [(2, 3, 16, 8), (5, 21), (2, 0, 8, 9), (3, 0, 4), (3, 4, 0), (9, 1, 1), (37, 13, 43)]
)
def test_values_and_gradients_at_any_sizes(device, short_menu, sizes):
    assert_as_float64(linear, device, sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(2, 128, 512, 1024), (251, 768, 50257)])
def test_the_sizes_of_models(sizes, activation):
    assert_as_float64(linear, "cuda", sizes, torch.float16, activation)


def test_compiled(device, short_menu):
    torch.compiler.reset()
    options = {"dynamic": True} if device == "cuda" else {"backend": "aot_eager", "dynamic": False}
    layer = torch.compile(linear, fullgraph=True, **options)
    for tokens in (12, 200) if device == "cuda" else (12,):
        assert_as_float64(layer, device, (3, tokens, 21, 19))


def test_autocast_with_a_float32_result_and_gradients_of_gradients(device, short_menu):
    x, weight = (torch.randint(-3, 4, it, device=device).float() for it in ((2, 5, 12), (11, 12)))
    inputs = [it.requires_grad_() for it in (x, weight, torch.rand(11, device=device))]
    with torch.autocast(device, torch.bfloat16):
        assert linear(*inputs).dtype == torch.bfloat16
        ours = linear(*inputs, out_dtype=torch.float32)
    found = []
    for y in (ours, x @ weight.T + inputs[2]):
        first = torch.autograd.grad(y.sum(), inputs, create_graph=True)
        found.append((y, first, torch.autograd.grad(first[0].sum(), weight)))
    torch.testing.assert_close(*found)  # small integers, and a bias that is never rounded


@pytest.mark.gpu
def test_a_precompiled_layer_builds_nothing():
    precompile([(1001, 1024)])
    builds = gemm.build_kernel.cache_info().misses
    x = torch.ones(9000, 1024, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert all(linear(x[:m], x[:1001]).eq(1024).all() for m in (1, 70, 900, 9000))
    assert gemm.build_kernel.cache_info().misses == builds
