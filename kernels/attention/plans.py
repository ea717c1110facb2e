"""From an attention call's operands to its launch: the checks, the build and its arguments."""

import functools
import math
import numbers
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.codegen.artifact import Artifact
from tirx_prof.kernels import operands, scratch
from tirx_prof.kernels.addresses import HeldAddress
from tirx_prof.kernels.attention import decode_kernel, merge_kernel, prefill_kernel
from tirx_prof.kernels.attention.decode_arguments import scratch_floats
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.builds import build_whole
from tirx_prof.kernels.contract import Plan, Tensors
from tirx_prof.kernels.hopper.softmax import LOG2_E
from tirx_prof.kernels.operands import OperandError

HEAD_DIMS = (64, 128)
_MOST_ELEMENTS = (1 << 31) - 1  # the kernels index with 32 bits
_STRIDES = range(8, _MOST_ELEMENTS, 8)  # TMA steps by 16 bytes
_PREFILL_DIMS = range(8, max(HEAD_DIMS) + 1, 8)
Config = prefill_kernel.Config | decode_kernel.Config
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Call:
    """A checked call: the arguments of each function of the config's module, and its results."""

    config: Config
    launches: dict[str, tuple[Any, ...]]
    out: torch.Tensor
    lse: torch.Tensor
    cache: PagedCache | None = None

    def run(self, return_lse: bool) -> Result:
        """Launch on the current stream; returns the output, with the log-sum-exp if asked."""
        for name, arguments in self.launches.items():
            build_kernel(self.config)[name](*arguments)
        return (self.out, self.lse) if return_lse else self.out


@dataclass(frozen=True)
class _AttentionPlan(Plan[Result]):
    """What the plans of prefill and decode share. `scalars` end the kernel's arguments."""

    config: Config
    with_lse: bool
    scalars: tuple[float, ...]
    floating_inputs = 3

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        name = "decode" if isinstance(self.config, decode_kernel.Config) else "prefill"
        return build_kernel(self.config).executable[name]  # type: ignore[no-any-return]

    def _empty_call(self, out: torch.Tensor, lse: torch.Tensor) -> Call:
        return Call(self.config, {}, out.zero_(), lse.fill_(-math.inf))


@dataclass(frozen=True)
class PrefillPlan(_AttentionPlan):
    """A prefill's build and grid. Its tensors are q, k, v and out."""

    def launch(self, tensors: Tensors) -> Result:
        """Run the prefill."""
        if self.is_empty:
            return self.prepare(*tensors).run(self.with_lse)
        q, k, v, out = tensors
        out = torch.empty_like(q) if out is None else out
        if not self.with_lse:
            self._function(q, k, v, out, 0, 0, *self.scalars)
            return out
        lse = new_lse(q)
        self._function(q, k, v, out, lse.data_ptr(), lse.numel(), *self.scalars)
        return out, lse

    def prepare(self, q: Any, k: Any, v: Any, out: Any) -> Call:
        """What `launch` would do, with its results allocated."""
        out = torch.empty_like(q) if out is None else out
        lse = new_lse(q) if self.with_lse else q.new_empty(1, dtype=torch.float32)
        if self.is_empty:
            return self._empty_call(out, lse)
        arguments = (*operands.detached((q, k, v, out)), HeldAddress(lse), lse.numel())
        return Call(self.config, {"prefill": arguments + self.scalars}, out, lse)


@dataclass(frozen=True)
class DecodePlan(_AttentionPlan):
    """A decode's build, grid and scratch. Its tensors are q, a `PagedCache`'s five, and out."""

    device: int
    scratch_bytes: int

    def launch(self, tensors: Tensors) -> Result:
        """Run decode and its merge."""
        if self.is_empty:
            return self.prepare(*tensors).run(self.with_lse)
        q, out = tensors[0], tensors[-1]
        out = torch.empty_like(q) if out is None else out
        lse = new_lse(q) if self.with_lse else None
        lse_at = 0 if lse is None else lse.data_ptr()
        scratch_at = scratch.take(self.scratch_bytes, self.device)
        self._function(1, *tensors[:-1], out, lse_at, scratch_at, *self.scalars)
        scratch.release()
        return out if lse is None else (out, lse)

    def prepare(self, *tensors: Any, cache: PagedCache | None = None) -> Call:
        """What `launch` would do, with its results and its scratch allocated."""
        q, out = tensors[0], tensors[-1]
        out, lse = torch.empty_like(q) if out is None else out, new_lse(q)
        if self.is_empty:
            return self._empty_call(out, lse)
        addresses = map(HeldAddress, (lse, lse.new_empty(self.scratch_bytes // 4)))
        arguments = (*operands.detached((*tensors[:-1], out)), *addresses, *self.scalars)
        return Call(self.config, {"decode": (0, *arguments), "merge": arguments}, out, lse, cache)


def check_prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    """Raise unless types and shapes fit together; returns the type."""
    dtype = operands.dtype_name(q=q, k=k, v=v)
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise OperandError(
            "q is [batch, queries, heads, dim], and k and v are [batch, keys, kv_heads, dim]; "
            f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if q.shape[3] not in _PREFILL_DIMS:
        raise OperandError(f"the head dimension is a multiple of 8 up to 128, not {q.shape[3]}")
    _check_groups(q.shape[2], k.shape[2])
    return dtype


def prefill_key(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: Any) -> Hashable:
    """What a prefill's plan depends on. The kernel's host code checks the rest."""
    strides = q.stride(), k.stride(), v.stride(), out is None or out.stride()
    return q.shape, k.shape, q.dtype, q.get_device(), strides


def plan_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    with_lse: bool,
    config: prefill_kernel.Config | None = None,
) -> PrefillPlan:
    """Check all of a prefill's operands, and choose its build and grid."""
    dtype = check_prefill(q, k, v)
    batch, queries, heads, head_dim = q.shape
    log2_scale = _log2_scale(scale, head_dim)
    written = _checked_output(q, out, q=q, k=k, v=v)
    _require_views(q=q, k=k, v=v, **written)
    if max(q.numel(), k.numel()) > _MOST_ELEMENTS:
        raise OperandError(f"q and k have at most {_MOST_ELEMENTS} elements each; split the batch")
    gpu = operands.hopper_of(q=q, k=k, v=v, **written)
    config = config or prefill_kernel.choose_config(dtype, head_dim, bool(causal))
    if config.head_dim < head_dim:
        raise OperandError(f"the config is for a head dimension up to {config.head_dim}")
    is_empty = not (q.numel() and k.numel())
    spans_bytes = tuple(0 if it is None else operands.span_bytes(it) for it in (q, k, v, out))
    grid = () if is_empty else config.launch(batch * heads, queries, gpu.sm_count)
    return PrefillPlan(spans_bytes, is_empty, config, bool(with_lse), (log2_scale, *grid))


def check_decode(q: torch.Tensor, keys: torch.Tensor, requests: int) -> str:
    """Raise unless types and shapes fit together; returns the type."""
    dtype, head_dim = operands.dtype_name(q=q, cache=keys), keys.shape[-1]
    if q.ndim != 3 or q.shape[::2] != (requests, head_dim):
        raise OperandError(
            f"for this cache, q is [{requests}, heads, {head_dim}]; got {tuple(q.shape)}"
        )
    check_heads(q.shape[1], keys.shape[-2], head_dim)
    return dtype


def decode_key(q: torch.Tensor, keys: torch.Tensor, *others: Any) -> Hashable:
    """What a decode's plan depends on. The strides decide only whether `out` overlaps the cache."""
    return q.shape, keys.shape, q.dtype, q.get_device(), others[-1] is None or keys.stride()


def plan_decode(
    q: torch.Tensor,
    cache: PagedCache,
    out: torch.Tensor | None,
    scale: float | None,
    with_lse: bool,
    config: decode_kernel.Config | None = None,
) -> DecodePlan:
    """Check a decode's operands but the cache, which checks itself, and choose build and grid."""
    dtype = check_decode(q, cache.keys, len(cache.last_page_len))
    batch, heads, head_dim = q.shape
    log2_scale = _log2_scale(scale, head_dim)
    if max(q.numel(), 2 * heads * head_dim) > _MOST_ELEMENTS:
        raise OperandError(
            f"q has at most {_MOST_ELEMENTS} elements, and half as many in a request; split it"
        )
    written = _checked_output(q, out, q=q, **cache.tensors)
    operands.require_dense(q=q, **written)
    gpu = operands.hopper_of(q=q, **written, **cache.tensors)
    config = config or decode_kernel.choose_config(dtype, head_dim)
    blocks, workers = config.launch(heads, cache.heads, gpu.sm_count)
    team, slots = merge_kernel.merge_team(workers, max(batch, 1)), 2 * workers
    cache_bytes = operands.span_bytes(cache.keys)
    return DecodePlan(
        spans_bytes=(0, cache_bytes, cache_bytes, 0, 0, 0, 0),
        is_empty=not (batch and len(cache.indices)),
        config=config,
        with_lse=bool(with_lse),
        scalars=(log2_scale, blocks, team, slots),
        device=gpu.index,
        scratch_bytes=4 * scratch_floats(slots, batch, heads, head_dim),
    )


def make_kernel(config: Config) -> Any:
    """The TIRx of a prefill's or a decode's config, with its markers, to build or profile."""
    if isinstance(config, prefill_kernel.Config):
        return prefill_kernel.make_kernel(config)
    return decode_kernel.make_kernel(config)


@functools.cache
def build_kernel(config: Config) -> Artifact:
    """The build that `prefill` or `decode` runs for a config."""
    return build_whole(make_kernel, config)


def check_heads(heads: int, kv_heads: int, head_dim: int) -> None:
    """Raise unless the kernels support this head dimension and these numbers of heads."""
    if head_dim not in HEAD_DIMS:
        raise OperandError(f"the head dimension is 64 or 128, not {head_dim}")
    _check_groups(heads, kv_heads)


def _check_groups(heads: int, kv_heads: int) -> None:
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise OperandError(f"the {heads} query heads are no multiple of the {kv_heads} KV heads")


def new_lse(q: torch.Tensor) -> torch.Tensor:
    """An empty tensor for the log-sum-exps: a float for each query of each head."""
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def _log2_scale(scale: float | None, head_dim: int) -> float:
    if scale is None:
        return LOG2_E / math.sqrt(head_dim)
    if not isinstance(scale, numbers.Real) or not 1e-30 < scale < 1e30:
        raise OperandError(f"scale must be a positive number, not {scale!r}")
    return LOG2_E * float(scale)


def _require_views(**tensors: torch.Tensor) -> None:
    """Raise unless TMA can address each tensor as it lies."""
    for name, tensor in tensors.items():
        *outer, last = tensor.stride()
        steps = [step for n, step in zip(tensor.shape, outer, strict=False) if n > 1]
        if tensor.numel() and (last != 1 or any(it not in _STRIDES for it in steps)):
            raise OperandError(
                f"{name} has strides {tensor.stride()}, where TMA needs positive multiples of "
                f"8 below 2^31 and then 1; pass {name}.contiguous()"
            )
    operands.require_aligned(**tensors)


def _checked_output(
    like: torch.Tensor, out: torch.Tensor | None, **inputs: torch.Tensor
) -> dict[str, torch.Tensor]:
    if out is None:
        return {}
    operands.dtype_name(q=like, out=out)
    if out.shape != like.shape:
        raise OperandError(f"out must be {tuple(like.shape)}, not {tuple(out.shape)}")
    operands.require_apart(out, **inputs)
    return {"out": out}
