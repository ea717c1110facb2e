"""The driver's launch calls, as CUPTI's callbacks show them."""

import ctypes

from tirx_prof.cupti.library import demangle
from tirx_prof.cupti.structs import CallbackData

# CUpti_driver_api_trace_cbid. The runtime's launches go through these too.
LAUNCH_CALLS = {
    307: "cuLaunchKernel",
    442: "cuLaunchKernel_ptsz",
    477: "cuLaunchCooperativeKernel",
    478: "cuLaunchCooperativeKernel_ptsz",
    652: "cuLaunchKernelEx",
    653: "cuLaunchKernelEx_ptsz",
    514: "cuGraphLaunch",
    515: "cuGraphLaunch_ptsz",
}
STREAM_IN_PARAMETERS, STREAM_IN_CONFIG = 40, 32
_PER_THREAD_STREAM = 2


def is_exit(address: int) -> bool:
    """Whether the call has been made already."""
    return bool(CallbackData.from_address(address).callbackSite)


def is_graph(callback_id: int) -> bool:
    """Whether a graph is launched, and not one kernel."""
    return "Graph" in LAUNCH_CALLS[callback_id]


def kernel_that_runs(callback_id: int, address: int) -> str | None:
    """The demangled name of a launch's kernel; None if the launch only goes into a graph."""
    from cuda.bindings import driver

    data, function = CallbackData.from_address(address), LAUNCH_CALLS[callback_id]
    stream_at = data.functionParams + STREAM_IN_PARAMETERS
    if "KernelEx" in function:
        stream_at = ctypes.c_uint64.from_address(data.functionParams).value + STREAM_IN_CONFIG
    stream = ctypes.c_uint64.from_address(stream_at).value
    stream = stream or (_PER_THREAD_STREAM if function.endswith("_ptsz") else 0)
    if stream and driver.cuStreamIsCapturing(stream)[1]:
        return None
    return demangle(data.symbolName or b"unnamed kernel")
