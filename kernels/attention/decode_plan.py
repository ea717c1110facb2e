"""From a decode's operands to its launch: the checks, the build and its arguments."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.kernels import operands, scratch
from tirx_prof.kernels.addresses import HeldAddress
from tirx_prof.kernels.attention import merge_kernel, plans
from tirx_prof.kernels.attention.decode_arguments import scratch_floats
from tirx_prof.kernels.attention.decode_kernel import Config, choose_config
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.attention.plans import Call, Result, new_lse
from tirx_prof.kernels.contract import Tensors
from tirx_prof.kernels.operands import OperandError


@dataclass(frozen=True)
class DecodePlan(plans.AttentionPlan):
    """A decode's build, grid and scratch. Its tensors are q, a `PagedCache`'s five, and out."""

    config: Config
    device: int
    scratch_bytes: int
    entry = "decode"

    def launch(self, tensors: Tensors) -> Result:
        """Run decode and its merge."""
        if self.is_empty:
            return self.prepare(*tensors).run(self.with_lse)
        out = self._output(tensors)
        lse = new_lse(out) if self.with_lse else None
        lse_at = 0 if lse is None else lse.data_ptr()
        scratch_at = scratch.take(self.scratch_bytes, self.device)
        self._function(1, *self._arguments(tensors, out), lse_at, scratch_at, *self.scalars)
        scratch.release()
        return out if lse is None else (out, lse)

    def prepare(self, *tensors: Any, cache: PagedCache | None = None) -> Call:
        """What `launch` would do, with its results and its scratch allocated."""
        out, lse = self._output(tensors), new_lse(tensors[0])
        if self.is_empty:
            return self._empty_call(out, lse)
        addresses = map(HeldAddress, (lse, lse.new_empty(self.scratch_bytes // 4)))
        arguments = (*operands.detached(self._arguments(tensors, out)), *addresses, *self.scalars)
        return Call(self.config, {"decode": (0, *arguments), "merge": arguments}, out, lse, cache)

    def _output(self, tensors: Tensors) -> torch.Tensor:
        q, out = tensors[0], tensors[-1]
        if out is not None:
            return out  # type: ignore[no-any-return]
        return q.new_empty(q.shape) if self.config.general else torch.empty_like(q)

    def _arguments(self, tensors: Tensors, out: torch.Tensor) -> Tensors:
        q = tensors[0]
        if not self.config.general:
            return *tensors[:-1], out
        if out.shape != q.shape or not out.is_contiguous():
            raise ValueError("out does not fit")  # and the launcher plans anew, to say why
        return q if q.ndim == 4 else q.unsqueeze(1), *tensors[1:-1], out.flatten(1, -2)


def check_decode(q: torch.Tensor, keys: torch.Tensor, requests: int) -> str:
    """Raise unless types and shapes fit together; returns the type."""
    dtype, head_dim = operands.dtype_name(q=q, cache=keys), keys.shape[-1]
    if q.ndim not in (3, 4) or (q.shape[0], q.shape[-1]) != (requests, head_dim):
        raise OperandError(
            f"for this cache, q is [{requests}, heads, {head_dim}] or "
            f"[{requests}, tokens, heads, {head_dim}]; got {tuple(q.shape)}"
        )
    plans.check_heads(q.shape[-2], keys.shape[-2], head_dim)
    return dtype


def decode_key(q: torch.Tensor, keys: torch.Tensor, *others: Any) -> Hashable:
    """What a decode's plan depends on. The cache's strides matter only if `out` may overlap it."""
    cache_strides = others[-1] is None or keys.stride()
    return q.shape, q.stride(), keys.shape, q.dtype, q.get_device(), cache_strides


def plan_decode(
    q: torch.Tensor,
    cache: PagedCache,
    out: torch.Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    with_lse: bool,
    config: Config | None = None,
) -> DecodePlan:
    """Check a decode's operands but the cache, which checks itself, and choose build and grid."""
    dtype = check_decode(q, cache.keys, len(cache.last_page_len))
    batch, rows, head_dim = q.shape[0], q.shape[1:-1].numel(), q.shape[-1]
    log2_scale, cap_factor = plans.score_factors(scale, softcap, head_dim)
    last_scalars = (plans.checked_window(window), cap_factor)
    if max(q.numel(), 4 * rows * max(head_dim, 64)) > plans.MOST_ELEMENTS:
        raise OperandError(
            f"q has at most {plans.MOST_ELEMENTS} elements, and a quarter in a request; split it"
        )
    written = plans.checked_output(q, out, q=q, **cache.tensors)
    plans.require_views(q=q)
    operands.require_dense(**written)
    gpu = operands.hopper_of(q=q, **written, **cache.tensors)
    is_general = q.ndim == 4 or window is not None or not q.is_contiguous()
    needed = choose_config(dtype, head_dim, is_general, softcap is not None)
    config = config or needed
    if needed.general > config.general or needed.softcap != config.softcap:
        raise OperandError(f"this call needs a config such as {needed}")
    blocks, workers = config.launch(max(rows, 1), cache.heads, gpu.sm_count)
    team, slots = merge_kernel.merge_team(workers, max(batch, 1)), 2 * workers
    cache_bytes = operands.span_bytes(cache.keys)
    return DecodePlan(
        spans_bytes=(operands.span_bytes(q), cache_bytes, cache_bytes, 0, 0, 0, 0),
        is_empty=not (q.numel() and len(cache.indices)),
        config=config,
        with_lse=bool(with_lse),
        scalars=(log2_scale, blocks, team, slots, *(last_scalars if config.general else ())),
        device=gpu.index,
        scratch_bytes=4 * scratch_floats(slots, batch, rows, config.head_dim),
    )
