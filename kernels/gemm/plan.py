"""From a GEMM call's operands to its launch: the checks, and the choice of a config."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.contract import Plan, Tensors
from tirx_prof.kernels.gemm.config import Config, Form, Problem
from tirx_prof.kernels.gemm.model import choose_config
from tirx_prof.kernels.gemm.tiled_gemm import build_kernel
from tirx_prof.kernels.hopper import FP8
from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES
from tirx_prof.kernels.operands import OperandError

Chooser = Callable[[Problem, int], Config]  # from a problem and the number of SMs
_LARGEST_STRIDE = (1 << 31) - 1
_cached_config = functools.lru_cache(maxsize=4096)(choose_config)


class Inputs(NamedTuple):
    """The arguments of `gemm` that decide its result."""

    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False

    @property
    def tensors(self) -> dict[str, Any]:
        """The tensors that are not None, by name."""
        optional = {"scale_a": self.scale_a, "scale_b": self.scale_b, "bias": self.bias}
        return {"a": self.a, "b": self.b} | {n: t for n, t in optional.items() if t is not None}

    def check(self, out: torch.Tensor | None = None) -> torch.dtype:
        """Raise unless types and shapes fit together; returns the type of the result."""
        a, b = self.a, self.b
        results = {name: t for name, t in (("bias", self.bias), ("out", out)) if t is not None}
        operands.require_tensors(**self.tensors | results)
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
            raise OperandError(
                "a @ b.T needs a as M x K and b as N x K; "
                f"got {tuple(a.shape)} and {tuple(b.shape)}"
            )
        m, n = a.shape[0], b.shape[0]
        if out is not None and out.shape != (m, n):
            raise OperandError(f"out must be {(m, n)}, not {tuple(out.shape)}")
        if self.bias is not None and self.bias.shape != (n,):
            raise OperandError(f"bias must be {(n,)}, not {tuple(self.bias.shape)}")
        Form(activation=self.activation)
        if torch.float8_e4m3fn in (a.dtype, b.dtype):
            return self._check_fp8(results)
        operands.dtype_name(a=a, b=b, **results)
        scaled = self.scale_a is not None or self.scale_b is not None
        if scaled or self.fast_accum or self.out_dtype not in (None, a.dtype):
            raise OperandError(f"scales, out_dtype and fast_accum are for {FP8}, not {a.dtype}")
        return a.dtype

    def _check_fp8(self, results: dict[str, Any]) -> torch.dtype:
        if self.a.dtype != self.b.dtype:
            raise OperandError(f"a is {self.a.dtype}, but b is {self.b.dtype}")
        for name, scale, matrix in (("a", self.scale_a, self.a), ("b", self.scale_b, self.b)):
            rows = matrix.shape[0]
            shapes = [(), (1,), (1, 1), (rows,), (rows, 1), *[(1, rows)] * (name == "b")]
            if scale is None or scale.dtype != torch.float32 or scale.shape not in shapes:
                found = None if scale is None else f"{scale.dtype} {tuple(scale.shape)}"
                raise OperandError(
                    f"scale_{name} is one float32, or one for each of the {rows} rows of {name}; "
                    f"got {found}"
                )
        dtype = self.out_dtype or (results["out"].dtype if "out" in results else torch.bfloat16)
        if dtype not in operands.DTYPES.values():
            raise OperandError(f"the result is bfloat16 or float16, not {dtype}")
        for name, tensor in results.items():
            if tensor.dtype != dtype:
                raise OperandError(f"{name} must be {dtype}, as the result is, not {tensor.dtype}")
        return dtype


@dataclass(frozen=True)
class GemmPlan(Plan[torch.Tensor]):
    """A GEMM's build and grid, for all calls whose tensors differ only in their addresses."""

    config: Config
    clusters: int
    swapped: bool  # out is contiguous along M, so the kernel computes out.T = b @ a.T
    shape: tuple[int, int]
    dtype: torch.dtype
    floating_inputs = 5

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return build_kernel(self.config).executable["gemm"]  # type: ignore[no-any-return]

    def launch(self, tensors: Tensors) -> torch.Tensor:
        """Run the GEMM on a, b, the bias, both scales and out."""
        a, b, bias, scale_a, scale_b, out = tensors
        if out is None:
            out = torch.empty(*self.shape, dtype=self.dtype, device=a.device)
        self._function(*self.arguments(a, b, bias, scale_a, scale_b, out))
        return out  # type: ignore[no-any-return]

    def arguments(
        self, a: Any, b: Any, bias: Any, scale_a: Any, scale_b: Any, out: torch.Tensor
    ) -> tuple[Any, ...]:
        """The arguments of the function that `make_kernel` gives."""
        if self.swapped:
            a, b, out, scale_a, scale_b = b, a, out.T, scale_b, scale_a
        arguments: tuple[Any, ...] = (a, b, out, self.clusters)
        if scale_a is not None and scale_b is not None:
            arguments += tuple(s if s.ndim == 1 else s.view(-1) for s in (scale_a, scale_b))
        return arguments if bias is None else (*arguments, bias)


def make_plan(inputs: Inputs, out: torch.Tensor, config: Config | Chooser | None) -> GemmPlan:
    """Check layouts, addresses and the device of inputs that passed `check`, and choose a build."""
    a, b, scale_b = inputs.a, inputs.b, inputs.scale_b
    shape = f"{len(a)}x{len(b)}x{a.shape[1]}"
    (a_transposed, a_bytes), (b_transposed, b_bytes), (swapped, _) = (
        _layout(name, matrix, shape) for name, matrix in (("a", a), ("b", b), ("out", out))
    )
    if out.shape[not swapped] % 8:
        raise OperandError(
            "out must be a multiple of 8 long where it is contiguous, as TMA stores 16 bytes at "
            f"once; got {shape}"
        )
    is_fp8 = a.dtype == torch.float8_e4m3fn
    if is_fp8 and (a_transposed or b_transposed):
        raise OperandError(
            f"the tensor cores need FP8 to be contiguous along K, and {'ab'[not a_transposed]} is "
            "not; a @ b needs b.T.contiguous().T"
        )
    tensors = inputs.tensors | {"out": out}
    for name, vector in list(tensors.items())[2:-1]:
        if not vector.is_contiguous():
            raise OperandError(f"{name} has strides {vector.stride()}; pass {name}.contiguous()")
    operands.require_aligned(a=a, b=b, out=out)
    operands.require_apart(out, **inputs.tensors)
    spans_bytes = (*map(operands.span_bytes, (a, b)), 0, 0, 0, operands.span_bytes(out))
    gpu = operands.hopper_of(**tensors)

    if swapped:
        a, b, scale_b = b, a, inputs.scale_a
        a_transposed, a_bytes, b_transposed, b_bytes = b_transposed, b_bytes, a_transposed, a_bytes
    form = Form(
        a_transposed,
        b_transposed,
        bias=None if inputs.bias is None else "rows" if swapped else "columns",
        activation=inputs.activation,
        out_dtype=operands.dtype_name(out=out) if is_fp8 else Form.out_dtype,
        column_scales=scale_b is not None and scale_b.numel() > 1,
        fast_accum=bool(inputs.fast_accum),
    )
    dtype = FP8 if is_fp8 else operands.dtype_name(a=a)
    problem = Problem(len(a), len(b), a.shape[1], dtype, form, (a_bytes, b_bytes))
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
    m, n = out.shape
    return GemmPlan(spans_bytes, False, config, clusters, swapped, (m, n), out.dtype)


def _layout(name: str, matrix: torch.Tensor, shape: str) -> tuple[bool, int]:
    """Whether a matrix is contiguous along its first axis, and its other stride in bytes."""
    size = matrix.element_size()
    for transposed, view in enumerate((matrix, matrix.T)):
        (lines, length), (pitch, step) = view.shape, view.stride()
        aligned = length <= pitch <= _LARGEST_STRIDE and pitch * size % TMA_ALIGNMENT_BYTES == 0
        if (step == 1 or length == 1) and (aligned or lines == 1):
            return bool(transposed), pitch * size
    multiple = TMA_ALIGNMENT_BYTES // size
    if matrix.is_contiguous():
        extents = "N and K must be multiples of 8" if size == 2 else "K must be a multiple of 16"
        raise OperandError(f"{extents}, as TMA needs rows of whole 16 bytes; got {shape}")
    raise OperandError(
        f"{name} has strides {matrix.stride()}, but TMA needs one to be 1, and the other a "
        f"multiple of {multiple} below 2^31 that keeps the rows apart; pass {name}.contiguous()"
    )
