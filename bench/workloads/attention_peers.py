"""Attention by its definition, and by the libraries that ours is measured against."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.support.errors import Error

_SCORES_AT_ONCE = 1 << 27
_WORKSPACE_BYTES = 256 << 20
Pair = tuple[torch.Tensor, torch.Tensor]


def exact_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    dtype: torch.dtype = torch.float64,
    window: int | None = None,
    softcap: float | None = None,
) -> Pair:
    """The output and the log-sum-exp of a dense `prefill`, in a wide type."""
    (batch, queries, heads, head_dim), keys = q.shape, k.shape[1]
    out, lse = q.new_empty(q.shape, dtype=dtype), q.new_empty(q.shape[:3], dtype=dtype)
    rows = max(1, _SCORES_AT_ONCE // max(batch * heads * keys, 1))
    grouped = q.unflatten(2, (k.shape[2], -1))
    k, v = k.to(dtype), v.to(dtype)
    for first in range(0, queries, rows):
        part = slice(first, first + rows)
        scores = torch.einsum("bqhgd,bkhd->bqhgk", grouped[:, part].to(dtype), k)
        scores = scores * (scale or head_dim**-0.5)
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if causal:
            own_key = torch.arange(queries, device=q.device)[part] + keys - queries
            behind = own_key[:, None] - torch.arange(keys, device=q.device)
            hidden = (behind < 0) | (behind >= (window or keys))
            scores = scores.masked_fill(hidden[:, None, None], -math.inf)
        lse[:, part] = scores.logsumexp(-1).flatten(2)
        weights = scores.softmax(-1).nan_to_num(0)
        out[:, part] = torch.einsum("bqhgk,bkhd->bqhgd", weights, v).flatten(2, 3)
    return out, lse


def unpaged(cache: PagedCache) -> list[Pair]:
    """Each request's keys and values, as `[tokens, kv_heads, dim]`."""
    bounds, tails = cache.indptr.tolist(), cache.last_page_len.tolist()
    found = []
    for first, last, tail in zip(bounds, bounds[1:], tails, strict=False):
        length = max((last - first - 1) * cache.page_size + tail, 0) if last > first else 0
        pages = cache.indices[first:last]
        found.append(
            (cache.keys[pages].flatten(0, 1)[:length], cache.values[pages].flatten(0, 1)[:length])
        )
    return found


def exact_decode(
    q: torch.Tensor,
    cache: PagedCache,
    scale: float | None = None,
    dtype: torch.dtype = torch.float64,
) -> Pair:
    """The output and the log-sum-exp of `decode`, in a wide type."""
    parts = [
        exact_prefill(query[None, None], k[None], v[None], False, scale, dtype)
        for query, (k, v) in zip(q, unpaged(cache), strict=True)
    ]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts])


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    """cuDNN through torch's SDPA, on the layout of `prefill`."""
    if causal and q.shape[1] != k.shape[1]:
        raise Error("SDPA aligns a causal mask to the first key, so the lengths must be equal")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        q, k, v = (it.transpose(1, 2) for it in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        ).transpose(1, 2)


def flashinfer_prefill(
    q_shape: tuple[int, ...],
    k_shape: tuple[int, ...],
    dtype: torch.dtype,
    causal: bool,
    backend: str = "fa3",
    window: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
) -> Callable[..., torch.Tensor]:
    """FlashInfer, planned for these shapes, which are dense or ragged; called as `(q, k, v)`."""
    wrapper = _flashinfer().BatchPrefillWithRaggedKVCacheWrapper(
        _workspace(), "NHD", backend=backend
    )
    dense = (torch.arange(it[0] + 1, dtype=torch.int32) * it[1] for it in (q_shape, k_shape))
    bounds = dense if cu_seqlens is None else (cu_seqlens, cu_seqlens)
    wrapper.plan(*bounds, q_shape[-2], *k_shape[-2:], **_plan_options(dtype, causal, window))
    return lambda *qkv: wrapper.run(*(tensor.flatten(0, -3) for tensor in qkv)).view(q_shape)


def flashinfer_paged_prefill(
    q_shape: tuple[int, ...], cache: PagedCache, causal: bool, backend: str, window: int | None
) -> Callable[..., torch.Tensor]:
    """FlashInfer, planned for dense queries and this page table; called as `(q, cache)`."""
    wrapper = _flashinfer().BatchPrefillWithPagedKVCacheWrapper(
        _workspace(), "NHD", backend=backend
    )
    wrapper.plan(
        torch.arange(q_shape[0] + 1, dtype=torch.int32) * q_shape[1],
        *(cache.indptr, cache.indices, cache.last_page_len),
        *(q_shape[2], cache.heads, cache.head_dim, cache.page_size),
        **_plan_options(cache.keys.dtype, causal, window),
    )
    return lambda q, it: wrapper.run(q.flatten(0, 1), (it.keys, it.values)).view(q_shape)


def _plan_options(dtype: torch.dtype, causal: bool, window: int | None) -> dict[str, Any]:
    """FlashInfer's window does not count the query's own position, and -1 is none."""
    return {"causal": causal, "window_left": (window or 0) - 1, "q_data_type": dtype}


def flashinfer_decode(
    cache: PagedCache, heads: int, backend: str, tensor_cores: bool
) -> Callable[..., torch.Tensor]:
    """FlashInfer, planned for this page table; called as `(q, cache)`."""
    wrapper = _flashinfer().BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "NHD", use_tensor_cores=tensor_cores, backend=backend
    )
    table = (cache.indptr, cache.indices, cache.last_page_len)
    wrapper.plan(
        *table, heads, cache.heads, cache.head_dim, cache.page_size, q_data_type=cache.keys.dtype
    )
    return lambda q, pages: wrapper.run(q, (pages.keys, pages.values))


def _flashinfer() -> Any:
    try:
        import flashinfer
    except ImportError as error:
        raise Error(f"{error}; install it with: pip install flashinfer-python") from None
    return flashinfer


def _workspace() -> torch.Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
