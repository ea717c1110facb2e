"""Prefill on views and narrow heads, in the emulator and on a GPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tirx_prof as tp
from tirx_prof.kernels.attention import prefill

VIEWS = {
    "contiguous": lambda new, d: [new(2, 140, h, d) for h in (8, 2, 2)],
    "transposed": lambda new, d: [new(2, h, 140, d).transpose(1, 2) for h in (8, 2, 2)],
    "fused": lambda new, d: new(2, 140, 12, d).split([8, 2, 2], 2),
    "static cache": lambda new, d: [new(2, 90, 8, d), *new(2, 2, 512, 2, d)[:, :, :140]],
    "padded rows": lambda new, d: [new(2, 140, h, d + 8)[..., :d] for h in (8, 2, 2)],
}


@pytest.mark.compiler
def test_a_repeated_call_still_refuses_a_misaligned_view(device):
    memory = torch.zeros(2, 4, 2, 72, dtype=torch.bfloat16, device=device)
    fit = memory[..., :64]
    prefill(fit, fit, fit, causal=True)
    with pytest.raises(tp.Error, match="k is not aligned"):
        prefill(fit, memory[..., 4:68], fit, causal=True)


def test_heads_first_results_are_shaped_as_the_queries():
    with FakeTensorMode():
        q, k = (torch.empty(2, h, 300, 80, dtype=torch.float16) for h in (8, 2))
        out, lse = prefill(q, k, k, return_lse=True, layout="HND")
        assert (out.shape, out.stride(), lse.shape) == (q.shape, q.stride(), q.shape[:3])
        with pytest.raises(tp.Error, match="q is"):
            prefill(q, k[:1], k[:1], layout="HND")


@pytest.mark.compiler
@pytest.mark.parametrize(("view", "dim"), [*zip(VIEWS, [8, 40, 64, 80, 128], strict=True)])
def test_a_view_gives_the_bits_of_a_padded_copy(device, view, dim):
    torch.manual_seed(0)
    q, k, v = VIEWS[view](lambda *shape: torch.randn(shape, device=device).bfloat16(), dim)
    padded = (torch.nn.functional.pad(it, (0, -dim % 64)).contiguous() for it in (q, k, v))
    expected = prefill(*padded, causal=True, scale=0.1)[..., :dim]
    memory = torch.full((*q.shape[:3], dim + 8), torch.nan, device=device, dtype=q.dtype)
    prefill(q, k, v, causal=True, scale=0.1, out=memory[..., :dim])
    assert torch.equal(memory[..., :dim], expected)
    assert memory[..., dim:].isnan().all()
    turned = prefill(
        *(it.transpose(1, 2) for it in (q, k, v)), causal=True, scale=0.1, layout="HND"
    )
    assert torch.equal(turned.transpose(1, 2), expected)
