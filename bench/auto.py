"""What probes cost our GEMM, prefill attention and two small kernels, against the plain build."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import tirx_prof as tp
from bench import program
from bench.workloads import gemm as gemm_workload
from bench.workloads import small_kernels
from bench.workloads.attention import Prefill
from tirx_prof.kernels import gemm
from tirx_prof.kernels.attention import prefill_kernel
from tirx_prof.kernels.operands import ARCH
from tirx_prof.support.terminal import run_program
from tirx_prof.timing.check import Check
from tirx_prof.timing.inputs import tensor_bytes
from tirx_prof.timing.sweep import Workload

VARIANTS: dict[str, dict[str, Any]] = {
    "trace": {"mode": "trace"},
    "trace without arrivals": {"mode": "trace", "exclude": "arrival"},
    "summary": {"mode": "summary"},
    "marked trace": {"mode": "trace", "auto": False},
    "marked summary": {"mode": "summary", "auto": False},
}
KERNELS = ("gemm", "full", "causal", "barriers", "crowded")


@dataclass(frozen=True)
class Subject:
    """A kernel, fresh random arguments for it, and the index of its output among them.

    `kernel` takes what makes its profiler, and uses that if it `has_markers`.
    """

    name: str
    kernel: Callable[[Any], Any]
    arguments: Callable[[], tuple[Any, ...]]
    output: int
    has_markers: bool = True

    def variants(self, wanted: list[str]) -> list[str]:
        """Those of the wanted variants that apply to it."""
        return [it for it in wanted if self.has_markers or VARIANTS[it].get("auto", True)]


def unmarked() -> tp.CudaProfiler:
    """A profiler that leaves no marker in a kernel."""
    return tp.CudaProfiler(profiler_enabled=False)


def subject(kind: str) -> Subject:
    """One of `KERNELS`. The GEMM and prefill have the sizes of their own benchmarks."""
    if kind == "barriers":
        kernel, arguments = small_kernels.radix_select, small_kernels.radix_select_arguments
        return Subject("radix select, 44 barriers", lambda _: kernel(), arguments, 1, False)
    if kind == "crowded":
        kernel, arguments = small_kernels.state_update, small_kernels.state_update_arguments
        return Subject("state update, 12 blocks an SM", lambda _: kernel(), arguments, 2, False)
    if kind == "gemm":
        shape = gemm.Problem(4096, 4096, 4096)
        config = gemm.choose_config(shape)
        return Subject(
            f"gemm {shape}",
            functools.partial(gemm.make_kernel, config),
            lambda: gemm_workload.prepare(shape, gemm_workload.make_case(shape), config)[1],
            output=2,
        )
    problem = Prefill(4, 4096, 16, 16, 128, "bfloat16", 4096, kind == "causal")
    return Subject(
        f"prefill 4x4096 {kind}",
        functools.partial(prefill_kernel.make_kernel, problem.config),
        lambda: tuple(problem.prepare().launches["prefill"]),
        output=3,
    )


@functools.cache
def profiled(chosen: Subject, variant: str) -> tp.Profiled:
    """A subject's build with one variant of probes: automatic ones, or its own markers."""
    options: dict[str, Any] = {"auto": True} | VARIANTS[variant]
    kernel = chosen.kernel(unmarked if options["auto"] else tp.CudaProfiler)
    return tp.profile(kernel, arch=ARCH, **options)


def workload(chosen: Subject, variants: list[str]) -> Workload:
    """Each variant against the plain build, whose output it must equal bit for bit."""

    def plain(case: tuple[Any, ...]) -> torch.Tensor:
        profiled(chosen, variants[0]).plain(*case)
        return torch.as_tensor(case[chosen.output])

    def with_probes(variant: str) -> Callable[[Any], None]:
        @functools.cache
        def launcher() -> Callable[..., None]:
            if lost := profiled(chosen, variant)(*chosen.arguments()).lost:
                raise tp.BenchError(f"{lost} records were lost")
            return profiled(chosen, variant).launcher()

        return lambda case: launcher()(*case)

    def input_factory() -> tuple[Any, int]:
        case = chosen.arguments()
        return case, tensor_bytes(case)

    return Workload(
        name=chosen.name,
        funcs={variant: with_probes(variant) for variant in variants},
        input_factory=input_factory,
        references={"plain": lambda: plain},
        check=Check(plain, lambda case: case[chosen.output], tolerance=0),
    )


def main() -> int:
    """Run the program."""
    parser = program.new_parser("auto", __doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    program.add_arguments(parser, trace=False)
    arguments = parser.parse_args()
    arguments.impls, variants = "all", list(dict.fromkeys(arguments.variants))
    subjects = [subject(kind) for kind in dict.fromkeys(arguments.kernels)]
    chosen = {it: it.variants(variants) for it in subjects if it.variants(variants)}
    run = program.Program(arguments, ARCH)
    code = run.run(
        [lambda s=it, v=name: profiled(s, v).artifact for it in chosen for name in chosen[it]],
        [workload(*it) for it in chosen.items()],
    )
    run.say_slowdowns("plain")
    return code


if __name__ == "__main__":
    sys.exit(run_program(main))
