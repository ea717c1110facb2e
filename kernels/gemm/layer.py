"""`linear`: its checks, autocast, and the torch operator behind it."""

from typing import Any

import torch
from torch import Tensor

from tirx_prof.kernels import operands
from tirx_prof.kernels.gemm.api import gemm_from_menu
from tirx_prof.kernels.gemm.config import Form
from tirx_prof.kernels.gemm.gradients import apply_layer
from tirx_prof.kernels.gemm.padding import padded_product
from tirx_prof.kernels.gemm.plan import Inputs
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
) -> Tensor:
    """Compute `activation(x @ weight.T + bias) + residual`, with gradients.

    It has not yet been run on a GPU.

    Args:
        x, weight: `[..., K]` and N x K, both bfloat16 or both float16. Autocast casts them.
        bias: N values of that type, or of float32, which are rounded to it.
        activation: As for `gemm`.
        residual: A tensor with the result's shape and type.

    Returns:
        The `[..., N]` result.

    Raises:
        Error: The types, shapes or devices do not fit.
    """
    optional = {"bias": bias, "residual": residual}
    tensors = {"x": x, "weight": weight} | {n: t for n, t in optional.items() if t is not None}
    operands.require_tensors(**tensors)
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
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
            "float16; linear has no float32 result, so cast them or use torch.autocast"
        )
    if bias is not None and bias.dtype not in (x.dtype, torch.float32):
        raise OperandError(f"bias must be {x.dtype} or torch.float32, not {bias.dtype}")
    if residual is not None and residual.dtype != x.dtype:
        raise OperandError(f"residual must be {x.dtype}, as the result is, not {residual.dtype}")
    Form(activation=activation)
    if not (x.is_cuda or x.is_meta) or any(it.device != x.device for it in tensors.values()):
        found = ", ".join(f"{name} is on {it.device}" for name, it in tensors.items())
        raise OperandError(f"all operands must be on one GPU; {found}")
    return apply_layer(_product, x, weight, bias, activation, residual)


def _product(a: Tensor, b: Tensor, *epilogue: Any) -> Tensor:
    if is_traced(a, b) or a.is_meta:
        return _OPERATOR(a, b, *epilogue)  # type: ignore[no-any-return]
    return padded_product(gemm_from_menu, a, b, *epilogue)


def _run(*arguments: Any) -> Tensor:
    return padded_product(gemm_from_menu, *_checked(*arguments)[:4])


def _describe(*arguments: Any) -> Tensor:
    a, b, *_ = _checked(*arguments)
    return a.new_empty((a.shape[0], b.shape[0]))


def _checked(*arguments: Any) -> Inputs:
    inputs = Inputs(*arguments)
    inputs.check()
    operands.refuse_gradients(**inputs.tensors)
    return inputs


# Padding and the choice of a config lie inside, so that a traced graph holds for any size.
_OPERATOR = define_operator(
    "padded_gemm(Tensor a, Tensor b, Tensor? bias=None, str? activation=None) -> Tensor",
    _run,
    _describe,
)
