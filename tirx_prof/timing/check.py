"""The correctness check that comes before timing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from tirx_prof.support.errors import BenchError
from tirx_prof.timing.inputs import tensors_in


@dataclass(frozen=True)
class Check:
    """The result that `bench` and `autotune` require of each implementation before timing it.

    Both functions take a case, or None if there is none. An output that `expected` reads is taken
    to be updated in place.

    Attributes:
        expected: Computes the right tensors.
        outputs: Gives the tensors that a call writes; by default, those that it returns.
        tolerance: Each element must lie within `tolerance * (|expected| + rms)`, where `rms` is
            that of the expected tensor or of the element's row, whichever is larger.
    """

    expected: Callable[[Any], Any]
    outputs: Callable[[Any], Any] | None = None
    tolerance: float = 1e-2

    def written(self, case: Any, returned: Any) -> list[torch.Tensor]:
        """The output tensors of a call, given its case and what it returned."""
        found = as_torch(self.outputs(case) if self.outputs else returned)
        if not found:
            raise BenchError("there is no output to check: return it, or give Check(outputs=)")
        return found


class WrongOutputError(BenchError):
    """An implementation failed its `Check`. `detail` says how, without its name."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class CheckedCase:
    """A case as the factory made it, and what each implementation must make of it.

    Create it before any implementation runs, since they may update their inputs.
    """

    def __init__(self, check: Check, case: Any) -> None:
        self.check, self.case = check, case
        tensors = as_torch((case, check.outputs and check.outputs(case)))
        memories = {_start(it): _memory(it) for it in tensors if it.layout == torch.strided}
        self._saved = {start: (it, it.clone()) for start, it in memories.items()}
        self._is_read: dict[Hashable, bool] = {}
        self.expected = self._compute_expected()

    def restore(self) -> None:
        """Undo what calls have written to the case."""
        for memory, saved in self._saved.values():
            memory.copy_(saved)

    def is_input(self, output: torch.Tensor) -> bool:
        """Whether the expected result depends on what an output holds before the call."""
        if _start(output) not in self._saved:
            return False
        key = (output.data_ptr(), output.shape, output.stride())
        if key not in self._is_read:
            self.restore()
            if output.is_floating_point() or output.is_complex():
                poison([output])
            else:  # other values in each element, and still valid as indices
                output.copy_(output == 0)
            changed = self._compute_expected()
            self._is_read[key] = not all(
                old.shape == new.shape and _is_close(old, new, self.check.tolerance)
                for old, new in zip(self.expected, changed, strict=True)
            )
        return self._is_read[key]

    def _compute_expected(self) -> list[torch.Tensor]:
        expected = [tensor.clone() for tensor in as_torch(self.check.expected(self.case))]
        self.restore()
        return expected


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _is_close(old: torch.Tensor, new: torch.Tensor, tolerance: float) -> bool:
    """Whether two runs of a reference agree within the tolerance."""
    return not old.numel() or bool((_errors(new, old)[2] <= tolerance).all())


def as_torch(value: Any) -> list[torch.Tensor]:
    """The tensors in a value, as torch's; TVM's are viewed, not copied."""
    return [t if isinstance(t, torch.Tensor) else from_dlpack(t) for t in tensors_in(value)]


def poison(outputs: list[torch.Tensor]) -> None:
    """Fill outputs with values that no right result holds, so that an unwritten element shows."""
    for output in map(torch.detach, outputs):
        if output.is_floating_point() or output.is_complex():
            output.fill_(float("nan"))
        elif output.dtype == torch.bool:
            output.copy_(torch.rand(output.shape, device=output.device) < 0.5)
        else:
            output.fill_(torch.iinfo(output.dtype).max - 5)


def verify(
    name: str, outputs: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float
) -> float:
    """Raise unless the outputs are right; returns the largest relative error."""
    shapes = [[tuple(t.shape) for t in tensors] for tensors in (outputs, expected)]
    if shapes[0] != shapes[1]:
        detail = f"gives shapes {shapes[0]}, but {shapes[1]} are expected"
        raise WrongOutputError(f"{name} {detail}", detail)
    worst = 0.0
    for output, truth in zip(outputs, expected, strict=True):
        if not output.numel():
            continue
        got, want, error = _errors(output, truth)
        wrong = ~(error <= tolerance)
        if wrong.any():
            flat = int(wrong.flatten().to(torch.uint8).argmax())
            place = tuple(map(int, np.unravel_index(flat, wrong.shape)))  # torch's imports sympy
            unwritten = (
                " (NaN: not written, or written on another stream)" if got[place].isnan() else ""
            )
            detail = (
                f"in {int(wrong.sum())} of {wrong.numel()} elements; at {place} it "
                f"gives {got[place].item():.6g} for {want[place].item():.6g}{unwritten}"
            )
            raise WrongOutputError(f"{name} is wrong {detail}", detail)
        worst = max(worst, float(error.max()))
    return worst


def _errors(output: torch.Tensor, truth: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Both tensors in a wide type, and the relative error of each element."""
    exact = not (output.is_floating_point() or output.is_complex())
    wide = torch.int64 if exact else truth.dtype if truth.element_size() >= 4 else torch.float32
    got, want = output.to(wide), truth.to(output.device, wide)
    if exact:
        error = torch.where(got == want, 0.0, float("inf"))
    else:
        size = torch.where(want.isfinite(), want.abs(), 0)
        squares = size.square()
        rms = torch.maximum(squares.mean(), squares.mean(dim=-1, keepdim=True)).sqrt()
        error = torch.where(got == want, 0, (got - want).abs() / (size + rms))
    return got, want, error
