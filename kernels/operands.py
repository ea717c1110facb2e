"""Checks that the torch functions share, so that a kernel never sees what it cannot handle."""

from typing import Any

import torch

from tirx_prof.codegen.arch import Gpu, require_gpu
from tirx_prof.codegen.errors import Error

ARCH = "sm_90a"
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
TMA_ALIGNMENT_BYTES = 16


class OperandError(Error, ValueError):
    """A kernel does not support this input."""


def require_tensors(**tensors: object) -> None:
    """Raise unless each is a torch tensor."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise OperandError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def dtype_name(**tensors: torch.Tensor) -> str:
    """The one 16-bit type that the tensors share."""
    require_tensors(**tensors)
    dtypes = {tensor.dtype for tensor in tensors.values()}
    if len(dtypes) != 1 or next(iter(dtypes)) not in _NAMES:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise OperandError(f"all operands must be bfloat16, or all float16; {found}")
    return _NAMES[dtypes.pop()]


def gpu_index(**tensors: torch.Tensor) -> int:
    """The one GPU that holds the tensors. None of them may need a gradient."""
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        found = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise OperandError(f"all operands must be on one GPU; {found}")
    refuse_gradients(**tensors)
    return int(devices.pop().index)


def hopper_of(**tensors: torch.Tensor) -> Gpu:
    """The GPU of `gpu_index`, which must be able to run our kernels."""
    gpu = require_gpu(gpu_index(**tensors))
    gpu.check_runs(ARCH)
    return gpu


def refuse_gradients(**tensors: torch.Tensor) -> None:
    """Raise if autograd would have to record a call on these."""
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise OperandError(f"{name} needs a gradient, and there is none; use torch.no_grad()")


def detached(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A kernel's arguments as TVM takes them: without parameters."""
    return tuple(a.detach() if getattr(a, "requires_grad", False) else a for a in arguments)


def require_dense(**tensors: torch.Tensor) -> None:
    """Raise unless each tensor is contiguous and starts where TMA can."""
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise OperandError(f"{name} has strides {tensor.stride()}; pass {name}.contiguous()")
    require_aligned(**tensors)


def require_aligned(**tensors: torch.Tensor) -> None:
    """Raise unless each tensor starts where TMA can."""
    for name, tensor in tensors.items():
        if tensor.data_ptr() % TMA_ALIGNMENT_BYTES:
            raise OperandError(f"{name} is not aligned to 16 bytes; pass {name}.clone()")


def span_bytes(tensor: torch.Tensor) -> int:
    """From the start of its first element to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def require_apart(out: torch.Tensor, **inputs: torch.Tensor) -> None:
    """Raise if a dense output shares memory with a dense input."""
    start = out.data_ptr()
    for name, tensor in inputs.items():
        if start < tensor.data_ptr() + tensor.nbytes and tensor.data_ptr() < start + out.nbytes:
            raise OperandError(f"out overlaps {name}")
