"""`linear`: its checks, autocast, and the torch operator behind it."""

from typing import Any

import torch
from torch import Tensor

from tirx_prof.kernels import operands
from tirx_prof.kernels.gemm.api import gemm_from_menu
from tirx_prof.kernels.gemm.config import Form
from tirx_prof.kernels.gemm.gradients import apply_layer
from tirx_prof.kernels.gemm.inputs import Inputs
from tirx_prof.kernels.gemm.padding import padded_product
from tirx_prof.kernels.operands import OperandError
from tirx_prof.kernels.operators import define_operator, is_traced

_HALVES = tuple(operands.DTYPES.values())
_CASTABLE = (*_HALVES, torch.float32)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute `activation(x @ weight.T + bias) + residual`, with gradients.

    Args:
        x, weight: `[..., K]` and N x K, both bfloat16 or both float16. Autocast casts them.
        bias: N values of that type, or of float32.
        activation: As for `gemm`.
        residual: A tensor with the result's shape and type.
        out_dtype: The result's type: that of the operands, the default, or float32.

    Returns:
        The `[..., N]` result.

    Raises:
        Error: The types, shapes or devices do not fit.
    """
    optional = {"bias": bias, "residual": residual}
    tensors = {"x": x, "weight": weight} | {n: t for n, t in optional.items() if t is not None}
    operands.require_tensors(**tensors)
    if not (x.is_cuda or x.is_meta) or any(it.device != x.device for it in tensors.values()):
        operands.gpu_index(**{name: it.detach() for name, it in tensors.items()})  # it refuses them
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = (it.to(dtype) if it.dtype in _CASTABLE else it for it in (x, weight))
        bias = bias.to(dtype) if bias is not None and bias.dtype in _HALVES else bias
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise OperandError(f"linear needs x as [..., K] and weight as N x K; got {shapes}")
    n = weight.shape[0]
    if bias is not None and bias.shape != (n,):
        raise OperandError(f"bias must be {(n,)}, not {tuple(bias.shape)}; a matrix is a residual")
    if residual is not None and residual.shape != (*x.shape[:-1], n):
        raise OperandError(f"residual must be {(*x.shape[:-1], n)}, not {tuple(residual.shape)}")
    if x.dtype not in _HALVES or weight.dtype != x.dtype:
        raise OperandError(
            f"x is {x.dtype} and weight is {weight.dtype}, but both must be bfloat16, or both "
            "float16; cast them or use torch.autocast"
        )
    if out_dtype not in (None, x.dtype, torch.float32):
        raise OperandError(f"out_dtype must be {x.dtype} or torch.float32, not {out_dtype}")
    dtype = out_dtype or x.dtype
    if bias is not None and bias.dtype not in (x.dtype, torch.float32):
        raise OperandError(f"bias must be {x.dtype} or torch.float32, not {bias.dtype}")
    if residual is not None and residual.dtype != dtype:
        raise OperandError(f"residual must be {dtype}, as the result is, not {residual.dtype}")
    Form(activation=activation)
    return apply_layer(_product, x, weight, bias, activation, residual, out_dtype)


def _product(a: Tensor, b: Tensor, *epilogue: Any) -> Tensor:
    if is_traced(a, b) or a.is_meta:
        return _OPERATOR(a, b, *epilogue)  # type: ignore[no-any-return]
    return padded_product(gemm_from_menu, a, b, *epilogue)


def _run(*arguments: Any) -> Tensor:
    inputs, dtype = _checked(*arguments)
    return padded_product(gemm_from_menu, *inputs[:4], dtype)


def _describe(*arguments: Any) -> Tensor:
    inputs, dtype = _checked(*arguments)
    return inputs.a.new_empty(inputs.shape, dtype=dtype)


def _checked(
    a: Tensor, b: Tensor, bias: Any = None, activation: Any = None, out_dtype: Any = None
) -> tuple[Inputs, torch.dtype]:
    inputs = Inputs(a, b, bias, activation, out_dtype=out_dtype)
    if b.ndim != 2:
        raise OperandError(f"b must be N x K, not {tuple(b.shape)}")
    return inputs, inputs.check()


# Padding and the choice of a config lie inside, so that a traced graph holds for any size.
_OPERATOR = define_operator(
    "padded_gemm(Tensor a, Tensor b, Tensor? bias=None, str? activation=None, "
    "ScalarType? out_dtype=None) -> Tensor",
    _run,
    _describe,
)
