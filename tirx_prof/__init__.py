"""See where the cycles go inside TIRx kernels.

Each name is imported on first use, so that a capture opens without TVM and torch.
"""

import importlib
import time
from typing import TYPE_CHECKING, Any

from tirx_prof import old_names
from tirx_prof.support import imports, tvm_packages

if TYPE_CHECKING:  # the names of _LAZY, for type checkers and editors
    from tirx_prof.analysis.diagnosis import Diagnosis as Diagnosis
    from tirx_prof.analysis.diff.kernels import diff as diff
    from tirx_prof.analysis.finding import Finding as Finding
    from tirx_prof.capture.counters import Counters as Counters
    from tirx_prof.capture.layouts import EventType as EventType
    from tirx_prof.capture.layouts import decode_tag as decode_tag
    from tirx_prof.capture.samples import Samples as Samples
    from tirx_prof.codegen.artifact import Artifact as Artifact
    from tirx_prof.codegen.callback import NvccCallback as NvccCallback
    from tirx_prof.cupti import CounterSession as CounterSession
    from tirx_prof.cupti import SamplingSession as SamplingSession
    from tirx_prof.cupti import count as count
    from tirx_prof.cupti import list_metrics as list_metrics
    from tirx_prof.cupti import sample as sample
    from tirx_prof.cupti.activity import ActivityTrace as ActivityTrace
    from tirx_prof.cupti.library import CuptiError as CuptiError
    from tirx_prof.probes.build import build as build
    from tirx_prof.probes.intrinsics import timer_end as timer_end
    from tirx_prof.probes.intrinsics import timer_finalize as timer_finalize
    from tirx_prof.probes.intrinsics import timer_init as timer_init
    from tirx_prof.probes.intrinsics import timer_start as timer_start
    from tirx_prof.probes.profiler import CudaProfiler as CudaProfiler
    from tirx_prof.report.capture import Capture as Capture
    from tirx_prof.report.capture import export_to_perfetto_trace as export_to_perfetto_trace
    from tirx_prof.report.capture import load as load
    from tirx_prof.report.capture import merge as merge
    from tirx_prof.session.api import Session as Session
    from tirx_prof.session.api import session as session
    from tirx_prof.session.check import check as check
    from tirx_prof.session.profiling import Profiled as Profiled
    from tirx_prof.session.profiling import profile as profile
    from tirx_prof.support.errors import BenchError as BenchError
    from tirx_prof.support.errors import CompileError as CompileError
    from tirx_prof.support.errors import CompileWarning as CompileWarning
    from tirx_prof.support.errors import DataWarning as DataWarning
    from tirx_prof.support.errors import DeviceError as DeviceError
    from tirx_prof.support.errors import Error as Error
    from tirx_prof.support.errors import HangError as HangError
    from tirx_prof.support.errors import MarkerError as MarkerError
    from tirx_prof.support.errors import ToolchainError as ToolchainError
    from tirx_prof.support.errors import TraceError as TraceError
    from tirx_prof.support.gpu import default_arch as default_arch
    from tirx_prof.support.gpu import find_gpu as find_gpu
    from tirx_prof.tuning import Tuned as Tuned
    from tirx_prof.tuning import autotune as autotune

__version__ = "0.1.0"
_IMPORTED_NS = time.time_ns()  # a source file that is newer may differ from its module
old_names.install()
tvm_packages.refuse_a_second()
imports.after_import(
    "tirx_kernels.tirx_lite.entry",
    lambda: importlib.import_module("tirx_prof.codegen.ir.lite").record_callers(),
)
_LAZY = {
    "analysis.diagnosis": ("Diagnosis",),
    "analysis.finding": ("Finding",),
    "analysis.diff.kernels": ("diff",),
    "report.capture": ("Capture", "export_to_perfetto_trace", "load", "merge"),
    "support.errors": (
        *("Error", "BenchError", "CompileError", "DeviceError", "HangError", "MarkerError"),
        *("ToolchainError", "TraceError", "CompileWarning", "DataWarning"),
    ),
    "support.gpu": ("default_arch", "find_gpu"),
    "capture.counters": ("Counters",),
    "capture.samples": ("Samples",),
    "capture.layouts": ("EventType", "decode_tag"),
    "codegen.artifact": ("Artifact",),
    "codegen.callback": ("NvccCallback",),
    "cupti": ("CounterSession", "SamplingSession", "count", "list_metrics", "sample"),
    "cupti.activity": ("ActivityTrace",),
    "cupti.library": ("CuptiError",),
    "probes.intrinsics": ("timer_init", "timer_start", "timer_end", "timer_finalize"),
    "probes.profiler": ("CudaProfiler",),
    "probes.build": ("build",),
    "session.api": ("Session", "session"),
    "session.check": ("check",),
    "session.profiling": ("Profiled", "profile"),
    "tuning": ("Tuned", "autotune"),
}
__all__ = sorted(name for names in _LAZY.values() for name in names)  # noqa: PLE0605


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
