"""Checks that the torch functions share, so that a kernel never sees what it cannot handle."""

from typing import Any

import torch
from torch.autograd import forward_ad

from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES
from tirx_prof.support.errors import Error
from tirx_prof.support.gpu import Gpu, require_gpu

ARCH = "sm_90a"
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class OperandError(Error, ValueError):
    """A kernel does not support this input."""


def require_tensors(**tensors: object) -> None:
    """Raise unless each is a torch tensor."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise OperandError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def name_of(dtype: torch.dtype) -> str:
    """A torch type's name in TVM and in configs."""
    return str(dtype).removeprefix("torch.")


def dtype_name(**tensors: torch.Tensor) -> str:
    """The name of the tensors' common 16-bit type; raises if they have none."""
    require_tensors(**tensors)
    dtypes = {tensor.dtype for tensor in tensors.values()}
    if len(dtypes) != 1 or next(iter(dtypes)) not in _NAMES:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise OperandError(f"all operands must be bfloat16, or all float16; {found}")
    return _NAMES[dtypes.pop()]


def gpu_index(**tensors: torch.Tensor) -> int:
    """The index of the one GPU that holds the tensors; raises if one needs a gradient."""
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        found = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise OperandError(f"all operands must be on one GPU; {found}")
    refuse_gradients(**tensors)
    return int(devices.pop().index)


def hopper_of(**tensors: torch.Tensor) -> Gpu:
    """The GPU that holds the tensors; raises unless it can run our kernels."""
    gpu = require_gpu(gpu_index(**tensors))
    gpu.check_runs(ARCH)
    return gpu


def refuse_gradients(remedy: str = "use torch.no_grad()", /, **tensors: torch.Tensor) -> None:
    """Raise if autograd would have to record a call on these."""
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise OperandError(f"{name} needs a gradient, and there is none; {remedy}")
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise OperandError(f"{name} has a tangent, and there is no forward-mode gradient")


def detached(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A kernel's arguments with parameters detached, since TVM refuses tensors with gradients."""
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
    """The bytes from the start of a tensor's first element to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def overlaps(one: torch.Tensor, one_bytes: int, other: torch.Tensor, other_bytes: int) -> bool:
    """Whether two tensors with these spans meet. Different columns of one matrix do not."""
    if not -one_bytes < one.data_ptr() - other.data_ptr() < other_bytes:
        return False
    strides = one.stride()
    if one.ndim != 2 or strides != other.stride() or one.dtype != other.dtype or 1 not in strides:
        return bool(one_bytes and other_bytes)
    pitch, axis = max(strides), strides.index(1)
    gap = (other.data_ptr() - one.data_ptr()) // one.element_size() % pitch
    return not one.shape[axis] <= gap <= pitch - other.shape[axis]


def require_apart(out: torch.Tensor, **inputs: torch.Tensor) -> None:
    """Raise if the output shares memory with an input, or may share it with itself."""
    reach = 1
    for stride, extent in sorted(zip(out.stride(), out.shape, strict=True)):
        if extent > 1 and stride < reach and out.numel():
            raise OperandError(f"out has strides {out.stride()}, so it overlaps itself")
        reach += (extent - 1) * stride
    for name, tensor in inputs.items():
        if not tensor.is_meta and overlaps(tensor, span_bytes(tensor), out, span_bytes(out)):
            raise OperandError(f"out overlaps {name}")
