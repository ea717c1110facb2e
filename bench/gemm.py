"""Our dense or grouped GEMM against torch's: checked, timed with a cold L2, traced on request."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

import tirx_prof as tp
from bench import program
from bench.workloads import gemm as gemm_workload
from bench.workloads.gemm import Case
from tirx_prof.kernels import gemm
from tirx_prof.kernels.gemm.menu import choose_from_menu
from tirx_prof.kernels.operands import ARCH
from tirx_prof.support.gpu import require_gpu
from tirx_prof.support.integers import ceil_div
from tirx_prof.support.terminal import run_program

_CONFIGS_TUNED = 24
_BANDS = (1, 2, 4, 8, 16, 32)
_SHORT_US = 50  # below this, the gap between split-K's kernels, unseen by CUPTI, could decide


def ours(
    case: Case, problem: gemm.Problem | None = None, config: gemm.Config | None = None
) -> torch.Tensor:
    """Our GEMM on a case, through the public torch function."""
    options = gemm_workload.options(problem, case) if problem else {}
    function: Callable[..., torch.Tensor] = gemm.grouped_gemm if "ends" in options else gemm.gemm
    return function(case[0], case[1], out=case[2], config=config, **options)


def capture(problem: gemm.Problem, config: gemm.Config | None = None) -> tp.Capture:
    """Profile one launch. The first one loads the code, so the second is kept."""
    case = gemm_workload.make_case(problem)
    config, arguments = gemm_workload.prepare(problem, case, config)
    profiled = tp.profile(gemm.make_kernel(config), arch=ARCH)
    profiled(*arguments)
    return profiled(*arguments)


def tuning_space(problem: gemm.Problem, sm_count: int) -> list[gemm.Config]:
    """The configs that the model ranks first, and its choice with each other raster group."""
    ranked = gemm.candidates(problem, sm_count)
    first = ranked[0]
    if gemm.estimate_us(first, problem, sm_count) < _SHORT_US:
        ranked = [config for config in ranked if config.passes <= first.passes]
    rows = ceil_div(first.extents(problem)[0], first.tile_m * first.cluster)
    bands = {min(band, rows): band for band in (*_BANDS, first.band)}  # higher ones are all alike
    others = [dataclasses.replace(first, band=b) for b in bands.values() if b != first.band]
    return ranked[:_CONFIGS_TUNED] + others


def tuned_config(
    problem: gemm.Problem, say: Callable[[object], None], **cluster: Any
) -> gemm.Config:
    """The autotuner's choice from `tuning_space`. `cluster` are its arguments for Ray."""
    say(f"\ntuning {problem}")

    def call(built: tp.Artifact, config: gemm.Config, case: Case) -> torch.Tensor:
        built(*gemm_workload.prepare(problem, case, config)[1])
        return case[2]

    work = gemm_workload.workload(problem, {}, {})
    is_remote = cluster.get("cluster") is not None
    space = tuning_space(problem, gemm.H100_SM_COUNT if is_remote else require_gpu().sm_count)
    options = {"check": work.check, "call": call, "key": work.name, **cluster}
    with contextlib.redirect_stdout(sys.stderr):  # where Ray reports a lost node
        tuned = tp.autotune(gemm.make_kernel, space, work.input_factory, **options)
    say(tuned)
    config: gemm.Config = tuned.config
    return config


def main() -> int:
    """Run the program."""
    parser = program.new_parser("gemm", __doc__)
    gemm_workload.add_arguments(parser, forms=True)
    parser.add_argument("--tune", action="store_true", help="let the autotuner choose the configs")
    program.add_arguments(parser)
    program.add_cluster_arguments(parser)
    arguments = parser.parse_args()
    problems = gemm_workload.problems(arguments)
    run = program.Program(arguments, ARCH)
    sm_count = run.gpu.sm_count if run.gpu else gemm.H100_SM_COUNT
    tuned = {p: tuned_config(p, run.say, **run.cluster) for p in problems if arguments.tune}
    builds, workloads = [], []
    for problem in problems:
        config = tuned.get(problem) or gemm.choose_config(problem, sm_count)
        builds.append(functools.partial(gemm.build_kernel, config))
        funcs = {"tirx": functools.partial(ours, problem=problem, config=tuned.get(problem))}
        if arguments.linear:
            own = choose_from_menu(problem, sm_count)
            funcs["linear"] = functools.partial(ours, problem=problem, config=own)
        workload = gemm_workload.workload(problem, funcs, gemm_workload.references(problem))
        workloads.append(dataclasses.replace(workload, build=builds[-1]))
    first = problems[0]
    return run.run(builds, workloads, functools.partial(capture, first, tuned.get(first)))


if __name__ == "__main__":
    sys.exit(run_program(main))
