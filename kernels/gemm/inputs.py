"""The arguments of a GEMM call, and the checks of their types and shapes."""

from typing import Any, Literal, NamedTuple

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.gemm.config import SCALE_BLOCK, Form
from tirx_prof.kernels.hopper import FP8
from tirx_prof.kernels.operands import OperandError
from tirx_prof.support.integers import ceil_div, round_up

_USE_LINEAR = "linear takes any leading dimensions and sizes, a residual, autocast and gradients"


class Inputs(NamedTuple):
    """The arguments of `gemm` or `grouped_gemm` that decide its result."""

    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    ends: torch.Tensor | None = None

    @property
    def tensors(self) -> dict[str, Any]:
        """The tensors that are not None, by name."""
        optional = {n: getattr(self, n) for n in ("scale_a", "scale_b", "bias", "ends")}
        return {"a": self.a, "b": self.b} | {n: t for n, t in optional.items() if t is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return (*self.a.shape[:-1], self.b.shape[-2])

    @property
    def groups(self) -> Literal["batched", "ragged"] | None:
        """The `groups` of the call's `Form`."""
        return "ragged" if self.ends is not None else "batched" if self.b.ndim == 3 else None

    @property
    def has_block_scales(self) -> bool:
        """Whether there are scales, and not just one for each operand or for each of its rows."""
        if self.scale_a is None or self.scale_b is None:
            return False
        m, n, single = self.a.shape[0], tuple(self.b.shape[:-1]), [(), (1,), (1, 1)]
        of_a, of_b = [*single, (m,), (m, 1)], [*single, n, (*n, 1), (*n[:-1], 1, n[-1])]
        return self.scale_a.shape not in of_a or self.scale_b.shape not in of_b

    def check(self, out: torch.Tensor | None = None) -> torch.dtype:
        """Raise unless the inputs fit together and need no gradient; returns the result's type."""
        tensors = self.tensors if out is None else self.tensors | {"out": out}
        operands.require_tensors(**tensors)
        self._check_shapes(out)
        Form(activation=self.activation)
        if torch.float8_e4m3fn in (self.a.dtype, self.b.dtype):
            self._check_fp8()
            halves = [torch.bfloat16, torch.float16]
        else:
            self._check_16_bits()
            halves = [self.a.dtype]
        dtype = self.out_dtype or (halves[0] if out is None else out.dtype)
        _require_type("the result", dtype, *halves, torch.float32)
        if out is not None:
            _require_type("out", out.dtype, dtype)
        if self.bias is not None:
            half = halves[0] if len(halves) == 1 else dtype
            _require_type("bias", self.bias.dtype, half, torch.float32)
        remedy = "use torch.no_grad()" + ("" if self.groups else ", or linear")
        operands.refuse_gradients(remedy, **tensors)
        return dtype

    def _check_shapes(self, out: torch.Tensor | None) -> None:
        a, b, ends, bias = self.a, self.b, self.ends, self.bias
        found = f"got {tuple(a.shape)} and {tuple(b.shape)}"
        if ends is not None:
            if a.ndim != 2 or b.ndim != 3 or a.shape[1] != b.shape[2] or not a.shape[1]:
                raise OperandError(
                    f"grouped_gemm needs a as M x K and b as groups x N x K, with K > 0; {found}"
                )
            if ends.dtype != torch.int32 or ends.shape != b.shape[:1]:
                raise OperandError(
                    f"ends is an int32 for each of the {b.shape[0]} groups; "
                    f"got {ends.dtype} {tuple(ends.shape)}"
                )
        elif a.ndim != 2 and b.ndim == 2:
            raise OperandError(f"a must be M x K; {found}. {_USE_LINEAR}")
        elif not (
            a.ndim == b.ndim in (2, 3) and a.shape[:-2] == b.shape[:-2] and a.size(-1) == b.size(-1)
        ):
            raise OperandError(
                f"a @ b.T needs a as M x K and b as N x K, or equal batches of them; {found}"
            )
        if out is not None and out.shape != self.shape:
            raise OperandError(f"out must be {self.shape}, not {tuple(out.shape)}")
        if bias is not None and bias.shape not in (b.shape[-2:-1], b.shape[:-1]):
            shapes = f"{(b.shape[-2],)}" + (f" or {tuple(b.shape[:-1])}" if self.groups else "")
            remedy = "" if self.groups else f". {_USE_LINEAR}"
            raise OperandError(f"bias must be {shapes}, not {tuple(bias.shape)}{remedy}")

    def _check_16_bits(self) -> None:
        try:
            operands.dtype_name(a=self.a, b=self.b)
        except OperandError as error:
            raise OperandError(f"{error}. Cast them, or use linear under autocast") from None
        if self.scale_a is not None or self.scale_b is not None or self.fast_accum:
            raise OperandError(f"scales and fast_accum are for {FP8}, not {self.a.dtype}")

    def _check_fp8(self) -> None:
        a, b, scale_a, scale_b = self.a, self.b, self.scale_a, self.scale_b
        if a.dtype != b.dtype:
            raise OperandError(f"a is {a.dtype}, but b is {b.dtype}")
        if self.groups == "batched":
            raise OperandError("batches are bfloat16 or float16; for FP8, use grouped_gemm")
        for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
            if scale is None or scale.dtype != torch.float32:
                found = None if scale is None else scale.dtype
                raise OperandError(f"{name} is one float32 or a tensor of them; got {found}")
        if scale_a is None or scale_b is None or not self.has_block_scales:
            return
        (m, k), (*stack, n, _) = a.shape, b.shape
        depth, height = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
        of_b = [(*stack, height, it) for it in (depth, round_up(depth, 4))]  # cuBLAS pads them
        if scale_a.shape != (m, depth) or scale_b.shape not in of_b:
            raise OperandError(
                f"the scales are one value, or one for each of the {m} rows of a and the "
                f"{' x '.join(map(str, b.shape[:-1]))} of b, or {(m, depth)} and {of_b[0]} for "
                f"blocks; got {tuple(scale_a.shape)} and {tuple(scale_b.shape)}"
            )
        if self.fast_accum:
            raise OperandError("block scales apply to each k-tile, which rules out fast_accum")


def _require_type(name: str, dtype: torch.dtype, *allowed: torch.dtype) -> None:
    if dtype not in allowed:
        choices = " or ".join(dict.fromkeys(map(str, allowed)))
        raise OperandError(f"{name} must be {choices}, not {dtype}")
