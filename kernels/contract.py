"""The host side that all kernels share, from a call's operands to its launch.

| Step | A kernel gives | Runs |
|---|---|---|
| check | `describe`, which checks types and shapes and gives empty results | while torch traces |
| key | `key`, a hashable of what a plan depends on | on every call |
| plan | `plan`, which checks everything and chooses the build | for a new key, or after a refusal |
| scratch | `scratch.take` or `addresses.Scratch`, if it needs any | within the launch |
| launch | `Plan.launch`, which allocates the results and calls the build | on every call |
| operator | a schema for `operators.define_operator` | on import |

What a key leaves out, the build's host code must refuse before it launches anything.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch.autograd import forward_ad

from tirx_prof.codegen.artifact import call_error
from tirx_prof.kernels import scratch
from tirx_prof.kernels.operands import overlaps

Tensors = tuple[Any, ...]  # a call's inputs and then its `out`; None for one that is not given
ResultT = TypeVar("ResultT")
_MOST_PLANS = 4096


@dataclass(frozen=True)
class Plan(Generic[ResultT]):
    """What holds for all calls with the same key.

    `spans_bytes` has the span of each of the call's tensors, or 0 for a contiguous one. A plan
    that `is_empty` has nothing to compute, and is not kept.
    """

    spans_bytes: tuple[int, ...]
    is_empty: bool
    floating_inputs: ClassVar[int]  # so many of the first tensors can need a gradient

    def launch(self, tensors: Tensors) -> ResultT:
        """Run the kernel on torch's current stream, and return its results."""
        raise NotImplementedError


class Launcher(Generic[ResultT]):
    """Launches one kernel, and keeps its plans so that a repeated call takes little host time.

    `key` is called with a call's tensors, and `plan` with its tensors and then its options.
    """

    def __init__(
        self, name: str, key: Callable[..., Hashable], plan: Callable[..., Plan[ResultT]]
    ) -> None:
        self._name, self._key, self._plan = name, key, plan
        self._plans: dict[Hashable, Plan[ResultT]] = {}

    def launch(self, tensors: Tensors, options: tuple[Any, ...]) -> ResultT:
        """The results of a call. Raises an `OperandError` if the kernel does not support it."""
        key = None
        try:
            key = options, self._key(*tensors)
            plan = self._plans[key]
            is_kept = _is_safe(plan, tensors)
        except (KeyError, AttributeError, TypeError):
            is_kept = False
        while True:
            if not is_kept:
                plan = self._plan_anew(key, tensors, options)
            try:
                if tensors[-1] is not None:  # autograd may have saved it for a backward pass
                    torch.autograd.graph.increment_version(tensors[-1])
                return plan.launch(tensors)
            except (TypeError, ValueError, RuntimeError) as error:
                scratch.release()
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                if isinstance(error, RuntimeError) or not is_kept:
                    raise call_error(self._name, error) from None
                is_kept = False  # the host code launched nothing, and planning names the cause

    def _plan_anew(
        self, key: Hashable, tensors: Tensors, options: tuple[Any, ...]
    ) -> Plan[ResultT]:
        plan = self._plan(*tensors, *options)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        if not plan.is_empty:
            with contextlib.suppress(TypeError):  # an option that cannot be a key
                self._plans[key] = plan
        return plan


def layout(tensor: torch.Tensor) -> Hashable:
    """A tensor's shape, strides, type and device, for a key."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _is_safe(plan: Plan[Any], tensors: Tensors) -> bool:
    """Whether a call is free of what no key and no host code sees: gradients, and overlaps."""
    if forward_ad._current_level >= 0:
        return False
    for tensor in tensors[: plan.floating_inputs]:
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            return False
    if (out := tensors[-1]) is not None:
        if out.requires_grad and torch.is_grad_enabled():
            return False
        out_bytes = plan.spans_bytes[-1] or out.nbytes
        for tensor, span_bytes in zip(tensors[:-1], plan.spans_bytes, strict=False):
            if tensor is not None and overlaps(tensor, span_bytes or tensor.nbytes, out, out_bytes):
                return False
    return True
