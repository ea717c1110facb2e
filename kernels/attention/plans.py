"""From a call's operands to its launches: the checks, and the choice of a build."""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import tvm_ffi

from tirx_prof import scratch
from tirx_prof.codegen.artifact import Artifact
from tirx_prof.kernels import operands
from tirx_prof.kernels.attention import decode_kernel, merge_kernel, prefill_kernel
from tirx_prof.kernels.attention.decode_entry import ENTRY, with_entry
from tirx_prof.kernels.attention.paged_cache import PagedCache
from tirx_prof.kernels.hopper.softmax import LOG2_E
from tirx_prof.kernels.operands import ARCH, OperandError
from tirx_prof.profiling import build

HEAD_DIMS = (64, 128)
_MOST_ELEMENTS = (1 << 31) - 1
Config = prefill_kernel.Config | decode_kernel.Config
Address = Callable[[torch.Tensor], int]


@dataclass(frozen=True)
class Plan:
    """What holds for all calls of the same shapes, types and options."""

    config: Config
    numbers: tuple[Any, ...]
    is_empty: bool

    @functools.cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """TVM's own, whose errors are not put into plain words. Built on first use."""
        built = build_kernel(self.config)
        return {name: built.executable[name] for name in built.functions}


@dataclass(frozen=True)
class PrefillPlan(Plan):
    """That of a prefill."""

    def arguments(
        self,
        tensors: tuple[torch.Tensor, ...],
        lse: torch.Tensor | None,
        address: Address = torch.Tensor.data_ptr,
    ) -> tuple[Any, ...]:
        """For q, k, v and the output."""
        return tensors + ((0, 0) if lse is None else (address(lse), lse.numel())) + self.numbers


@dataclass(frozen=True)
class DecodePlan(Plan):
    """Its scratch holds partial outputs, their log-sum-exps, and those that nobody asked for."""

    device: int
    page_size: int
    team: int
    slots: int
    offsets: tuple[int, int, int]  # in floats: of the scratch's last two parts, and of its end

    def arguments(
        self,
        tensors: tuple[torch.Tensor, ...],
        lse: torch.Tensor | None,
        start: int,
        address: Address = torch.Tensor.data_ptr,
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Those of both kernels, for q, a `PagedCache`'s tensors, the output and scratch."""
        q, keys, values, indptr, indices, last_page_len, out = tensors
        whole = start + 4 * self.offsets[1] if lse is None else address(lse)
        sums = start + 4 * self.offsets[0]
        shared = (self.page_size, out, self.slots, whole, start, sums)
        own = (address(q), indices, address(keys), address(values), *self.numbers)
        table = (address(indptr), address(last_page_len))  # the first function has checked them
        return (*own, indptr, last_page_len, *shared), (self.team, *table, *shared)

    @property
    def is_watched(self) -> bool:
        """Whether `tirx-prof run` stands before each kernel's function, which `launch` skips."""
        return not isinstance(self.functions["decode"], tvm_ffi.Function)

    def launch(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        last_page_len: torch.Tensor,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        """Both kernels, on the current stream. Raises if a tensor's layout does not fit."""
        sums, spare, end = self.offsets
        start = scratch.take(4 * end, self.device)
        try:
            self.functions[ENTRY](
                q,
                keys,
                values,
                indptr,
                indices,
                last_page_len,
                out,
                q.data_ptr(),
                keys.data_ptr(),
                values.data_ptr(),
                indptr.data_ptr(),
                last_page_len.data_ptr(),
                start + 4 * spare if lse is None else lse.data_ptr(),
                start,
                start + 4 * sums,
                self.numbers[-2],
                self.numbers[-1],
                self.team,
                self.slots,
            )
        finally:
            scratch.release(start)


def check_prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    """Raise unless types and shapes fit together; returns the type."""
    dtype = operands.dtype_name(q=q, k=k, v=v)
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise OperandError(
            "q is [batch, queries, heads, dim], and k and v are [batch, keys, kv_heads, dim]; "
            f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    check_heads(q.shape[2], k.shape[2], q.shape[3])
    return dtype


def plan_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float | None,
    out: torch.Tensor | None,
    config: prefill_kernel.Config | None = None,
) -> PrefillPlan:
    """Check everything."""
    dtype = check_prefill(q, k, v)
    batch, queries, heads, head_dim = q.shape
    log2_scale = _log2_scale(scale, head_dim)
    operands.require_dense(q=q, k=k, v=v)
    if max(q.numel(), k.numel()) > _MOST_ELEMENTS:
        raise OperandError(f"q and k have at most {_MOST_ELEMENTS} elements each; split the batch")
    gpu = operands.hopper_of(q=q, k=k, v=v, **_checked_output(q, out, q=q, k=k, v=v))
    config = config or prefill_kernel.choose_config(dtype, head_dim, bool(causal))
    if not (q.numel() and k.numel()):
        return PrefillPlan(config, (), is_empty=True)
    grid = config.launch(batch * heads, queries, gpu.sm_count)
    return PrefillPlan(config, (log2_scale, *grid), is_empty=False)


def check_decode(q: torch.Tensor, keys: torch.Tensor, requests: int) -> str:
    """Raise unless types and shapes fit together; returns the type."""
    dtype, head_dim = operands.dtype_name(q=q, cache=keys), keys.shape[-1]
    if q.ndim != 3 or q.shape[::2] != (requests, head_dim):
        raise OperandError(
            f"for this cache, q is [{requests}, heads, {head_dim}]; got {tuple(q.shape)}"
        )
    check_heads(q.shape[1], keys.shape[-2], head_dim)
    return dtype


def plan_decode(
    q: torch.Tensor,
    cache: PagedCache,
    scale: float | None,
    out: torch.Tensor | None,
    config: decode_kernel.Config | None = None,
) -> DecodePlan:
    """Check everything but the cache, which has checked itself."""
    dtype = check_decode(q, cache.keys, len(cache.last_page_len))
    batch, heads, head_dim = q.shape
    log2_scale = _log2_scale(scale, head_dim)
    operands.require_dense(q=q)
    gpu = operands.hopper_of(q=q, **_checked_output(q, out, q=q), **cache.tensors)
    config = config or decode_kernel.choose_config(dtype, head_dim)
    blocks, workers = config.launch(heads, cache.heads, gpu.sm_count)
    rows = 2 * workers * heads
    return DecodePlan(
        config,
        (*cache.byte_strides, cache.heads, log2_scale, blocks),
        is_empty=not (batch and len(cache.indices)),
        device=gpu.index,
        page_size=cache.page_size,
        team=merge_kernel.merge_team(workers, max(batch, 1)),
        slots=2 * workers,
        offsets=(rows * head_dim, rows * (head_dim + 1), rows * (head_dim + 1) + batch * heads),
    )


def make_kernel(config: Config) -> Any:
    """The marked kernel of a config."""
    if isinstance(config, prefill_kernel.Config):
        return prefill_kernel.make_kernel(config)
    return decode_kernel.make_kernel(config)


@functools.cache
def build_kernel(config: Config) -> Artifact:
    """The build that `prefill` or `decode` runs."""
    kernel = make_kernel(config)
    if isinstance(config, decode_kernel.Config):
        kernel = with_entry(kernel, config)
    return build(kernel, ARCH)


@functools.cache
def functions_of(config: Config) -> dict[str, Callable[..., Any]]:
    """Those of its build, by name."""
    built = build_kernel(config)
    return {name: built[name] for name in built.functions}


def check_heads(heads: int, kv_heads: int, head_dim: int) -> None:
    """Raise unless the kernels support these."""
    if head_dim not in HEAD_DIMS:
        raise OperandError(f"the head dimension is 64 or 128, not {head_dim}")
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise OperandError(f"the {heads} query heads are no multiple of the {kv_heads} KV heads")


def _log2_scale(scale: float | None, head_dim: int) -> float:
    if scale is None:
        return LOG2_E / math.sqrt(head_dim)
    if not isinstance(scale, numbers.Real) or not 1e-30 < scale < 1e30:
        raise OperandError(f"scale must be a positive number, not {scale!r}")
    return LOG2_E * float(scale)


def _checked_output(
    like: torch.Tensor, out: torch.Tensor | None, **inputs: torch.Tensor
) -> dict[str, torch.Tensor]:
    if out is None:
        return {}
    operands.dtype_name(q=like, out=out)
    if out.shape != like.shape:
        raise OperandError(f"out must be {tuple(like.shape)}, not {tuple(out.shape)}")
    operands.require_dense(out=out)
    operands.require_apart(out, **inputs)
    return {"out": out}
