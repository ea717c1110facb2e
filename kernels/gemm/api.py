"""The GEMM's torch functions, and the torch operators behind them."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.contract import Launcher, Plan, Tensors, layout
from tirx_prof.kernels.gemm.config import TILING, Config
from tirx_prof.kernels.gemm.inputs import Inputs
from tirx_prof.kernels.gemm.menu import choose_from_menu
from tirx_prof.kernels.gemm.plan import make_plan
from tirx_prof.kernels.gemm.reference import reference
from tirx_prof.kernels.operands import OperandError
from tirx_prof.kernels.operators import define_operator, is_traced, written_to


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    config: Config | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> torch.Tensor:
    """Compute `activation(a @ b.T + bias)` with float32 accumulation, on the current stream.

    Args:
        a, b: M x K and N x K, in bfloat16, float16 or FP8. Each is contiguous along one axis; FP8
            along K. Two 16-bit stacks of as many matrices are a batch.
        out: Where to write the result.
        config: The tiling; by default `choose_config` picks one.
        bias: A value for each column of the result, of the result's type or float32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        scale_a, scale_b: For FP8: one float32, or one for each row. Block scales are
            M x K/128 and N/128 x K/128, rounded up, with any strides. All apply before the bias.
        out_dtype: The operands' type, or float32. For FP8: bfloat16, float16 or float32.
        fast_accum: For FP8: accumulate in the tensor cores alone, which is faster and less exact.

    Returns:
        The M x N result.

    Raises:
        OperandError: The kernel does not support these operands.
        DeviceError: The GPU is not a Hopper.
    """
    _require_config(config)
    if not is_traced(a, b):
        tensors = (a, b, bias, scale_a, scale_b, None, out)
        return _LAUNCHER.launch(tensors, (activation, out_dtype, fast_accum, config))
    options = _traced_options(out, out_dtype, fast_accum, config)
    return written_to(out, _OPERATOR(a, b, bias, activation, scale_a, scale_b, *options))


def grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    ends: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    config: Config | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> torch.Tensor:
    """Compute `a[ends[g - 1] : ends[g]] @ b[g].T` for each group g of rows, in one launch.

    Args:
        a: M x K, contiguous along K, with its rows sorted by group.
        b: Groups x N x K.
        ends: The int32 end row of each group, on the GPU, as `offs` in `torch._grouped_mm`. The
            host does not read it; the kernel clamps each end between the one before it and M.
        bias: N values, or groups x N.
        scale_a, scale_b: As for `gemm`. Unless `scale_b` is one value, its first axis is the group.
        out, config, activation, out_dtype, fast_accum: As for `gemm`.

    Returns:
        The M x N result. Rows after the last end are not written, so in a new tensor they are
        uninitialised.

    Raises:
        OperandError: The kernel does not support these operands.
        DeviceError: The GPU is not a Hopper.
    """
    _require_config(config)
    operands.require_tensors(ends=ends)
    if not is_traced(a, b):
        tensors = (a, b, bias, scale_a, scale_b, ends, out)
        return _LAUNCHER.launch(tensors, (activation, out_dtype, fast_accum, config))
    options = _traced_options(out, out_dtype, fast_accum, config)
    result = _GROUPED_OPERATOR(a, b, ends, bias, activation, scale_a, scale_b, *options)
    if out is not None and (out.shape, out.dtype) == (result.shape, result.dtype):
        rows = torch.arange(a.shape[0], device=a.device)[:, None]
        result = torch.where((rows < ends).any(1, keepdim=True), result, out)
    return written_to(out, result)


def matmul(a: torch.Tensor, b: torch.Tensor, **options: Any) -> torch.Tensor:
    """Compute `a @ b`, also for batches. Its options and errors are those of `gemm`.

    Args:
        a: `[..., M, K]`. It is copied if its leading dimensions do not flatten to a view.
        b: K x N, or `[..., K, N]` with the same leading dimensions, of which the same holds.
        options: As for `gemm`, but block scales of `b` are transposed as `b` is.

    Returns:
        The `[..., M, N]` result.
    """
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        operands.require_tensors(a=a, b=b)
    if (
        min(a.ndim, b.ndim) < 2
        or a.shape[-1] != b.shape[-2]
        or b.shape[:-2] not in ((), a.shape[:-2])
    ):
        raise OperandError(
            f"a @ b needs a as M x K and b as K x N; got {tuple(a.shape)} and {tuple(b.shape)}. "
            "Both may have the same leading dimensions, or only a may have any"
        )
    if isinstance(scales := options.get("scale_b"), torch.Tensor) and scales.ndim == 2:
        options["scale_b"] = scales.T
    if a.ndim == b.ndim <= 3:
        return gemm(a, b.mT, **options)
    shape, last = (*a.shape[:-1], b.shape[-1]), -2 if b.ndim == 2 else -3
    if (out := options.get("out")) is not None:
        operands.require_tensors(out=out)
        if out.shape != shape or not out.is_contiguous():
            raise OperandError(f"out must be {shape} and contiguous")
        options["out"] = out.flatten(0, last)
    result = gemm(a.flatten(0, last), b.flatten(0, last).mT, **options)
    return result.view(shape) if out is None else out


def prepare(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    config: Config | None = None,
    **options: Any,
) -> tuple[Config, tuple[Any, ...]]:
    """Check the operands of `gemm` without launching it, as for profiling its kernel.

    Args:
        a, b, out, config, options: As for `gemm`, or with `ends=` as for `grouped_gemm`.

    Returns:
        The config, and the arguments of `make_kernel(config)`.

    Raises:
        OperandError: The kernel does not support these operands.
    """
    inputs = Inputs(a, b, **options)
    inputs.check(out)
    plan = make_plan(inputs, out, config)
    arguments = plan.arguments(a, b, inputs.bias, inputs.scale_a, inputs.scale_b, inputs.ends, out)
    return plan.config, operands.detached(arguments)


def gemm_from_menu(a: Any, b: Any, bias: Any, activation: str | None, out: torch.Tensor) -> None:
    """Launch the GEMM, untraced, with the best config of the menu that `precompile` builds."""
    tensors = (a, b, bias, None, None, None, out)
    _LAUNCHER.launch(tensors, (activation, None, False, choose_from_menu))


def _require_config(config: object) -> None:
    if config is not None and not isinstance(config, Config):
        raise OperandError(f"config must be a Config, not {type(config).__name__}")


def _traced_options(out: Any, out_dtype: Any, fast_accum: bool, config: Any) -> tuple[Any, ...]:
    """The last three arguments of the operators."""
    tiling = None if config is None else config.tiling
    return (
        out_dtype if out is None or out_dtype is not None else out.dtype,
        bool(fast_accum),
        tiling,
    )


def _run(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    tiling: list[int] | None = None,
    *,
    ends: torch.Tensor | None = None,
) -> torch.Tensor:
    config = None if tiling is None else _config_of(a.dtype, *tiling)
    tensors = (a, b, bias, scale_a, scale_b, ends, None)
    return _LAUNCHER.launch(tensors, (activation, out_dtype, fast_accum, config))


def _key(a: Any, b: Any, bias: Any, scale_a: Any, scale_b: Any, ends: Any, out: Any) -> Hashable:
    return (
        layout(a),
        layout(b),
        out is None or layout(out),
        bias is None or layout(bias),
        scale_a is None or layout(scale_a),
        scale_b is None or layout(scale_b),
        ends is None or layout(ends),
    )


def _plan(*arguments: Any) -> Plan[torch.Tensor]:
    a, b, bias, scale_a, scale_b, ends, out, activation, out_dtype, fast_accum, config = arguments
    inputs = Inputs(a, b, bias, activation, scale_a, scale_b, out_dtype, fast_accum, ends)
    dtype = inputs.check(out)
    result = a.new_empty(inputs.shape, dtype=dtype) if out is None else out
    if a.numel() and b.numel():
        return make_plan(inputs, result, config)
    return _EmptyPlan((), True, inputs, result)


@dataclass(frozen=True)
class _EmptyPlan(Plan[torch.Tensor]):
    """A GEMM without elements, whose result is its bias after the activation."""

    inputs: Inputs
    result: torch.Tensor

    def launch(self, tensors: Tensors) -> torch.Tensor:
        if self.inputs.ends is not None:  # no rows, no columns or no groups
            return self.result
        return self.result.copy_(reference(self.inputs))


@functools.lru_cache(maxsize=256)
def _config_of(dtype: torch.dtype, *tiling: int) -> Config:
    if not 0 <= len(TILING) - len(tiling) <= 2:  # the last two may be left out
        raise OperandError(f"tiling lists {', '.join(TILING)}; got {list(tiling)}")
    return Config.of_tiling(operands.name_of(dtype), tiling)


def _describe(*arguments: Any, ends: torch.Tensor | None = None) -> torch.Tensor:
    inputs = Inputs(*arguments[: Inputs._fields.index("ends")])._replace(ends=ends)
    dtype = inputs.check()
    return inputs.a.new_empty(inputs.shape, dtype=dtype)


_LAUNCHER = Launcher("gemm", _key, _plan)
_OPTIONS = (
    "Tensor? bias=None, str? activation=None, Tensor? scale_a=None, Tensor? scale_b=None, "
    "ScalarType? out_dtype=None, bool fast_accum=False, int[]? tiling=None"
)
_OPERATOR = define_operator(f"gemm(Tensor a, Tensor b, {_OPTIONS}) -> Tensor", _run, _describe)
_GROUPED_OPERATOR = define_operator(
    f"grouped_gemm(Tensor a, Tensor b, Tensor ends, {_OPTIONS}) -> Tensor",
    lambda a, b, ends, *options: _run(a, b, *options, ends=ends),
    lambda a, b, ends, *options: _describe(a, b, *options, ends=ends),
)
