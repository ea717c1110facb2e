"""A linear layer and its gradients, from one matrix product."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tirx_prof.kernels.gemm.reference import TORCH_ACTIVATIONS

Product = Callable[..., Tensor]  # of a, b, a bias, an activation and the result's type


def apply_layer(
    product: Product,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual` for `x` with any leading dimensions."""
    leading = x.shape[:-1]
    rows = x.reshape(math.prod(leading), x.shape[-1])
    if rows.stride(1) != 1:  # another layout would need builds of its own
        rows = rows.clone(memory_format=torch.contiguous_format)
    y = _differentiable(product, rows, weight, dtype or x.dtype, bias, activation)
    y = y.view(*leading, weight.shape[0])
    return y if residual is None else y + residual


def _differentiable(
    product: Product,
    a: Any,
    b: Any,
    dtype: torch.dtype,
    bias: Any = None,
    activation: str | None = None,
) -> Tensor:
    """The product. If autograd records it, torch applies the activation, and keeps its argument."""
    is_tracked = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    if is_tracked and torch.is_grad_enabled():
        affine = _Affine.apply(product, a, b, bias, dtype)  # type: ignore[no-untyped-call]
        return TORCH_ACTIVATIONS[activation](affine)
    return product(a, b, bias, activation, dtype)


class _Affine(torch.autograd.Function):
    """`a @ b.T + bias`. The bias may be float32, and its gradient is then summed in float32."""

    @staticmethod
    def forward(ctx: Any, product: Product, a: Tensor, b: Tensor, bias: Any, dtype: Any) -> Tensor:
        _, needs_a, needs_b, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.product, ctx.bias_dtype = product, None if bias is None else bias.dtype
        ctx.dtype = a.dtype
        return product(a, b, bias, None, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        _, needs_a, needs_b, needs_bias, _ = ctx.needs_input_grad
        rounded = gradient.to(ctx.dtype).contiguous()
        return (
            None,
            _differentiable(ctx.product, rounded, b.T, ctx.dtype) if needs_a else None,
            _differentiable(ctx.product, rounded.T, a.T, ctx.dtype) if needs_b else None,
            gradient.sum(0, dtype=ctx.bias_dtype) if needs_bias else None,
            None,
        )
