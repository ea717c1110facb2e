"""TIRx-lite, the DSL of tirx-kernels, which builds a function by running Python under a tracer.

Its own tracer keeps only the innermost line of each statement, so all that pass through one helper
look alike. Ours keeps the callers too.
"""

import contextlib
import functools
import sys
from types import FrameType
from typing import Any

ENTRY_MODULE = "tirx_kernels.tirx_lite.entry"
FOLDER = "/tirx_kernels/tirx_lite/"
_ARCH = "tirx.cuda_arch"
# The file and first line of each kernel that was built under our tracer.
_traced: set[tuple[str, int]] = set()


def is_kernel(thing: object) -> bool:
    """Whether this is what `@txl.kernel` returns."""
    entry = sys.modules.get(ENTRY_MODULE)
    return entry is not None and isinstance(thing, entry.Kernel)


def declared_arch(function: Any) -> str | None:
    """The `arch` of a `@txl.kernel`; None for a function that TIRx-lite did not build."""
    return str(function.attrs[_ARCH]) if _ARCH in function.attrs else None


def was_traced(file: str, line: int) -> bool:
    """Whether the kernel that is defined at this line has recorded its helpers' callers."""
    return (file, line) in _traced


def record_callers() -> None:
    """Have the kernels that are defined from now on record the callers of their helpers."""
    entry = vars(sys.modules[ENTRY_MODULE])
    if {"_SourceSpanTracer", "_source_span", "Span", "SourceName"} <= entry.keys():  # as in 0.1.2
        entry["_SourceSpanTracer"] = _Tracer


@functools.cache
def _span_at(file: str, line: int) -> Any:
    """A line of the author's, or of TIRx-lite's helpers, of which some hold several waits."""
    entry = sys.modules[ENTRY_MODULE]
    if FOLDER in file and not file.endswith(("__init__.py", "entry.py")):
        return entry.Span(entry.SourceName(file), line, line, 1, 2)
    return entry._source_span(file, line)


class _Tracer:
    """Keeps one of the builder's source scopes open for each running frame of the author's."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._scopes: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        self._previous = sys.gettrace()
        sys.settrace(self._call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous)

    def _call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if code.co_filename == __file__ or _span_at(code.co_filename, code.co_firstlineno) is None:
            return None
        if not self._scopes:
            _traced.add((code.co_filename, code.co_firstlineno))
        self._scopes.append(contextlib.ExitStack())
        return self._step(frame, "line", None)  # a generator resumes in the middle of a line

    def _step(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._scopes[-1].close()
            span = _span_at(frame.f_code.co_filename, frame.f_lineno)
            self._scopes[-1].enter_context(self._builder.with_source_span(span))
        elif event == "return":
            self._scopes.pop().close()
        return self._step
