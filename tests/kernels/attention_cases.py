"""Inputs for attention that hold NaN wherever no sequence lies, and the check against float64."""

import itertools
import math

import torch

from bench.workloads.attention_peers import exact_prefill
from tirx_prof.kernels.attention import BlockTableCache, PagedCache


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def packed(sequences, before=3, after=21):
    """The sequences in a row between rows of NaN, their offsets, and the slice of each."""
    nan = sequences[0].new_full((before + after, *sequences[0].shape[1:]), math.nan)
    bounds = list(itertools.accumulate(map(len, sequences), initial=before))
    slices = [slice(*it) for it in itertools.pairwise(bounds)]
    return torch.cat([nan[:before], *sequences, nan[before:]]), ints(bounds, nan.device), slices


def cache_of(keys, values, page_size, layout="NHD", is_2d=False):
    """Shuffled pages. Unused entries of a block table name pages that do not exist."""
    device, lengths = keys[0].device, [len(it) for it in keys]
    counts = [-(-it // page_size) for it in lengths]
    kv = keys[0].new_full((sum(counts) + 2, 2, page_size, *keys[0].shape[1:]), math.nan)
    indices = torch.randperm(len(kv))[: sum(counts)]
    table = torch.full((len(keys), max(counts) + 3), 1 << 30)
    for row, pages, k, v in zip(table, indices.split(counts), keys, values, strict=True):
        token = torch.arange(len(k))
        kv[pages[token // page_size], :, token % page_size] = torch.stack([k, v], 1)
        row[: len(pages)] = pages
    kv = kv if layout == "NHD" else kv.transpose(2, 3).contiguous()
    if is_2d:
        return BlockTableCache(kv, table.to(device).int()[:, :-1], ints(lengths, device), layout)
    tails = [(it - 1) % page_size + 1 for it in lengths]
    parts = [0, *itertools.accumulate(counts)], indices.tolist(), tails
    return PagedCache(kv, *(ints(it, device) for it in parts), layout)


def torchs(q, k, v, causal=False, scale=None, window=None):
    """torch's attention on one sequence, in its type."""
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = ((behind >= 0) & (behind < (window or len(k)))).to(q.device) if causal else None
    k, v = (it.repeat_interleave(q.shape[1] // k.shape[1], 1) for it in (k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*(it.transpose(0, 1)[None] for it in (q, k, v)), mask, scale=scale)[0].transpose(
        0, 1
    )


def assert_attends(out, lse, q, k, v, **options):
    """One sequence's results are within two roundings of float64's."""
    exact, exact_lse = (it[0] for it in exact_prefill(q[None], k[None], v[None], **options))
    assert (out.double() - exact).norm() <= torch.finfo(q.dtype).eps * exact.norm()
    assert not out[exact_lse == -math.inf].any()
    torch.testing.assert_close(
        lse.double(), exact_lse, rtol=1e-5, atol=1e-2 if "softcap" in options else 2e-4
    )


def assert_gradients(gradients, sequences, d_outs, **options):
    """Each of dq, dk and dv, given by sequence, has at most twice the error of torch's."""

    def of(dtype):
        found = []
        for inputs, d_out in zip(sequences, d_outs, strict=True):
            leaves = [it.detach().to(dtype).requires_grad_() for it in inputs]
            if min(map(len, leaves)):
                torchs(*leaves, **options).backward(d_out.to(dtype))
            found.append([torch.zeros_like(it) if it.grad is None else it.grad for it in leaves])
        return [torch.cat(it).double() for it in zip(*found, strict=True)]

    for ours, theirs, exact in zip(gradients, of(d_outs[0].dtype), of(torch.float64), strict=True):
        assert (torch.cat(list(ours)) - exact).norm() <= 2 * (theirs - exact).norm()
