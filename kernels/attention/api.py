"""The torch functions, and the operators behind them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.attention import decode_kernel, plans, prefill_kernel
from tirx_prof.kernels.attention.calls import (
    Call,
    Result,
    decode_call,
    new_lse,
    prefill_call,
    run_decode,
    run_prefill,
)
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.attention.plans import (
    HEAD_DIMS,
    Config,
    build_kernel,
    check_heads,
    make_kernel,
)
from tirx_prof.kernels.operands import OperandError
from tirx_prof.kernels.operators import define_operator, is_traced, written_to

__all__ = [
    "HEAD_DIMS",
    "Call",
    "Config",
    "Result",
    "build_kernel",
    "check_heads",
    "decode",
    "make_kernel",
    "prefill",
    "prepare_decode",
    "prepare_prefill",
]


def prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """`softmax(scale * q @ k.T) @ v` for q `[batch, queries, heads, dim]` and k and v
    `[batch, keys, kv_heads, dim]`.

    The causal mask is aligned to the last key. The log-sum-exp is `[batch, queries, heads]`, in
    natural units. A query that sees no key gives zeros and minus infinity.
    """
    if is_traced(q, k):
        return _written_to(out, _PREFILL[1 if return_lse else 0](q, k, v, bool(causal), scale))
    return run_prefill(q, k, v, causal, scale, return_lse, out)


def decode(
    q: torch.Tensor,
    cache: PagedCache,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """The same for q `[requests, heads, dim]`, each of which sees all its request's keys."""
    _require_cache(cache)
    tensors = (cache.keys, cache.values, cache.indptr, cache.indices, cache.last_page_len)
    if is_traced(q, cache.keys):
        return _written_to(out, _DECODE[1 if return_lse else 0](q, *tensors, scale))
    return run_decode(q, *tensors, scale, return_lse, out)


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
    """What `prefill` would launch."""
    plan = plans.plan_prefill(q, k, v, causal, scale, out, config)
    return prefill_call(plan, q, k, v, with_lse, out)


def prepare_decode(
    q: torch.Tensor,
    cache: PagedCache,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    config: decode_kernel.Config | None = None,
) -> Call:
    """What `decode` would launch."""
    _require_cache(cache)
    return decode_call(plans.plan_decode(q, cache, scale, out, config), q, cache, out)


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
    """Without the log-sum-exp, and with it."""
    run_both, describe_both = (functools.partial(f, return_lse=True) for f in (run, describe))
    return (
        define_operator(f"{name}({parameters}) -> Tensor", run, describe),
        define_operator(
            f"{name}_with_lse({parameters}) -> (Tensor, Tensor)", run_both, describe_both
        ),
    )


_PREFILL = _operators(
    "prefill",
    "Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None",
    run_prefill,
    _describe_prefill,
)
_DECODE = _operators(
    "decode",
    "Tensor q, Tensor keys, Tensor values, Tensor indptr, Tensor indices, Tensor last_page_len, "
    "float? scale=None",
    run_decode,
    _describe_decode,
)
