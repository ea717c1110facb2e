"""Errors and warnings of the profiler; those of the compiler are in `codegen.errors`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tirx_prof.codegen.errors import DeviceError, Error

if TYPE_CHECKING:
    from tirx_prof.trace.places import Place


class MarkerError(Error):
    """A kernel's markers, or the options for recording them, cannot be used."""


class TraceError(Error):
    """A buffer or capture cannot be read, or is too large."""


class BenchError(Error):
    """A benchmark cannot run as asked, or its result could not be believed."""


@dataclass(frozen=True)
class Waiter:
    """A warp that waited too long. None is what the source, or the GPU's kind, does not tell."""

    kernel: str
    block: int
    warp: int
    role: str
    place: "Place"
    barrier: str | None  # the name of its buffer
    offset: int | None  # in shared memory
    phase: int | None
    pending_arrivals: int | None
    expected_arrivals: int | None
    pending_bytes: int | None


class HangError(DeviceError):
    """A kernel was ended by its `hang_timeout`."""

    def __init__(self, message: str, waiters: Sequence[Waiter] = ()) -> None:
        super().__init__(message)
        self.waiters = tuple(waiters)


class DataWarning(UserWarning):
    """A result was produced, but some of its data is missing or doubtful."""
