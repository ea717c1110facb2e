"""Attention's torch functions: `prefill` and `decode`, and their calls prepared for a profiler."""

from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.attention import decode_kernel, operators, plans, prefill_kernel
from tirx_prof.kernels.attention.backward_plan import Backward, plan_backward
from tirx_prof.kernels.attention.decode_plan import plan_decode
from tirx_prof.kernels.attention.paged_cache import Cache, PagedCache, as_cache
from tirx_prof.kernels.attention.plans import Call, Result
from tirx_prof.kernels.attention.plans import build_kernel as build_kernel
from tirx_prof.kernels.attention.plans import make_kernel as make_kernel
from tirx_prof.kernels.attention.prefill_plan import Inputs, plan_prefill
from tirx_prof.kernels.operands import OperandError
from tirx_prof.kernels.operators import is_traced, written_to


def prefill(
    q: torch.Tensor,
    k: torch.Tensor | Cache,
    v: torch.Tensor | Cache | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    layout: str = "NHD",
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    key_range: torch.Tensor | None = None,
    deterministic: bool = False,
) -> Any:
    """Attention, `softmax(scale * q @ k.T) @ v`, on the current stream, with gradients.

    A query that sees no key gives zeros, and a log-sum-exp of minus infinity. Tables are int32
    tensors on the GPU, which the host does not read.

    Args:
        q: `[batch, queries, heads, dim]`, in bfloat16 or float16; dim is a multiple of 8 up to 256.
            Like k, v and out, it may be any view with contiguous rows that are aligned to 16 bytes.
        k, v: `[batch, keys, kv_heads, dim]`, where kv_heads divides heads. Or k is a `PagedCache`
            or a `BlockTableCache`, and v is left out.
        causal: Apply a causal mask, which is aligned to each sequence's last key.
        scale: The factor on the scores; by default `1 / sqrt(dim)`.
        return_lse: Also return the natural log-sum-exp, as `[batch, queries, heads]`.
        out: Where to write the output.
        layout: With "HND", heads come before tokens in every tensor, as in torch's attention.
        window: With `causal`: a query sees this many keys, up to its own position.
        softcap: Replace each scaled score s by `softcap * tanh(s / softcap)`.
        cu_seqlens: For a ragged batch, whose tensors have no batch axis: sequence i has the tokens
            from `cu_seqlens[i]` to before `cu_seqlens[i + 1]`.
        cu_seqlens_k: The same for the keys, if theirs differ.
        key_range: For a padded batch: `[batch, 2]`, the start and the end of each sequence's keys.
            `causal` aligns the last query with that end, so leave right padding inside the range.
        deterministic: Have the backward pass repeat bit for bit, for two more MMAs in five.

    Returns:
        The output, shaped like `q`; with `return_lse`, the output and the log-sum-exp.

    Raises:
        OperandError: The kernel does not support these tensors, or has no gradient for them.
        DeviceError: The GPU is not a Hopper.
    """
    if (  # the usual call, in the least host time
        type(q) is type(k) is type(v) is torch.Tensor
        and cu_seqlens is cu_seqlens_k is key_range is None
        and layout == "NHD"
        and not (q.requires_grad or k.requires_grad or v.requires_grad or is_traced(q, k))
    ):
        options = (causal, scale, window, softcap, operators.NO_TABLES, return_lse)
        return operators.PREFILL.launch((q, k, v, out), options)
    inputs = _inputs(
        q, k, v, causal, scale, layout, window, softcap, cu_seqlens, cu_seqlens_k, key_range
    )
    is_ragged = cu_seqlens is not None
    target = None if out is None else _as_batch(layout, is_ragged, "out", out)
    if torch.is_grad_enabled() and any(it.requires_grad for it in inputs[:3]):
        if out is not None:
            raise OperandError("prefill has no gradient with out=; leave it out")
        results = operators.DIFFERENTIABLE_PREFILL(bool(deterministic), *inputs)
    elif is_traced(*inputs[:2]):
        results = _written_to(target, operators.PREFILL_OPERATORS[1 if return_lse else 0](*inputs))
    else:
        results = operators.run_prefill(inputs, target, return_lse)
    output, *lse = (results,) if isinstance(results, torch.Tensor) else results
    output = _as_given(layout, is_ragged, output) if out is None else out
    return (output, _as_given(layout, is_ragged, lse[0])) if return_lse else output


def decode(
    q: torch.Tensor,
    cache: Cache | tuple[torch.Tensor, torch.Tensor],
    *,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Any:
    """Attention of each request's last token, or last few, over a cache, on the current stream.

    Args:
        q: `[requests, heads, dim]`, or `[requests, tokens, heads, dim]` for several tokens under a
            causal mask. It has the cache's type, and may be a view as for `prefill`.
        cache: The requests' keys and values, with those of q's tokens: a `PagedCache`, a
            `BlockTableCache`, or a pair of tensors `[requests, keys, kv_heads, dim]`.
        scale, return_lse, window, softcap: As for `prefill`.
        out: Where to write the output; contiguous.

    Returns:
        The output, shaped like `q`; with `return_lse`, the output and the log-sum-exp.

    Raises:
        OperandError: The kernel does not support these tensors, or one needs a gradient.
        DeviceError: The GPU is not a Hopper.
    """
    if type(cache) is not PagedCache or window is not None:
        cache = _visible_pages(q, cache, window)
    tensors = (q, cache.keys, cache.values, cache.indptr, cache.indices, cache.last_page_len)
    if is_traced(q, cache.keys):
        operator = operators.DECODE_OPERATORS[1 if return_lse else 0]
        return _written_to(out, operator(*tensors, scale, window, softcap))
    return operators.DECODE.launch((*tensors, out), (scale, window, softcap, return_lse))


def prepare_prefill(
    q: torch.Tensor,
    k: torch.Tensor | Cache,
    v: torch.Tensor | Cache | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    with_lse: bool = False,
    out: torch.Tensor | None = None,
    config: prefill_kernel.Config | None = None,
    **options: Any,
) -> Call:
    """Check the operands of `prefill`, and return its config and kernel arguments unlaunched.

    `options` are its window, soft cap, layout and tables. Whatever they are, `out` and the call's
    results are `[batch, queries, heads, ...]`.
    """
    inputs = _inputs(q, k, v, causal, scale, **options)
    plan = plan_prefill(inputs, out, with_lse, config)
    return plan.prepare(*inputs[:3], *inputs.tables.values(), out)


def prepare_backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    d_out: torch.Tensor,
    *,
    deterministic: bool = False,
    **options: Any,
) -> Backward:
    """Run `prefill` with these options, and return its backward pass for `d_out` unlaunched."""
    inputs = _inputs(q, k, v, **options)
    d_out = _as_batch(options.get("layout", "NHD"), inputs.form.ragged, "d_out", d_out)
    out, lse = operators.run_prefill(inputs, None, True)
    return plan_backward(inputs, out, lse, d_out, None, deterministic)


def prepare_decode(
    q: torch.Tensor,
    cache: Cache,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    config: decode_kernel.Config | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Call:
    """Check the operands of `decode`, and return its config and kernel arguments unlaunched."""
    pages = _visible_pages(q, cache, window)
    plan = plan_decode(q, pages, out, scale, window, softcap, True, config)
    return plan.prepare(q, *pages.tensors.values(), out, cache=pages)


def _inputs(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: float | None = None,
    layout: str = "NHD",
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens: Any = None,
    cu_seqlens_k: Any = None,
    key_range: Any = None,
) -> Inputs:
    """The arguments of `prefill`, in the one form that its kernel and operators take."""
    tables = {"cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens_k, "key_range": key_range}
    operands.require_tensors(**{name: it for name, it in tables.items() if it is not None})
    is_ragged, options = cu_seqlens is not None, (bool(causal), scale, window, softcap, cu_seqlens)
    q = _as_batch(layout, is_ragged, "q", q)
    if isinstance(k, Cache):
        if (v is not None and v is not k) or cu_seqlens_k is not None or key_range is not None:
            raise OperandError(
                "a cache has its own values and lengths; leave out v and their tables"
            )
        pages = k.paged()
        table = (pages.indptr, pages.indices, pages.last_page_len)
        return Inputs(q, pages.keys, pages.values, *options, *table)
    if (key_range if is_ragged else cu_seqlens_k) is not None:
        raise OperandError("cu_seqlens_k goes with cu_seqlens, and key_range goes without")
    k, v = _as_batch(layout, is_ragged, "k", k), _as_batch(layout, is_ragged, "v", v)
    if is_ragged and cu_seqlens_k is None:
        if q.shape[1] != k.shape[1]:
            raise OperandError(
                f"q has {q.shape[1]} tokens and k has {k.shape[1]}; pass cu_seqlens_k"
            )
        cu_seqlens_k = cu_seqlens
    return Inputs(q, k, v, *options, cu_seqlens_k if is_ragged else key_range)


def _as_batch(layout: str, is_ragged: bool, name: str, tensor: Any) -> torch.Tensor:
    """A view of a tensor as `[batch, tokens, heads, dim]`."""
    if layout not in ("NHD", "HND"):
        raise OperandError(f'layout is "NHD" or "HND", not {layout!r}')
    if not isinstance(tensor, torch.Tensor):
        operands.require_tensors(**{name: tensor})
    if tensor.ndim != 4 - is_ragged and (is_ragged or layout == "HND"):
        axes = "tokens, heads, dim" if layout == "NHD" else "heads, tokens, dim"
        rule = f"with cu_seqlens, {name} is [{axes}]" if is_ragged else f"{name} is [batch, {axes}]"
        raise OperandError(f"{rule}; got {tuple(tensor.shape)}")
    tensor = tensor.unsqueeze(0) if is_ragged else tensor
    return tensor.transpose(1, 2) if layout == "HND" else tensor  # type: ignore[no-any-return]


def _as_given(layout: str, is_ragged: bool, result: torch.Tensor) -> torch.Tensor:
    result = result.transpose(1, 2) if layout == "HND" else result
    return result.squeeze(0) if is_ragged else result


def _visible_pages(q: Any, cache: Any, window: int | None) -> PagedCache:
    if window is None:
        return as_cache(cache).paged()
    operands.require_tensors(q=q)
    tokens = q.shape[1] if q.ndim == 4 else 1
    return as_cache(cache).paged(last_tokens=plans.checked_window(window) + tokens - 1)


def _written_to(out: torch.Tensor | None, result: Result) -> Result:
    if isinstance(result, torch.Tensor):
        return written_to(out, result)
    return written_to(out, result[0]), result[1]
