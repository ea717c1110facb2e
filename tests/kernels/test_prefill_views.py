"""Prefill on views and narrow heads: its tensor maps on any machine, and its results on a GPU."""

import pytest
import torch
import tvm
import tvm_ffi
from torch._subclasses.fake_tensor import FakeTensorMode
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.kernels.attention import prefill
from tirx_prof.kernels.attention.prefill_arguments import PrefillTensors

ENCODE = "runtime.cuTensorMapEncodeTiled"
VIEWS = {
    "contiguous": lambda new, d: [new(2, 300, h, d) for h in (8, 2, 2)],
    "transposed": lambda new, d: [new(2, h, 300, d).transpose(1, 2) for h in (8, 2, 2)],
    "fused": lambda new, d: new(2, 300, 12, d).split([8, 2, 2], 2),
    "static cache": lambda new, d: [new(2, 90, 8, d), *new(2, 2, 512, 2, d)[:, :, :300]],
    "padded rows": lambda new, d: [new(2, 300, h, d + 8)[..., :d] for h in (8, 2, 2)],
}


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def encode():
    """Runs the host code, and returns what it asks of the driver, which a CPU does not have."""

    @T.prim_func
    def host(q: T.handle, k: T.handle, v: T.handle, o: T.handle) -> None:
        _tensors = PrefillTensors((q, k, v, o), (128, 128, 128, 16), "bfloat16", 128)

    def run(*tensors):
        calls.clear()
        function(*tensors)
        return calls

    calls, real = [], tvm_ffi.get_global_func(ENCODE, allow_missing=True)
    tvm_ffi.register_global_func(ENCODE, lambda *it: calls.append(it[3:11]), override=True)
    function = tvm.compile(host, "llvm", tir_pipeline="tirx")
    yield run
    if real:
        tvm_ffi.register_global_func(ENCODE, real, override=True)
    else:
        tvm_ffi.remove_global_func(ENCODE)


@pytest.mark.parametrize("dim", [80, 128])
@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_map_addresses_the_view_itself(encode, view, dim):
    q, k, v = VIEWS[view](zeros, dim)
    tensors = q, k, v, torch.empty_like(q)
    for tensor, (address, *sizes) in zip(tensors, encode(*tensors), strict=True):
        strides_bytes = [2 * it for it in tensor.stride()[:3]]
        assert address.value == tensor.data_ptr()
        assert sizes[::-1] == [*strides_bytes, *tensor.shape]


def test_host_code_refuses_what_a_repeated_call_does_not_check(encode):
    fit = zeros(2, 4, 2, 64)
    with pytest.raises(ValueError, match="aligned"):
        encode(fit, zeros(2, 4, 2, 72)[..., 4:68], fit, fit)
    with pytest.raises(ValueError, match="larger than the config's"):
        encode(*[zeros(2, 4, 2, 136)] * 4)


def test_heads_first_results_are_shaped_as_the_queries():
    with FakeTensorMode():
        q, k = (torch.empty(2, h, 300, 80, dtype=torch.float16) for h in (8, 2))
        out, lse = prefill(q, k, k, return_lse=True, layout="HND")
        assert (out.shape, out.stride(), lse.shape) == (q.shape, q.stride(), q.shape[:3])
        with pytest.raises(tp.Error, match="q is"):
            prefill(q, k[:1], k[:1], layout="HND")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [8, 40, 64, 80, 128])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_bits_of_a_padded_copy(view, dim):
    torch.manual_seed(0)
    q, k, v = VIEWS[view](lambda *shape: torch.randn(shape, device="cuda").bfloat16(), dim)
    padded = (torch.nn.functional.pad(it, (0, -dim % 64)).contiguous() for it in (q, k, v))
    expected = prefill(*padded, causal=True, scale=0.1)[..., :dim]
    memory = torch.full((*q.shape[:3], dim + 8), torch.nan, device="cuda", dtype=q.dtype)
    prefill(q, k, v, causal=True, scale=0.1, out=memory[..., :dim])
    assert torch.equal(memory[..., :dim], expected)
    assert memory[..., dim:].isnan().all()
    turned = prefill(
        *(it.transpose(1, 2) for it in (q, k, v)), causal=True, scale=0.1, layout="HND"
    )
    assert torch.equal(turned.transpose(1, 2), expected)
