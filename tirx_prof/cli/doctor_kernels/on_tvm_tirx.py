"""The kernel that `tirx-prof doctor` builds with apache-tvm-tirx."""

from tvm_tirx.script import tirx as T

from tirx_prof.probes.profiler import CudaProfiler


@T.function
def double(A: T.Tensor((128,), "bfloat16")) -> None:
    """Doubles 128 bf16 values within one region."""
    T.device_entry(launch=T.cuda.LaunchConfig(grid=1, block=128))
    thread = T.cuda.thread_idx("x")
    profiler = CudaProfiler()
    with profiler.region("double", value=thread):
        A[thread] = A[thread] + A[thread]
