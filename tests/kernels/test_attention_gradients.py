"""Prefill's backward pass, in the emulator and on a GPU."""

import math
import re

import pytest
import torch
from torch.autograd import forward_ad

import tirx_prof as tp
from bench.workloads.attention_peers import exact_prefill
from tests.kernels.attention_cases import assert_gradients, cache_of, ints, normal, packed
from tests.kernels.test_attention_forms import draw
from tirx_prof.kernels.attention import api, backward_kernel, decode, prefill

pytestmark = pytest.mark.compiler


def gradients(q, k, v, d_out, attend=prefill, **options):
    leaves = [it.detach().requires_grad_() for it in (q, k, v)]
    return torch.autograd.grad(attend(*leaves, **options), leaves, d_out)


@pytest.mark.parametrize(
    ("dim", "dtype", "causal", "deterministic"),
    [
        (128, torch.bfloat16, True, False),
        (128, torch.bfloat16, False, True),
        (64, torch.float16, False, False),
        (40, torch.bfloat16, True, True),
    ],
)
def test_dense_gradients(device, dim, dtype, causal, deterministic):
    for queries, keys, heads, kv_heads in ((260, 260, 3, 3), (70, 200, 4, 1), (150, 3, 2, 1)):
        q, k, v = map(
            torch.stack, draw(device, [queries] * 2, [keys] * 2, dim, heads, kv_heads, dtype)
        )
        k, d_out = k.transpose(1, 2).contiguous().transpose(1, 2), torch.randn_like(q)
        found = gradients(q, k, v, d_out, causal=causal, deterministic=deterministic)
        assert_gradients(found, list(zip(q, k, v, strict=True)), d_out, causal=causal)
        if deterministic:
            again = gradients(q, k, v, d_out, causal=causal, deterministic=True)
            assert all(map(torch.equal, found, again))


@pytest.mark.parametrize(
    ("dim", "deterministic", "options"),
    [(128, False, {"causal": True}), (64, False, {}), (128, True, {"causal": True, "window": 70})],
)
def test_ragged_gradients_keep_their_sequences_apart(device, dim, deterministic, options):
    qs, ks, vs = draw(device, [0, 1, 300, 17, 40, 129, 5], [3, 1, 300, 270, 40, 70, 0], dim)
    d_outs = [torch.randn_like(it) for it in qs]
    for it in (qs, ks, vs, d_outs):
        it[4].fill_(math.nan)
    (q, cu_q, q_rows), (k, cu_k, k_rows) = packed(qs), packed(ks, 9)
    tables = {"cu_seqlens": cu_q, "cu_seqlens_k": cu_k, "deterministic": deterministic}
    k = k.transpose(0, 1).contiguous().transpose(0, 1)  # so dK and dV differ in their strides
    found = gradients(q, k, packed(vs, 9)[0], packed(d_outs)[0], **tables, **options)
    sound, rows = (0, 1, 2, 3, 5, 6), (q_rows, k_rows, k_rows)
    by_sequence = [[it[own[i]] for i in sound] for it, own in zip(found, rows, strict=True)]
    sequences = [(qs[i], ks[i], vs[i]) for i in sound]
    assert_gradients(by_sequence, sequences, [d_outs[i] for i in sound], **options)
    assert not any(it[:3].any() or it[-21:].any() for it in found)


def test_padding_gets_zero_gradients_even_beside_very_low_scores(device):
    q, k, v = map(torch.stack, draw(device, [150] * 2, [300] * 2, 64))
    q, k, d_out, starts = q + 5, k - 5, torch.randn_like(q), (0, 200)
    k[1, :200] = v[1, :200] = math.nan
    key_range = ints([(it, 300) for it in starts], device)
    blind_q, blind_d_out = q.clone(), d_out.clone()
    blind_q[1, :50] = blind_d_out[1, :50] = math.nan
    dq, dk, dv = gradients(blind_q, k, v, blind_d_out, causal=True, key_range=key_range)
    sequences = [(q[i], k[i, it:], v[i, it:]) for i, it in enumerate(starts)]
    assert_gradients(
        [dq, (dk[0], dk[1, 200:]), (dv[0], dv[1, 200:])], sequences, d_out, causal=True
    )
    assert not (dk[1, :200].any() | dv[1, :200].any())


def test_the_log_sum_exp_has_a_gradient_also_when_compiled(device):
    def loss(x, attend):
        out, lse = attend(x, x, x)
        return out.sum() + (lse * lse).sum()

    def ours(*qkv):
        return prefill(*qkv, causal=True, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (100, 33):
        x = (normal(device, 2, tokens, 2, 128) / 2).requires_grad_()
        (exact,) = torch.autograd.grad(loss(x, lambda *it: exact_prefill(*it, causal=True)), x)
        for run in (loss, compiled):
            (found,) = torch.autograd.grad(run(x, ours), x)
            assert (found - exact).float().norm() < 0.01 * exact.float().norm()


def test_what_has_no_gradient_is_named(device):
    q = normal(device, 1, 4, 2, 128).requires_grad_()
    cache = cache_of(*[[q[0].detach()]] * 2, 16)
    for call, message in [
        (lambda: prefill(q, q, q, softcap=30), "no gradient with softcap"),
        (lambda: prefill(q, cache), "no gradient with a paged cache"),
        (lambda: prefill(*[q.view(1, 4, 1, 256)] * 3), "no gradient with a head dimension above"),
        (lambda: prefill(q, q, q, out=torch.empty_like(q)), "no gradient with out="),
        (lambda: decode(q, cache), "q needs a gradient"),
        (
            lambda: torch.autograd.grad(prefill(q, q, q, causal=True).sum(), q, create_graph=True),
            "no second gradient",
        ),
    ]:
        with pytest.raises(tp.Error, match=message):
            call()


def test_autograd_is_never_passed_by(device):
    q, out = normal(device, 2, 1, 4, 2, 128)
    product = (out * torch.ones_like(q, requires_grad=True)).sum()
    prefill(q, q, q, causal=True, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.backward()
    with forward_ad.dual_level(), pytest.raises(tp.Error, match="k has a tangent"):
        prefill(q, forward_ad.make_dual(q, q), q, causal=True, out=out)
    with pytest.raises(tp.Error, match="overlaps itself"):
        prefill(q, q, q, out=out.as_strided(q.shape, (8, 8, 8, 1)))


@pytest.mark.gpu
def test_a_graph_replays_a_ragged_training_step_on_new_lengths():
    q, k, v, d_out = normal("cuda", 4, 3000, 4, 128)
    options = {"causal": True, "deterministic": True, "cu_seqlens": ints([0, 9, 3000], "cuda")}
    with torch.cuda.stream(torch.cuda.Stream()):
        gradients(q, k, v, d_out, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradients(q, k, v, d_out, **options)
    options["cu_seqlens"][1] = 1777
    graph.replay()
    assert all(map(torch.equal, found, gradients(q, k, v, d_out, **options)))


@pytest.mark.parametrize("dim", [64, 128])
def test_ptxas_keeps_an_mmas_register_operands_until_its_wait(dim):
    """Some versions reuse them after a `wait_group` above 0, which the emulator would not see."""
    built = api.build_kernel(backward_kernel.Config(head_dim=dim, causal=True))
    assert not any(it.warnings for it in built.resources.values())
    batches, seen = [set()], 0
    for opcode, operands in re.findall(r"\*/ +(?:@\S+ )?([\w.]+) ([^;]*);", built.sass):
        registers = [int(it) for it in re.findall(r"\bR(\d+)", operands)]
        if opcode.startswith("HGMMA"):
            if re.match(r"R\d+, R\d+", operands):
                batches[-1].update(range(registers[1], registers[1] + 4))
                seen += 1
            batches += [set()] * ("gsb0" in operands)
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            batches = batches[-1 - int(operands.split()[-1], 16) :]
        elif re.match(r"(P\w, )?R\d", operands):
            assert not any(registers[0] in it for it in batches), (opcode, operands)
    assert seen == 2 * backward_kernel.Config(head_dim=dim).step_rows // 16
