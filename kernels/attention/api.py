"""Attention's torch functions, `prefill` and `decode`, and the torch operators behind them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.attention import decode_kernel, plans, prefill_kernel
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.attention.plans import Call, Result, new_lse
from tirx_prof.kernels.attention.plans import build_kernel as build_kernel
from tirx_prof.kernels.attention.plans import make_kernel as make_kernel
from tirx_prof.kernels.contract import Launcher
from tirx_prof.kernels.operands import OperandError
from tirx_prof.kernels.operators import define_operator, is_traced, written_to


def prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    layout: str = "NHD",
) -> Result:
    """Attention over dense tensors: `softmax(scale * q @ k.T) @ v`, on the current stream.

    A query that sees no key gives zeros, and a log-sum-exp of minus infinity.

    Args:
        q: `[batch, queries, heads, dim]`, in bfloat16 or float16; dim is a multiple of 8 up to 128.
            Like k, v and out, it may be any view with contiguous rows that are aligned to 16 bytes.
        k, v: `[batch, keys, kv_heads, dim]`, where kv_heads divides heads.
        causal: Apply a causal mask, which is aligned to the last key.
        scale: The factor on the scores; by default `1 / sqrt(dim)`.
        return_lse: Also return the natural log-sum-exp, as `[batch, queries, heads]`.
        out: Where to write the output.
        layout: With "HND", heads come before tokens in every tensor, as in torch's attention.

    Returns:
        The output, shaped like `q`; with `return_lse`, the output and the log-sum-exp.

    Raises:
        OperandError: The kernel does not support these tensors.
        DeviceError: The GPU is not a Hopper.
    """
    if layout != "NHD":
        q, k, v, out = _tokens_first(layout, q=q, k=k, v=v, out=out)
        result = prefill(q, k, v, causal=causal, scale=scale, return_lse=return_lse, out=out)
        if isinstance(result, torch.Tensor):
            return result.transpose(1, 2)
        return result[0].transpose(1, 2), result[1].transpose(1, 2)
    if is_traced(q, k):
        operator = _PREFILL_OPERATORS[1 if return_lse else 0]
        return _written_to(out, operator(q, k, v, bool(causal), scale))
    return _PREFILL.launch((q, k, v, out), (causal, scale, return_lse))


def decode(
    q: torch.Tensor,
    cache: PagedCache,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """Attention of one query token for each request over a paged cache, on the current stream.

    Args:
        q: `[requests, heads, dim]`, contiguous, in the cache's type.
        cache: The requests' keys and values.
        scale, return_lse, out: As for `prefill`.

    Returns:
        The output, shaped like `q`; with `return_lse`, the output and the log-sum-exp.

    Raises:
        OperandError: The kernel does not support these tensors.
        DeviceError: The GPU is not a Hopper.
    """
    _require_cache(cache)
    tensors = (cache.keys, cache.values, cache.indptr, cache.indices, cache.last_page_len)
    if is_traced(q, cache.keys):
        return _written_to(out, _DECODE_OPERATORS[1 if return_lse else 0](q, *tensors, scale))
    return _DECODE.launch((q, *tensors, out), (scale, return_lse))


def prepare_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    with_lse: bool = False,
    out: torch.Tensor | None = None,
    config: prefill_kernel.Config | None = None,
) -> Call:
    """Check the operands of `prefill`, and return its config and kernel arguments unlaunched."""
    return plans.plan_prefill(q, k, v, out, causal, scale, with_lse, config).prepare(q, k, v, out)


def prepare_decode(
    q: torch.Tensor,
    cache: PagedCache,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    config: decode_kernel.Config | None = None,
) -> Call:
    """Check the operands of `decode`, and return its config and kernel arguments unlaunched."""
    _require_cache(cache)
    plan = plans.plan_decode(q, cache, out, scale, True, config)
    return plan.prepare(q, *cache.tensors.values(), out, cache=cache)


def _plan_decode(*arguments: Any) -> plans.DecodePlan:
    q, keys, values, indptr, indices, last_page_len, out, scale, with_lse = arguments
    cache = PagedCache((keys, values), indptr, indices, last_page_len, check=False)
    return plans.plan_decode(q, cache, out, scale, with_lse)


def _run_prefill(
    q: Any, k: Any, v: Any, causal: bool = False, scale: Any = None, return_lse: bool = False
) -> Result:
    return _PREFILL.launch((q, k, v, None), (causal, scale, return_lse))


def _run_decode(*arguments: Any, return_lse: bool = False) -> Result:
    """The decode operator. torch passes six tensors, and the scale only if it is not None."""
    scale = arguments[6] if len(arguments) > 6 else None
    return _DECODE.launch((*arguments[:6], None), (scale, return_lse))


def _describe_prefill(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, return_lse: bool = False
) -> Result:
    plans.check_prefill(q, k, v)
    operands.refuse_gradients(q=q, k=k, v=v)
    return (torch.empty_like(q), new_lse(q)) if return_lse else torch.empty_like(q)


def _describe_decode(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *table: Any, return_lse: bool = False
) -> Result:
    plans.check_decode(q, keys, table[2].shape[0])
    operands.refuse_gradients(q=q, keys=keys, values=values)
    return (torch.empty_like(q), new_lse(q)) if return_lse else torch.empty_like(q)


def _tokens_first(layout: str, **tensors: torch.Tensor | None) -> list[Any]:
    if layout != "HND":
        raise OperandError(f'layout is "NHD" or "HND", not {layout!r}')
    given = {name: it for name, it in tensors.items() if it is not None}
    operands.require_tensors(**given)
    for name, tensor in given.items():
        if tensor.ndim != 4:
            raise OperandError(f"{name} is [batch, heads, tokens, dim]; got {tuple(tensor.shape)}")
    return [None if it is None else it.transpose(1, 2) for it in tensors.values()]


def _require_cache(cache: PagedCache) -> None:
    if not isinstance(cache, PagedCache):
        raise OperandError(f"cache must be a PagedCache, not {type(cache).__name__}")


def _written_to(out: torch.Tensor | None, result: Result) -> Result:
    if isinstance(result, torch.Tensor):
        return written_to(out, result)
    return written_to(out, result[0]), result[1]


def _operators(
    name: str, parameters: str, run: Callable[..., Result], describe: Callable[..., Result]
) -> tuple[Callable[..., Result], Callable[..., Result]]:
    """Register an operator without the log-sum-exp and one with it; returns both."""
    run_both, describe_both = (functools.partial(f, return_lse=True) for f in (run, describe))
    return (
        define_operator(f"{name}({parameters}) -> Tensor", run, describe),
        define_operator(
            f"{name}_with_lse({parameters}) -> (Tensor, Tensor)", run_both, describe_both
        ),
    )


_PREFILL = Launcher[Result]("prefill", plans.prefill_key, plans.plan_prefill)
_DECODE = Launcher[Result]("decode", plans.decode_key, _plan_decode)
_PREFILL_OPERATORS = _operators(
    "prefill",
    "Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None",
    _run_prefill,
    _describe_prefill,
)
_DECODE_OPERATORS = _operators(
    "decode",
    "Tensor q, Tensor keys, Tensor values, Tensor indptr, Tensor indices, Tensor last_page_len, "
    "float? scale=None",
    _run_decode,
    _describe_decode,
)
