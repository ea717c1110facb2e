"""The GEMM's result from plain torch, to check against."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from tirx_prof.kernels.gemm.config import SCALE_BLOCK
from tirx_prof.kernels.gemm.inputs import Inputs

TORCH_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def reference(inputs: Inputs, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The result for these inputs, computed in `dtype` and not rounded, up to the last end."""
    a, b, bias = inputs.a.to(dtype), inputs.b.to(dtype), inputs.bias
    if inputs.scale_a is not None and inputs.scale_b is not None:
        if inputs.has_block_scales:
            n, k = (torch.arange(it, device=b.device) // SCALE_BLOCK for it in b.shape[-2:])
            a, b = a * inputs.scale_a[:, k], b.mul_(inputs.scale_b[..., n, :][..., k])
        else:
            rows = b.shape[:-1] if inputs.scale_b.numel() != 1 else ()
            a, b = a * inputs.scale_a.reshape(-1, 1), b.mul_(inputs.scale_b.reshape(*rows, 1))
    biases = (b.new_zeros(()) if bias is None else bias).expand(b.shape[:-1])
    if inputs.ends is None:
        result = a @ b.mT + biases.unsqueeze(-2)
    else:
        parts = a.tensor_split(inputs.ends.clamp(0, len(a)).cummax(0).values.tolist())
        result = torch.cat([x @ w.T + y for x, w, y in zip(parts, b, biases, strict=False)])
    return TORCH_ACTIVATIONS[inputs.activation](result)
