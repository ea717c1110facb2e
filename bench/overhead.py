"""What probes cost our GEMM, which has four records in each k-tile of each role."""

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tvm.script import tirx as T

import tirx_prof as tp
from bench import program
from bench.workloads import gemm as gemm_workload
from bench.workloads.gemm import Case
from tirx_prof.capture.model import Mode
from tirx_prof.kernels import gemm
from tirx_prof.kernels.operands import ARCH
from tirx_prof.probes.options import MODES
from tirx_prof.support.gpu import require_gpu
from tirx_prof.support.integers import ceil_div
from tirx_prof.support.terminal import run_program
from tirx_prof.timing.selection import bench_impls_mode
from tirx_prof.timing.sweep import Workload

GROUPS = 4  # the most warpgroups of any config
Event = enum.Enum("Event", ["wait empty", "load", "tile", "wait full", "mma", "store", "epilogue"])


@T.meta_class
class TvmProfiler:
    """The kernel's markers, recorded by TVM's own CudaProfiler in one more argument."""

    def __init__(self, slots: int, stride: int) -> None:
        self.buffer = T.arg("records", T.Buffer((slots,), "uint64"))
        self.stride = stride

    def role(self, _: str) -> None:
        """Start this warpgroup's lane; the kernel calls it at the top of each role."""
        from tvm.tirx.bench import CudaProfiler

        thread = T.cuda.mov_sreg(32, "tid.x")
        self.theirs = CudaProfiler(self.buffer, self.stride, GROUPS, thread % 128 == 0)
        self.theirs.init(thread // 128)

    @contextlib.contextmanager
    def region(self, name: str, **_: Any) -> Iterator[None]:
        """Record a begin and an end around the block."""
        self.theirs.start(Event[name])
        yield
        self.theirs.end(Event[name])


@functools.cache
def profiled(config: gemm.Config, mode: Mode) -> tp.Profiled:
    """The GEMM with our probes."""
    return tp.profile(gemm.make_kernel(config), mode, arch=ARCH)


def with_tvm_profiler(
    config: gemm.Config, problem: gemm.Problem, clusters: int
) -> Callable[[Case], Any]:
    """The GEMM with TVM's profiler, whose buffer checks no bounds and so fits the worst case."""
    import tvm.tirx.bench  # noqa: F401  # needs Triton, and should say so outside the parser

    lanes = clusters * config.blocks_per_cluster * GROUPS
    steps = ceil_div(config.tiles(problem), clusters) * config.steps(
        problem, require_gpu().sm_count
    )
    slots = 1 + lanes * (10 * steps + 2)
    records = torch.zeros(slots, dtype=torch.uint64, device="cuda")
    built = tp.build(gemm.make_kernel(config, lambda: TvmProfiler(slots, lanes)), ARCH)
    return lambda case: built(*case, clusters, records)


def workload(
    problem: gemm.Problem, sm_count: int, impls: str, say: Callable[[object], None]
) -> Workload:
    """Both modes and TVM's profiler against the plain build."""
    config = gemm.choose_config(problem, sm_count)
    clusters = config.clusters(problem, sm_count)

    def ours(mode: Mode) -> Callable[[Case], None]:
        @functools.cache
        def launcher() -> Callable[..., None]:
            say(f"{problem} {mode}: {audit(profiled(config, mode), problem)}")
            return profiled(config, mode).launcher()

        return lambda case: launcher()(*case, clusters)

    references = {"plain": lambda: lambda case: gemm.build_kernel(config)(*case, clusters)}
    if impls != "ours":
        references["tvm"] = lambda: with_tvm_profiler(config, problem, clusters)
    modes: dict[str, Any] = {mode: ours(mode) for mode in MODES if impls != "baseline"}
    return gemm_workload.workload(problem, modes, references)


def counted_steps(config: gemm.Config, problem: gemm.Problem, sm_count: int) -> tuple[int, int]:
    """The k-tiles of all producers, and of all consumers whose rows lie within C."""
    each = config.split * config.parts(problem, sm_count) * config.steps(problem, sm_count)
    m, n = config.extents(problem)
    down, across = ceil_div(m, config.tile_m // config.consumers), ceil_div(n, config.tile_n)
    blocks = config.tiles(problem) * config.cluster * config.cluster_n
    return each * blocks, each * (down * across if config.consumers > 1 else blocks)


def audit(kernel: tp.Profiled, problem: gemm.Problem) -> str:
    """Raise unless the probes change no bit of the output and miss no k-tile."""
    a, b, c = gemm_workload.make_case(problem)
    config, arguments = gemm.prepare(a, b, c)
    capture = kernel(*arguments)
    steps = counted_steps(config, problem, require_gpu().sm_count)
    counts = tuple(capture.summary().row(region).count for region in ("load", "mma"))
    if capture.lost or counts != steps:
        raise tp.BenchError(
            f"{capture.lost} records were lost; {counts} of {steps} steps were seen"
        )
    if not torch.equal(c, gemm.gemm(a, b)):
        raise tp.BenchError("the profiled kernel's output differs from the plain one's")
    regions = sum(row.count for row in capture.summary())
    (disturbance,) = kernel.disturbance.values()
    return f"{2 * regions} markers, none lost, output bit-identical; {disturbance}"


def main() -> int:
    """Run the program."""
    parser = program.new_parser("overhead", __doc__)
    gemm_workload.add_arguments(parser)
    program.add_arguments(parser, trace=False)
    arguments = parser.parse_args()
    problems = gemm_workload.problems(arguments)
    # Here --impls chooses whose probes run; the plain build is always needed.
    impls, arguments.impls = bench_impls_mode(arguments.impls), "all"
    run = program.Program(arguments, ARCH)
    sm_count = run.gpu.sm_count if run.gpu else gemm.H100_SM_COUNT
    configs = [gemm.choose_config(problem, sm_count) for problem in problems]
    code = run.run(
        [lambda c=config, m=mode: profiled(c, m).artifact for config in configs for mode in MODES],
        [workload(problem, sm_count, impls, run.say) for problem in problems],
    )
    run.say_slowdowns("plain")
    return code


if __name__ == "__main__":
    sys.exit(run_program(main))
