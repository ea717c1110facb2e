"""From a GEMM call's operands to its launch: the checks, and the choice of a config."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.contract import Plan, Tensors
from tirx_prof.kernels.gemm.config import Config, Form, Problem
from tirx_prof.kernels.gemm.inputs import Inputs
from tirx_prof.kernels.gemm.model import choose_config
from tirx_prof.kernels.gemm.tiled_gemm import build_kernel
from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES
from tirx_prof.kernels.operands import OperandError, name_of

Chooser = Callable[[Problem, int], Config]  # from a problem and the number of SMs
_LARGEST_STRIDE = (1 << 31) - 1
_ANY_SIZES = "For two 16-bit matrices of any sizes, use linear"
_cached_config = functools.lru_cache(maxsize=4096)(choose_config)


@dataclass(frozen=True)
class GemmPlan(Plan[torch.Tensor]):
    """A GEMM's build and grid, for all calls whose tensors differ only in their addresses."""

    config: Config
    clusters: int
    swapped: bool  # out is contiguous along M, so the kernel computes out.T = b @ a.T
    shape: tuple[int, ...]
    dtype: torch.dtype
    floating_inputs = 5

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return build_kernel(self.config).executable["gemm"]  # type: ignore[no-any-return]

    def launch(self, tensors: Tensors) -> torch.Tensor:
        """Run the GEMM on a, b, the bias, both scales, the ends and out."""
        a, b, bias, scale_a, scale_b, ends, out = tensors
        if out is None:
            out = torch.empty(*self.shape, dtype=self.dtype, device=a.device)
        self._function(*self.arguments(a, b, bias, scale_a, scale_b, ends, out))
        return out  # type: ignore[no-any-return]

    def arguments(
        self, a: Any, b: Any, bias: Any, scale_a: Any, scale_b: Any, ends: Any, out: torch.Tensor
    ) -> tuple[Any, ...]:
        """The arguments of the function that `make_kernel` gives."""
        if self.swapped:
            a, b, out, scale_a, scale_b = b, a, out.T, scale_b, scale_a
        arguments: tuple[Any, ...] = (a, b, out, self.clusters)
        if scale_a is not None:
            scales = scale_a, scale_b
            arguments += scales if self.config.form.block_scales else tuple(map(_flat, scales))
        if bias is not None:
            arguments += (_flat(bias),)
        return arguments if ends is None else (*arguments, ends)


def _flat(vector: torch.Tensor) -> torch.Tensor:
    return vector if vector.ndim == 1 else vector.view(-1)


def make_plan(inputs: Inputs, out: torch.Tensor, config: Config | Chooser | None) -> GemmPlan:
    """Check layouts, addresses and the device of inputs that passed `check`, and choose a build."""
    a, b, bias, scale_b = inputs.a, inputs.b, inputs.bias, inputs.scale_b
    shape = f"{a.shape[-2]}x{b.shape[-2]}x{a.shape[-1]}"
    (a_transposed, a_bytes), (b_transposed, b_bytes), (swapped, _) = (
        _layout(name, matrix, shape) for name, matrix in (("a", a), ("b", b), ("out", out))
    )
    if out.shape[-1 - swapped] % 8:
        raise OperandError(
            "out must be a multiple of 8 long where it is contiguous, as TMA stores 16 bytes at "
            f"once; got {shape}. {_ANY_SIZES}"
        )
    dtype, out_dtype = name_of(a.dtype), name_of(out.dtype)
    is_fp8, in_blocks = a.dtype == torch.float8_e4m3fn, inputs.has_block_scales
    if is_fp8 and (a_transposed or b_transposed):
        raise OperandError(
            f"the tensor cores need FP8 to be contiguous along K, and {'ab'[not a_transposed]} is "
            "not; a @ b needs b.T.contiguous().T"
        )
    if swapped and (inputs.groups or in_blocks):
        raise OperandError("with groups or block scales, out must be contiguous along N")
    if a_transposed and inputs.ends is not None:
        raise OperandError("ragged groups need a to be contiguous along K; pass a.contiguous()")
    for name, vector in list(inputs.tensors.items())[2:]:
        is_strided = in_blocks and "scale" in name and operands.span_bytes(vector) < _LARGEST_STRIDE
        if not (vector.is_contiguous() or is_strided):
            raise OperandError(f"{name} has strides {vector.stride()}; pass {name}.contiguous()")
    operands.require_aligned(a=a, b=b, out=out)
    operands.require_apart(out, **inputs.tensors)
    tensors = (a, b, bias, inputs.scale_a, scale_b, inputs.ends, out)
    spans_bytes = tuple(0 if it is None else operands.span_bytes(it) for it in tensors)
    gpu = operands.hopper_of(**inputs.tensors, out=out)

    if swapped:
        a, b, scale_b = b, a, inputs.scale_a
        a_transposed, a_bytes, b_transposed, b_bytes = b_transposed, b_bytes, a_transposed, a_bytes
    form = Form(
        a_transposed,
        b_transposed,
        bias=None if bias is None else "rows" if swapped else "columns",
        activation=inputs.activation,
        out_dtype=Form.out_dtype if out_dtype == dtype else out_dtype,
        column_scales=scale_b is not None and scale_b.numel() > 1 and not in_blocks,
        fast_accum=bool(inputs.fast_accum),
        block_scales=in_blocks,
        bias_dtype=None if bias is None or bias.dtype == out.dtype else name_of(bias.dtype),
        groups=inputs.groups,
    )
    (m, k), groups = a.shape[-2:], len(b) if form.groups else 1
    problem = Problem(m, b.shape[-2], k, dtype, form, (a_bytes, b_bytes), groups)
    if not isinstance(config, Config):
        config = (config or _cached_config)(problem, gpu.sm_count)
    elif config.dtype != dtype:
        raise OperandError(f"the config is for {config.dtype}, but the operands are {dtype}")
    elif config.form.activation not in (None, form.activation) or (
        config.form.bias and not form.bias
    ):
        raise OperandError("the config's form has a bias or an activation that the call lacks")
    config = dataclasses.replace(config, form=form)
    config.check()
    clusters = config.clusters(problem, gpu.sm_count)
    return GemmPlan(spans_bytes, False, config, clusters, swapped, tuple(out.shape), out.dtype)


def _layout(name: str, matrix: torch.Tensor, shape: str) -> tuple[bool, int]:
    """Whether a matrix, or each of a stack, is transposed, and its rows' pitch in bytes."""
    size = matrix.element_size()
    for transposed, view in enumerate((matrix, matrix.mT)):
        *outer, (step, length) = zip(view.stride(), view.shape, strict=True)
        span, fits = length, step == 1 or length == 1
        for pitch, count in sorted(it for it in outer if it[1] > 1):
            fits &= span <= pitch <= _LARGEST_STRIDE and pitch * size % TMA_ALIGNMENT_BYTES == 0
            span += (count - 1) * pitch
        if fits:
            return bool(transposed), view.stride(-2) * size
    multiple = TMA_ALIGNMENT_BYTES // size
    if matrix.is_contiguous():
        extents = "K must be a multiple of 16" if size == 1 else "N and K must be multiples of 8"
        raise OperandError(
            f"{extents}, as TMA needs rows of whole 16 bytes; got {shape}. {_ANY_SIZES}"
        )
    raise OperandError(
        f"{name} has strides {matrix.stride()}, but TMA needs one to be 1, and each other a "
        f"multiple of {multiple} below 2^31 that keeps the rows apart; pass {name}.contiguous()"
    )
