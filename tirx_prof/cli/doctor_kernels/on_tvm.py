"""The kernel that `tirx-prof doctor` builds with apache-tvm."""

from tvm.script import tirx as T

from tirx_prof.probes.profiler import CudaProfiler


@T.prim_func
def double(a: T.handle) -> None:
    """Doubles 128 bf16 values within one region."""
    A = T.match_buffer(a, (128,), "bfloat16")
    T.device_entry()
    T.cta_id([1])
    thread = T.thread_id([128])
    profiler = CudaProfiler()
    with profiler.region("double", value=thread):
        A[thread] = A[thread] + A[thread]
