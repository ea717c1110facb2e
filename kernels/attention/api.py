"""The torch functions, and the operators behind them."""

import math
from dataclasses import dataclass

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.attention import decode_kernel, plans, prefill_kernel
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.attention.plans import (
    HEAD_DIMS,
    Config,
    build_kernel,
    check_heads,
    make_kernel,
)
from tirx_prof.kernels.operands import OperandError
from tirx_prof.kernels.operators import Plans, define_operator, is_traced, layout, written_to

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
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
_prefill_plans, _decode_plans = Plans[plans.PrefillPlan](), Plans[plans.DecodePlan]()


@dataclass(frozen=True)
class Call:
    """A checked call: the arguments of each function of the config's module, and its results."""

    config: Config
    launches: plans.Launches
    out: torch.Tensor
    lse: torch.Tensor
    cache: PagedCache | None = None

    def run(self, return_lse: bool) -> Result:
        """Launch on the current stream."""
        if self.launches:
            plans.launch(self.config, self.launches)
        return (self.out, self.lse) if return_lse else self.out


class _Address(int):
    """Keeps its tensor alive."""

    def __new__(cls, tensor: torch.Tensor) -> "_Address":
        address = super().__new__(cls, tensor.data_ptr())
        vars(address)["tensor"] = tensor
        return address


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
        return _result(_PREFILL(q, k, v, bool(causal), scale, bool(return_lse)), out)
    return _result(_prefill(q, k, v, causal, scale, return_lse, out))


def decode(
    q: torch.Tensor,
    cache: PagedCache,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """The same for q `[requests, heads, dim]`, each of which sees all its request's keys."""
    tensors = _tensors_of(cache)
    if is_traced(q, cache.keys):
        return _result(_DECODE(q, *tensors, scale, bool(return_lse)), out)
    return _result(_decode(q, *tensors, scale, return_lse, out))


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
    out, lse = torch.empty_like(q) if out is None else out, _floats(q, with_lse)
    if plan.is_empty:
        return Call(plan.config, {}, out.zero_(), lse.fill_(-math.inf))
    return Call(plan.config, plan.launches(q, k, v, out, lse.view(-1)), out, lse)


def prepare_decode(
    q: torch.Tensor,
    cache: PagedCache,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    config: decode_kernel.Config | None = None,
) -> Call:
    """What `decode` would launch."""
    tensors, plan = _tensors_of(cache), plans.plan_decode(q, cache, scale, out, config)
    out, lse = torch.empty_like(q) if out is None else out, _floats(q, True)
    if plan.is_empty:
        return Call(plan.config, {}, out.zero_(), lse.fill_(-math.inf))
    launches = plan.launches(q, tensors, out, lse, lse.new_empty(plan.offsets[-1]), _Address)
    return Call(plan.config, launches, out, lse, cache)


def _prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    key = (layout(q), layout(k), layout(v), layout(out), causal, scale, torch.is_grad_enabled())
    plan = _prefill_plans.find(key)
    plan = plan or _prefill_plans.keep(key, plans.plan_prefill(q, k, v, causal, scale, out))
    out, lse = _output(out, q=q, k=k, v=v), _floats(q, return_lse)
    if plan.is_empty:
        out.zero_()
        lse.fill_(-math.inf)
    else:
        plans.launch(plan.config, plan.launches(q, k, v, out, lse.view(-1) if return_lse else lse))
    return [out, lse] if return_lse else [out]


def _decode(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    tensors = (keys, values, indptr, indices, last_page_len)
    key = (layout(q), layout(out), *map(layout, tensors), scale, torch.is_grad_enabled())
    plan = _decode_plans.find(key)
    if plan is None or (keys.data_ptr() | values.data_ptr()) % operands.TMA_ALIGNMENT_BYTES:
        cache = PagedCache((keys, values), indptr, indices, last_page_len, check=False)
        plan = _decode_plans.keep(key, plans.plan_decode(q, cache, scale, out))
    out, lse = _output(out, q=q), _floats(q, True) if return_lse else None
    if plan.is_empty:
        return [out.zero_()] if lse is None else [out.zero_(), lse.fill_(-math.inf)]
    scratch = torch.empty(plan.offsets[-1], dtype=torch.float32, device=q.device)
    plans.launch(plan.config, plan.launches(q, tensors, out, lse, scratch))
    return [out] if lse is None else [out, lse]


def _describe_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> list[torch.Tensor]:
    plans.check_prefill(q, k, v)
    operands.refuse_gradients(q=q, k=k, v=v)
    return [torch.empty_like(q), _floats(q, True)][: 1 + return_lse]


def _describe_decode(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    scale: float | None = None,
    return_lse: bool = False,
) -> list[torch.Tensor]:
    plans.check_decode(q, keys, last_page_len.shape[0])
    operands.refuse_gradients(q=q, keys=keys, values=values)
    return [torch.empty_like(q), _floats(q, True)][: 1 + return_lse]


def _tensors_of(
    cache: PagedCache,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    if not isinstance(cache, PagedCache):
        raise OperandError(f"cache must be a PagedCache, not {type(cache).__name__}")
    return cache.keys, cache.values, cache.indptr, cache.indices, cache.last_page_len


def _output(out: torch.Tensor | None, **inputs: torch.Tensor) -> torch.Tensor:
    """Checks the addresses, which a plan does not cover."""
    operands.require_aligned(**inputs)
    if out is None:
        return torch.empty_like(inputs["q"])
    operands.require_aligned(out=out)
    operands.require_apart(out, **inputs)
    return out


def _floats(q: torch.Tensor, for_each_query: bool) -> torch.Tensor:
    return torch.empty(q.shape[:-1] if for_each_query else 1, dtype=torch.float32, device=q.device)


def _result(tensors: list[torch.Tensor], out: torch.Tensor | None = None) -> Result:
    first = written_to(out, tensors[0])
    return first if len(tensors) == 1 else (first, tensors[1])


_PREFILL = define_operator(
    "prefill(Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, "
    "bool return_lse=False) -> Tensor[]",
    _prefill,
    _describe_prefill,
)
_DECODE = define_operator(
    "decode(Tensor q, Tensor keys, Tensor values, Tensor indptr, Tensor indices, "
    "Tensor last_page_len, float? scale=None, bool return_lse=False) -> Tensor[]",
    _decode,
    _describe_decode,
)
