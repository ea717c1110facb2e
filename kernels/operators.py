"""Registering a kernel as a torch operator, so that `torch.compile` can trace its function."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tirx_prof.kernels.operands import OperandError

NAMESPACE = "tirx_prof"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def define_operator(
    schema: str,
    run: Callable[..., Any],
    describe: Callable[..., Any],
    gradient: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Register `torch.ops.tirx_prof.NAME`; `describe` gives its results without computing them.

    `gradient` is the `setup_context` and the `backward` of an autograd function. Without it,
    autograd passes straight through, which costs no host time, so both must refuse gradients.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    if gradient is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        save, backward = gradient
        torch.library.register_autograd(
            f"{NAMESPACE}::{name}", backward, setup_context=save, lib=_LIBRARY
        )
    torch.library.register_fake(f"{NAMESPACE}::{name}", describe, lib=_LIBRARY)
    operator: Callable[..., Any] = getattr(getattr(torch.ops, NAMESPACE), name).default
    return operator


def is_traced(first: object, second: object) -> bool:
    """Whether torch has to see a call on these as an operator. Other calls skip its dispatcher."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return True
    if type(first) in _PLAIN and type(second) in _PLAIN:
        return False
    return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)


def written_to(out: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
    """An operator's result, copied if the caller gave `out`."""
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise OperandError("out must have the shape and the type of the result")
    return out.copy_(result)
