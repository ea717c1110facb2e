"""Times the GEMM's likely configs on many problems, and fits the model that chooses among them."""

import argparse
import dataclasses
import functools
import statistics
import sys
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from bench.workloads import gemm as gemm_workload
from bench.workloads.gemm import Case
from tirx_prof.kernels import gemm
from tirx_prof.kernels.gemm.model import FITTED, GAP_US, Constants
from tirx_prof.support import text
from tirx_prof.support.errors import BenchError
from tirx_prof.support.files import check_output
from tirx_prof.support.gpu import require_gpu
from tirx_prof.support.terminal import INTERRUPTED, run_program
from tirx_prof.timing.protocol import require_number
from tirx_prof.timing.report import Report, load_report
from tirx_prof.timing.sweep import Workload, sweep
from tirx_prof.tuning import screen

Times = dict[gemm.Problem, dict[gemm.Config, float]]
Numbers = NDArray[np.float64]
_OF_EACH_KIND = 2
_LEVEL_WEIGHT = 0.1  # an error that all configs of a problem share changes no choice
_PRIOR_WEIGHT = 0.15  # keeps a constant where it is, unless the times tell of it
_SUITE_WEIGHT = 3  # shapes of models matter more than random ones
_OUTLIER, _USUAL_US = 0.02, 20
_LOSS_WEIGHT, _DECISIVENESS = 0.5, 150
_STEPS, _NUDGE = 20, 3e-3


def likely_configs(problem: gemm.Problem, sm_count: int, count: int) -> list[gemm.Config]:
    """The model's `count` best configs, and its best of each kind of split-K that is close."""
    ranked = gemm.candidates(problem, sm_count)
    found, limit_us = ranked[:count], 1.5 * gemm.estimate_us(ranked[0], problem, sm_count)
    for kind in ((1, False), (1, True), (2, False)):
        own = [c for c in ranked if (c.passes, c.split > 1) == kind][:_OF_EACH_KIND]
        found += [c for c in own if gemm.estimate_us(c, problem, sm_count) < limit_us]
    return list(dict.fromkeys(found))


def workload(problem: gemm.Problem, configs: Iterable[gemm.Config]) -> Workload:
    """A workload that times these configs, each named by its tiling."""

    def call(config: gemm.Config, case: Case) -> None:
        gemm.gemm(case[0], case[1], out=case[2], config=config)

    funcs = {" ".join(map(str, it.tiling)): functools.partial(call, it) for it in configs}
    return gemm_workload.workload(problem, funcs, gemm_workload.references(problem))


def read_times(reports: Iterable[Report]) -> Times:
    """Each config's microseconds, with the gap between two kernels that CUPTI leaves out."""
    times: Times = {}
    for entry in (entry for report in reports for entry in report.entries):
        try:
            shape, dtype = entry.name.split()
            m, n, k = map(int, shape.split("x"))
            for name in entry.result["subjects"]:
                config = gemm.Config.of_tiling(dtype, map(int, name.split()))
                config.check()
                time_us = entry.result["impls"][name] + GAP_US * (config.passes - 1)
                times.setdefault(gemm.Problem(m, n, k, dtype), {})[config] = time_us
        except (ValueError, KeyError, gemm.OperandError):
            raise BenchError(f"{entry.name!r} was not timed by bench.calibrate") from None
    if not times:
        raise BenchError("there are no times to fit")
    return times


def _misses(estimates_us: Numbers, times_us: Numbers) -> Numbers:
    """For one problem: each estimate's error, and what the choice among them would lose."""
    errors = np.log(estimates_us / times_us)
    errors -= (1 - _LEVEL_WEIGHT) * errors.mean()
    odds = (estimates_us.min() / estimates_us) ** _DECISIVENESS
    loss = odds @ np.log(times_us / times_us.min()) / odds.sum()
    tamed = errors / (1 + (errors / _OUTLIER) ** 2) ** 0.25
    misses = np.array([*tamed, np.sqrt(_LOSS_WEIGHT * loss + _OUTLIER**2)], dtype=np.float64)
    misses *= (times_us.min() / _USUAL_US) ** 0.25  # long calls are timed more exactly
    return misses


def fit(times: Times, sm_count: int, start: Constants = FITTED) -> Constants:
    """Fit the model's constants by damped least squares, on logarithms of constants and times."""
    prior = np.log(dataclasses.astuple(start))
    suite = gemm_workload.suite()

    def residuals(logs: Numbers) -> Numbers:
        constants, parts = Constants(*map(float, np.exp(logs))), [_PRIOR_WEIGHT * (logs - prior)]
        for problem, own in times.items():
            estimates = [gemm.estimate_us(config, problem, sm_count, constants) for config in own]
            weight = _SUITE_WEIGHT if problem in suite else 1
            parts.append(weight * _misses(np.array(estimates), np.array([*own.values()])))
        return np.concatenate(parts)

    logs, unit = prior, np.eye(len(prior))
    for _ in range(_STEPS):
        now = residuals(logs)
        slopes = np.stack([residuals(logs + _NUDGE * row) - now for row in unit], 1) / _NUDGE
        tries = [
            logs - np.linalg.solve(slopes.T @ slopes + damping * unit, slopes.T @ now)
            for damping in (0, 0.3, 3, 30)
        ]
        logs = min([logs, *tries], key=lambda tried: float(np.square(residuals(tried)).sum()))
    return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))


def shares_of_best(times: Times, sm_count: int, constants: Constants) -> list[float]:
    """For each problem, the speed of the model's choice over that of the best config timed."""
    return [
        min(own.values()) / own[min(own, key=lambda c: gemm.estimate_us(c, p, sm_count, constants))]
        for p, own in times.items()
    ]


def _time(arguments: argparse.Namespace) -> int:
    require_number("--configs", arguments.configs, 1, int)
    problems = gemm_workload.problems(arguments)
    check_output(arguments.file)
    sm_count = require_gpu().sm_count
    configs = {p: likely_configs(p, sm_count, arguments.configs) for p in problems}
    distinct = list({config for own in configs.values() for config in own})
    screen(gemm.make_kernel, distinct, gemm.ARCH)  # fills the compiler's cache, in parallel
    workloads = [workload(problem, own) for problem, own in configs.items()]
    report = sweep(workloads, warmup=2, repeat=6, rounds=2, impls="all")
    report.save(arguments.file)
    for name, why in report.failures.items():
        print(text.printable(f"{name} failed: {why}"), file=sys.stderr)
    print(f"wrote {arguments.file}")
    return int(bool(report.failures)) if report.complete else INTERRUPTED


def _fit(files: Sequence[str], sm_count: int) -> int:
    require_number("--sm-count", sm_count, 1, int)
    times = read_times(map(load_report, files))
    fitted = fit(times, sm_count)
    for name, value in dataclasses.asdict(fitted).items():
        print(f"    {name}: float = {value!r}")
    for name, constants in (("present", FITTED), ("these", fitted)):
        shares = shares_of_best(times, sm_count, constants)
        print(
            f"with {name} constants, the choice has {statistics.geometric_mean(shares):.3f} of the "
            f"best config's speed, and at worst {min(shares):.3f}, on {len(shares)} problems"
        )
    return 0


def main() -> int:
    """Run the program."""
    parser = argparse.ArgumentParser(prog="python -m bench.calibrate", description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    timing = steps.add_parser("time", help="check and time configs on a GPU", allow_abbrev=False)
    timing.add_argument("file", help="where to write the results, as JSON")
    timing.add_argument("--configs", type=int, default=10, help="of the model's first; default: 10")
    gemm_workload.add_arguments(timing)
    fitting = steps.add_parser("fit", help="print the constants for kernels/gemm/model.py")
    fitting.add_argument("files", nargs="+")
    fitting.add_argument(
        "--sm-count", type=int, default=gemm.H100_SM_COUNT, help="of the timed GPU"
    )
    arguments = parser.parse_args()
    return (
        _time(arguments) if arguments.step == "time" else _fit(arguments.files, arguments.sm_count)
    )


if __name__ == "__main__":
    sys.exit(run_program(main))
