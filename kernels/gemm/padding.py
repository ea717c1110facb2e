"""A GEMM of any sizes and strides, from one with TMA's limits."""

from collections.abc import Callable

import torch
from torch import Tensor

from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES
from tirx_prof.support.integers import round_up

_MULTIPLE = TMA_ALIGNMENT_BYTES // 2  # of 16-bit elements


def padded_product(
    multiply: Callable[..., None],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
) -> Tensor:
    """The contiguous `activation(a @ b.T + bias)`, by `multiply(a, b, bias, activation, out)`.

    The last N % 8 columns take a call of their own, which spares a padded copy of all of `b`.
    """
    a, b = _addressable(a), _addressable(b)
    bias = None if bias is None else bias.contiguous()
    m, n = a.shape[0], b.shape[0]
    out = a.new_empty((m, round_up(n, _MULTIPLE)), dtype=dtype)
    whole = n - n % _MULTIPLE
    if whole == n:
        multiply(a, b, bias, activation, out)
        return out
    if whole:
        multiply(a, b[:whole], None if bias is None else bias[:whole], activation, out[:, :whole])
    rest = _aligned_empty(b, _MULTIPLE).zero_()
    rest[: n - whole] = b[whole:]
    if bias is not None:
        bias = torch.nn.functional.pad(bias[whole:], (0, out.shape[1] - n))
    multiply(a, rest, bias, activation, out[:, whole:])
    return out[:, :n].clone(memory_format=torch.contiguous_format)


def is_transposed(matrix: Tensor) -> bool:
    """Whether a matrix is contiguous along its first axis."""
    return matrix.shape[0] > 1 and matrix.stride(0) == 1 and matrix.stride(1) != 1


def _addressable(matrix: Tensor) -> Tensor:
    """The matrix itself if TMA can load it, and otherwise a copy that it can."""
    axis = int(not is_transposed(matrix))
    step, pitch = matrix.stride(axis), matrix.stride(1 - axis)
    is_aligned = pitch % _MULTIPLE == 0 and matrix.data_ptr() % TMA_ALIGNMENT_BYTES == 0
    if step == 1 and pitch >= matrix.shape[axis] and is_aligned:
        return matrix
    return _aligned_empty(matrix, matrix.shape[0]).copy_(matrix)


def _aligned_empty(like: Tensor, rows: int) -> Tensor:
    """Rows as long as those of `like`, and contiguous along the same axis, with an aligned pitch.

    The padding needs no zeros, since TMA reads nothing past a matrix's extents.
    """
    columns = like.shape[1]
    if is_transposed(like):
        return like.new_empty((columns, round_up(rows, _MULTIPLE)))[:, :rows].T
    return like.new_empty((rows, round_up(columns, _MULTIPLE)))[:, :columns]
