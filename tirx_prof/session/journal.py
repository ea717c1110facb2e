"""`Journal`: what a session notes on the host, beside CUPTI's records."""

import collections
import contextlib
import functools
import sys
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from tirx_prof.capture.model import Trace
from tirx_prof.capture.program import Cause, HostWait, kernel_id
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.support.frames import Frame, frame_at

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
_FRAMEWORKS = ("tvm", "tvm_tirx", "tvm_ffi", "torch")  # which many run from a checkout


@dataclass(eq=False)
class SeenKernel:
    """A kernel whose launch a callback has seen.

    Attributes:
        cubin: The module that holds it, once that is known.
        correlations: CUPTI's ids of some calls that launched it, which tell its records apart.
        is_chosen: Whether the user wants it examined.
        is_owed: Whether a chosen launch had to be passed over, so that the next stands in for it.
        reason: Why it was not examined.
        lines: The program's lines at its first few launches.
    """

    name: str
    symbol: str
    registers: int
    by_tvm: bool
    cubin: bytes | None = None
    correlations: list[int] = field(default_factory=list)
    launches: int = 0
    is_chosen: bool = False
    is_owed: bool = False
    is_examined: bool = False
    reason: str | None = None
    lines: list[tuple[str, int] | None] = field(default_factory=list)

    @property
    def launched_at(self) -> Frame | None:
        """The line that launched it most often."""
        lines = collections.Counter(filter(None, self.lines)).most_common(1)
        return next((frame_at(path, line, line) for (path, line), _ in lines), None)

    @property
    def code(self) -> bytes:
        """Its machine code; empty while that is not known."""
        return _code_in(self.cubin).get(self.symbol, b"") if self.cubin else b""

    @property
    def id(self) -> str:
        """Its identity in the capture; empty while its code is not known."""
        return kernel_id(self.name, self.code) if self.code else ""


@dataclass
class Journal:
    """The kernels that were seen, the traces of their examined launches, pauses and waits.

    Each trace stands with its kernel and the correlation id of the real launch.
    """

    kernels: list[SeenKernel] = field(default_factory=list)
    traces: list[tuple[SeenKernel, int, Trace]] = field(default_factory=list)
    pauses: list[tuple[Cause, int, int]] = field(default_factory=list)
    waits: dict[tuple[str, str, int], list[int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def pause(self, cause: Cause) -> Iterator[None]:
        """Note that the GPU's idling during the block is not the program's."""
        start_ns = time.time_ns()
        try:
            yield
        finally:
            self.pauses.append((cause, start_ns, time.time_ns()))

    def note_wait(self, call: str, correlation: int) -> None:
        """Note that this thread waits for the GPU."""
        if line := programs_line():
            self.waits.setdefault((call, *line), []).append(correlation)

    def warn(self, warning: str) -> None:
        """Add a warning to the capture, once."""
        if warning not in self.warnings:
            self.warnings.append(warning)

    def host_waits(self) -> Iterator[tuple[HostWait, list[int]]]:
        """Each line that waited, with the correlation ids of its calls."""
        for (call, path, line), correlations in list(self.waits.items()):
            at = frame_at(path, line, line)
            yield HostWait(0, call, at.file, line, at.text, len(correlations)), list(correlations)


def programs_line() -> tuple[str, int] | None:
    """The file and number of the innermost line that this thread runs outside all libraries."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_library(frame.f_code.co_filename, frame.f_globals.get("__name__")):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


@functools.cache
def _is_library(path: str, module: str | None) -> bool:
    is_installed = path.startswith(_LIBRARY_FOLDERS) or "-packages/" in path
    return is_installed or path.endswith(".pxi") or str(module).partition(".")[0] in _FRAMEWORKS


_code_in = functools.lru_cache(maxsize=64)(kernel_code)
