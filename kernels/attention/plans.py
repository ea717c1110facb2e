"""What the host sides of prefill, decode and the backward pass share: checks, builds and calls."""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from tirx_prof.codegen.artifact import Artifact
from tirx_prof.kernels import operands
from tirx_prof.kernels.attention import backward_kernel, decode_kernel, prefill_kernel
from tirx_prof.kernels.attention.paged_cache import MOST_TOKENS, Cache
from tirx_prof.kernels.builds import build_whole
from tirx_prof.kernels.contract import Plan
from tirx_prof.kernels.hopper.softmax import LOG2_E
from tirx_prof.kernels.operands import OperandError

MOST_ELEMENTS = (1 << 31) - 1  # the kernels index with 32 bits
_STRIDES = range(8, MOST_ELEMENTS, 8)  # TMA steps by 16 bytes
Config = prefill_kernel.Config | decode_kernel.Config | backward_kernel.Config
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Call:
    """A checked call: the arguments of each function of the config's module, and its results."""

    config: Config
    launches: dict[str, tuple[Any, ...]]
    out: torch.Tensor
    lse: torch.Tensor
    cache: Cache | None = None

    def run(self, return_lse: bool) -> Result:
        """Launch on the current stream; returns the output, with the log-sum-exp if asked."""
        run_launches(self.config, self.launches)
        return (self.out, self.lse) if return_lse else self.out


def run_launches(config: Config, launches: dict[str, tuple[Any, ...]]) -> None:
    """Call the functions of a config's build in turn, each with its arguments."""
    for name, arguments in launches.items():
        build_kernel(config)[name](*arguments)


@dataclass(frozen=True)
class AttentionPlan(Plan[Result]):
    """What the plans of prefill and decode share. They launch the build's function `entry`."""

    config: Config
    with_lse: bool
    scalars: tuple[float, ...]
    entry: ClassVar[str]
    floating_inputs = 3

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return build_kernel(self.config).executable[self.entry]  # type: ignore[no-any-return]

    def _empty_call(self, out: torch.Tensor, lse: torch.Tensor) -> Call:
        return Call(self.config, {}, out.zero_(), lse.fill_(-math.inf))


def make_kernel(config: Config) -> Any:
    """The TIRx of an attention kernel's config, with its markers, to build or profile."""
    if isinstance(config, prefill_kernel.Config):
        return prefill_kernel.make_kernel(config)
    if isinstance(config, backward_kernel.Config):
        return backward_kernel.make_kernel(config)
    return decode_kernel.make_kernel(config)


@functools.cache
def build_kernel(config: Config) -> Artifact:
    """The build that `prefill`, its backward pass or `decode` runs for a config."""
    return build_whole(make_kernel, config)


def check_heads(heads: int, kv_heads: int, head_dim: int) -> None:
    """Raise unless the kernels support this head dimension and these numbers of heads."""
    if head_dim % 8 or not 0 < head_dim <= 256:
        raise OperandError(f"the head dimension is a multiple of 8 up to 256, not {head_dim}")
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise OperandError(f"the {heads} query heads are no multiple of the {kv_heads} KV heads")


def checked_window(window: Any) -> int:
    """A window as the kernels take it. None gives one that hides nothing."""
    if window is None:
        return MOST_TOKENS
    if isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1:
        raise OperandError(f"window is the number of keys that a query sees, not {window!r}")
    return min(int(window), MOST_TOKENS)


def checked_scale(scale: Any, head_dim: int) -> float:
    """The factor on the scores."""
    return head_dim**-0.5 if scale is None else _positive("scale", scale)


def score_factors(scale: Any, softcap: Any, head_dim: int) -> tuple[float, float]:
    """The scale of the softmax in base 2, and the factor on a score within the soft cap's tanh."""
    scale = checked_scale(scale, head_dim)
    if softcap is None:
        return LOG2_E * scale, 0.0
    return LOG2_E * _positive("softcap", softcap), scale / float(softcap)


def new_lse(q: torch.Tensor) -> torch.Tensor:
    """An empty tensor for the log-sum-exps: a float for each query of each head."""
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def has_tma_strides(tensor: torch.Tensor) -> bool:
    """Whether TMA can step along each axis of a 16-bit tensor."""
    *outer, last = tensor.stride()
    steps = [step for n, step in zip(tensor.shape, outer, strict=False) if n > 1]
    return not tensor.numel() or (last == 1 and all(it in _STRIDES for it in steps))


def require_views(**tensors: torch.Tensor) -> None:
    """Raise unless TMA can address each tensor as it lies."""
    for name, tensor in tensors.items():
        if not has_tma_strides(tensor):
            raise OperandError(
                f"{name} has strides {tensor.stride()}, where TMA needs positive multiples of "
                f"8 below 2^31 and then 1; pass {name}.contiguous()"
            )
    operands.require_aligned(**tensors)


def checked_output(
    like: torch.Tensor, out: torch.Tensor | None, **inputs: torch.Tensor
) -> dict[str, torch.Tensor]:
    """`out` under its name, if it is given; raises unless it is like q and apart from inputs."""
    if out is None:
        return {}
    operands.dtype_name(q=like, out=out)
    if out.shape != like.shape:
        raise OperandError(f"out must be {tuple(like.shape)}, not {tuple(out.shape)}")
    operands.require_apart(out, **inputs)
    return {"out": out}


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 1e-30 < float(value) < 1e30:
        raise OperandError(f"{name} must be a positive number, not {value!r}")
    return float(value)
