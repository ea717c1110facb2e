"""The GEMM's torch functions, and the torch operator behind them."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.contract import Launcher, Plan, Tensors, layout
from tirx_prof.kernels.gemm.config import TILING, Config
from tirx_prof.kernels.gemm.menu import choose_from_menu
from tirx_prof.kernels.gemm.plan import Inputs, make_plan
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
            along K.
        out: Where to write the result.
        config: The tiling; by default `choose_config` picks one.
        bias: A value for each column of the result.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        scale_a, scale_b: For FP8: one float32, or one for each row. They apply before the bias.
        out_dtype: For FP8: bfloat16, the default, or float16.
        fast_accum: For FP8: accumulate in the tensor cores alone, which is faster and less exact.

    Returns:
        The M x N result.

    Raises:
        OperandError: The kernel does not support these operands.
        DeviceError: The GPU is not a Hopper.
    """
    if config is not None and not isinstance(config, Config):
        raise OperandError(f"config must be a Config, not {type(config).__name__}")
    if not is_traced(a, b):
        return _run(a, b, bias, activation, scale_a, scale_b, out_dtype, fast_accum, config, out)
    tiling = None if config is None else [getattr(config, name) for name in TILING]
    dtype = out_dtype if out is None or out_dtype is not None else out.dtype
    result = _OPERATOR(a, b, bias, activation, scale_a, scale_b, dtype, bool(fast_accum), tiling)
    return written_to(out, result)


def matmul(a: torch.Tensor, b: torch.Tensor, **options: Any) -> torch.Tensor:
    """Compute `a @ b` for `b` as K x N. Its options, result and errors are those of `gemm`."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        operands.require_tensors(a=a, b=b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise OperandError(
            f"a @ b needs a as M x K and b as K x N; got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return gemm(a, b.T, **options)


def prepare(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    config: Config | None = None,
    **options: Any,
) -> tuple[Config, tuple[Any, ...]]:
    """Check the operands of `gemm` without launching it, as for profiling its kernel.

    Args:
        a, b, out, config, options: As for `gemm`.

    Returns:
        The config, and the arguments of `make_kernel(config)`.

    Raises:
        OperandError: The kernel does not support these operands.
    """
    inputs = Inputs(a, b, **options)
    inputs.check(out)
    plan = make_plan(inputs, out, config)
    arguments = plan.arguments(a, b, inputs.bias, inputs.scale_a, inputs.scale_b, out)
    return plan.config, operands.detached(arguments)


def gemm_from_menu(a: Any, b: Any, bias: Any, activation: str | None, out: torch.Tensor) -> None:
    """Launch the GEMM, untraced, with the best config of the menu that `precompile` builds."""
    _LAUNCHER.launch((a, b, bias, None, None, out), (activation, None, False, choose_from_menu))


def _run(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    config: Config | list[int] | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Launch the GEMM. The operator calls this too, with a list for `config`."""
    if isinstance(config, list):
        config = _config_of(a.dtype, *config)
    options = (activation, out_dtype, fast_accum, config)
    return _LAUNCHER.launch((a, b, bias, scale_a, scale_b, out), options)


def _key(a: Any, b: Any, bias: Any, scale_a: Any, scale_b: Any, out: Any) -> Hashable:
    return (
        layout(a),
        layout(b),
        out is None or layout(out),
        bias is None or layout(bias),
        scale_a is None or layout(scale_a),
        scale_b is None or layout(scale_b),
    )


def _plan(*arguments: Any) -> Plan[torch.Tensor]:
    a, b, bias, scale_a, scale_b, out, activation, out_dtype, fast_accum, config = arguments
    inputs = Inputs(a, b, bias, activation, scale_a, scale_b, out_dtype, fast_accum)
    dtype = inputs.check(out)
    result = a.new_empty((len(a), len(b)), dtype=dtype) if out is None else out
    if a.numel() and b.numel():
        return make_plan(inputs, result, config)
    operands.refuse_gradients(**inputs.tensors, out=result)
    return _EmptyPlan((), True, inputs, result)


@dataclass(frozen=True)
class _EmptyPlan(Plan[torch.Tensor]):
    """A GEMM without elements, whose result is its bias after the activation."""

    inputs: Inputs
    result: torch.Tensor

    def launch(self, tensors: Tensors) -> torch.Tensor:
        return self.result.copy_(reference(self.inputs))


@functools.lru_cache(maxsize=256)
def _config_of(dtype: torch.dtype, *tiling: int) -> Config:
    if len(tiling) not in (len(TILING) - 1, len(TILING)):  # the last may be left out
        raise OperandError(f"tiling lists {', '.join(TILING)}; got {list(tiling)}")
    fields: dict[str, Any] = dict(zip(TILING, tiling, strict=False))
    return Config(str(dtype).removeprefix("torch."), **fields)


def _describe(*arguments: Any) -> torch.Tensor:
    inputs = Inputs(*arguments[: len(Inputs._fields)])
    dtype = inputs.check()
    operands.refuse_gradients(**inputs.tensors)
    return inputs.a.new_empty((inputs.a.shape[0], inputs.b.shape[0]), dtype=dtype)


_LAUNCHER = Launcher("gemm", _key, _plan)
_OPERATOR = define_operator(
    "gemm(Tensor a, Tensor b, Tensor? bias=None, str? activation=None, Tensor? scale_a=None, "
    "Tensor? scale_b=None, ScalarType? out_dtype=None, bool fast_accum=False, int[]? tiling=None) "
    "-> Tensor",
    _run,
    _describe,
)
