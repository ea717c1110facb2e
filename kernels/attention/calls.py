"""Launches: a first call with all checks, and a repeated one with few."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.addresses import HeldAddress
from tirx_prof.kernels.attention import plans
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.attention.plans import Config
from tirx_prof.kernels.operands import TMA_ALIGNMENT_BYTES
from tirx_prof.kernels.operators import Plans

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
_prefill_plans, _decode_plans = Plans[plans.PrefillPlan](), Plans[plans.DecodePlan]()
# After one of these, a call goes through all checks, which name the cause.
_NOT_AS_BEFORE = (KeyError, AttributeError, TypeError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Call:
    """A checked call: the arguments of each function of the config's module, and its results."""

    config: Config
    launches: dict[str, tuple[Any, ...]]
    out: torch.Tensor
    lse: torch.Tensor
    cache: PagedCache | None = None

    def run(self, return_lse: bool) -> Result:
        """Launch on the current stream."""
        for name, arguments in self.launches.items():
            plans.functions_of(self.config)[name](*arguments)
        return (self.out, self.lse) if return_lse else self.out


def run_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """A repeated call leaves to the kernel's host code what that checks anyway."""
    try:
        plan = _prefill_plans[q.shape, k.shape, q.dtype, q.device, causal, scale]
        is_aligned = not (q.data_ptr() | k.data_ptr() | v.data_ptr()) % TMA_ALIGNMENT_BYTES
        if is_aligned and _is_in_order(q, k, v, out):
            result = torch.empty_like(q) if out is None else out
            lse = new_lse(q) if return_lse else None
            plan.functions["prefill"](*plan.arguments((q, k, v, result), lse))
            return result if lse is None else (result, lse)
    except _NOT_AS_BEFORE:
        pass
    plan = plans.plan_prefill(q, k, v, causal, scale, out)
    if not plan.is_empty:
        _prefill_plans.keep((q.shape, k.shape, q.dtype, q.device, causal, scale), plan)
    return prefill_call(plan, q, k, v, return_lse, out).run(return_lse)


def run_decode(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    scale: float | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    signature: object = None,
) -> Result:
    """The same, for a `PagedCache`'s tensors. Its `signature` may be given, but is not needed."""
    key = None
    try:
        key = (q.shape, keys.shape, q.dtype, q.get_device(), scale)
        plan = _decode_plans[key]
        if _is_in_order(q, keys, values, out):
            result = torch.empty_like(q) if out is None else out
            lse = new_lse(q) if return_lse else None
            plan.launch(q, keys, values, indptr, indices, last_page_len, result, lse)
            return result if lse is None else (result, lse)
    except _NOT_AS_BEFORE:
        pass
    cache = PagedCache((keys, values), indptr, indices, last_page_len, check=False)
    plan = plans.plan_decode(q, cache, scale, out)
    if not (plan.is_empty or plan.is_watched):
        _decode_plans.keep(key, plan)
    return decode_call(plan, q, cache, out).run(return_lse)


def _is_in_order(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None
) -> bool:
    """What neither a plan nor host code covers: gradients, and the place of `out`."""
    has_gradient = q.requires_grad or k.requires_grad or v.requires_grad
    if out is not None:
        operands.require_aligned(out=out)
        operands.require_apart(out, q=q, k=k, v=v)
        has_gradient = has_gradient or out.requires_grad
    return not (has_gradient and torch.is_grad_enabled())


def prefill_call(
    plan: plans.PrefillPlan,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    with_lse: bool,
    out: torch.Tensor | None,
) -> Call:
    """Allocates the results."""
    out = torch.empty_like(q) if out is None else out
    lse = new_lse(q) if with_lse else q.new_empty(1, dtype=torch.float32)
    if plan.is_empty:
        return Call(plan.config, {}, out.zero_(), lse.fill_(-math.inf))
    arguments = plan.arguments(operands.detached((q, k, v, out)), lse, HeldAddress)
    return Call(plan.config, {"prefill": arguments}, out, lse)


def decode_call(
    plan: plans.DecodePlan, q: torch.Tensor, cache: PagedCache, out: torch.Tensor | None
) -> Call:
    """Allocates the results and the scratch."""
    out, lse = torch.empty_like(q) if out is None else out, new_lse(q)
    if plan.is_empty:
        return Call(plan.config, {}, out.zero_(), lse.fill_(-math.inf))
    tensors = operands.detached((q, *cache.tensors.values(), out))
    start = HeldAddress(lse.new_empty(plan.offsets[2]))
    first, second = plan.arguments(tensors, lse, start, HeldAddress)
    return Call(plan.config, {"decode": first, "merge": second}, out, lse, cache)


def new_lse(q: torch.Tensor) -> torch.Tensor:
    """A float for each query of each head."""
    return q.new_empty(q.shape[:-1], dtype=torch.float32)
