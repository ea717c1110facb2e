"""The autotuner's entry points, `autotune` and `screen`."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tirx_prof.codegen.artifact import Artifact
from tirx_prof.codegen.tvm_settings import current_settings
from tirx_prof.support.errors import BenchError
from tirx_prof.support.gpu import capability, default_arch
from tirx_prof.timing.check import Check
from tirx_prof.timing.inputs import InputFactory
from tirx_prof.timing.protocol import Cache, Load, Protocol, require_number
from tirx_prof.tuning import store
from tirx_prof.tuning.results import Trial, Tuning
from tirx_prof.tuning.search import Search, within
from tirx_prof.tuning.services import Builder, Call, Runner, build_config
from tirx_prof.tuning.space import Configs, Space
from tirx_prof.workers.cluster import kind_of
from tirx_prof.workers.hosts import host_at
from tirx_prof.workers.packing import pack
from tirx_prof.workers.pool import NoWorkerError
from tirx_prof.workers.process import START_S, WorkerLost


@dataclass(frozen=True)
class Tuned:
    """The best config, its build and time, and all `results`, which are kept at `path` if any."""

    config: Any
    kernel: Artifact
    time_us: float
    results: Tuning
    path: Path | None

    def __str__(self) -> str:
        return str(self.results)


def autotune(
    make_kernel: Callable[..., Any],
    space: Configs,
    input_factory: InputFactory,
    *,
    check: Check | None,
    call: Call = lambda built, _, case: built(*case),
    key: str = "",
    again: bool = False,
    load: Load = "burst",
    cache: Cache = "cold",
    allow_spills: bool = False,
    jobs: int | None = None,
    timeout_s: float = 30,
    build_timeout_s: float = 600,
    progress: bool = True,
    cluster: str | None = None,
    gpu: str | None = None,
) -> Tuned:
    """Find the fastest config whose output is right. Results are kept, and reused next time.

    Configs are built and run in other processes, so one that crashes or hangs does no harm.

    Args:
        make_kernel: Makes a config's PrimFunc or module. A dict config is passed as keywords.
        space: The configs, or a dict of lists whose every combination is one.
        input_factory, check, load, cache: As for `bench`. `check=None` times without a check.
        call: Launches a build, as `call(built, config, case)`.
        key: Tells apart problems whose inputs have the same shapes and types.
        again: Ignore the results that were kept.
        allow_spills: Also time configs that spill registers.
        jobs: How many configs build at once; by default one for each core, and without a cluster
            up to 16.
        timeout_s, build_timeout_s: The limits for running and for building one config.
        progress: Print each config's outcome to stderr.
        cluster: The address of a Ray cluster, "HOST:PORT" or "auto", whose CPUs build and whose
            GPUs time.
        gpu: A part of the name of the kind of GPU to tune for, if the cluster has several.

    Returns:
        The best config with its build, and what became of all others.

    Raises:
        BenchError: An argument is wrong, the cluster cannot serve, or no config could be timed.
        DeviceError: There is no GPU.
    """
    protocol = Protocol(load, cache=cache)
    _require_seconds(timeout_s=timeout_s, build_timeout_s=build_timeout_s)
    _require_callable(make_kernel=make_kernel, input_factory=input_factory, call=call)
    if check is not None and not isinstance(check, Check):
        raise BenchError(f"check is a Check, or None to time without one; got {check!r}")
    require_number("jobs", jobs, 1, numbers.Integral)
    configs = Space(space)
    with host_at(cluster) as host:
        device = host.reserve_gpus(gpu)
        runner = Runner(device.index, input_factory, call, check, protocol)
        runners = host.runners(pack(runner, "input_factory, call or check"))
        case = runners.call(START_S, "describe_case") if host.is_remote else runner.describe_case()
        if isinstance(case, WorkerLost):
            raise BenchError(f"the search cannot start: {case.detail}")
        checked = f"outputs checked to {check.tolerance:g}" if check else "outputs not checked"
        found = Tuning(
            card=kind_of(device),
            kernel=store.name_of(make_kernel),
            problem=f"{case} {key}".strip(),
            method=f"{load} load, {cache} L2, {checked}{', spills allowed' * allow_spills}",
        )
        checks = (check.expected, check.outputs) if check else ()
        path = store.path_for(found, (make_kernel, input_factory, call, *checks))

        @functools.cache
        def built(name: str) -> tuple[Artifact, str]:
            return build_config(make_kernel, configs.configs[name], device.arch)

        if not again and (kept := store.recall(path)):
            # The files' text does not cover what they import; the code does.
            known = within(kept, configs)
            best = known.ranked()[:1]
            if not best or built(best[0].config)[1] == best[0].code:
                found = kept
                for trial in known.trials.values():
                    if not (best and store.is_settled(trial, timeout_s, build_timeout_s)):
                        del found.trials[trial.config]
        builder = Builder(make_kernel, device.arch, allow_spills, current_settings())
        jobs = jobs or host.cpu_count()
        with Search(host, configs, builder, jobs, build_timeout_s, progress) as search:
            search.time_with(runners, timeout_s, found, path)
            search.run([name for name in configs.configs if name not in found.trials])
            search.decide()
    own = within(found, configs)
    if not own.ranked():
        raise BenchError(f"no config could be timed:\n{own}")
    best_trial = own.ranked()[0]
    if built(best_trial.config)[1] != best_trial.code:
        raise BenchError(
            f"{best_trial.label} builds to other code here than in the worker that checked it. A "
            "worker imports modules anew, so reload one that you edited, and put settings "
            "into configs. On a cluster, all nodes need the same sources and CUDA compiler"
        )
    time_us = own.final_us.get(best_trial.config, best_trial.time_us) or 0.0
    return Tuned(
        configs.configs[best_trial.config], built(best_trial.config)[0], time_us, own, search.path
    )


def screen(
    make_kernel: Callable[..., Any],
    space: Configs,
    arch: str | None = None,
    *,
    jobs: int | None = None,
    build_timeout_s: float = 600,
    progress: bool = True,
    cluster: str | None = None,
) -> list[Trial]:
    """Build configs in parallel, and mark those that fail, spill or do not fit. Needs no GPU.

    Args:
        make_kernel, space, jobs, build_timeout_s, progress, cluster: As for `autotune`.
        arch: As for `build`.

    Returns:
        A trial for each config, in order.

    Raises:
        BenchError: An argument is wrong.
    """
    _require_seconds(build_timeout_s=build_timeout_s)
    _require_callable(make_kernel=make_kernel)
    configs, arch = Space(space), default_arch() if arch is None else arch
    capability(arch)
    require_number("jobs", jobs, 1, numbers.Integral)
    builder = Builder(make_kernel, arch, False, current_settings())
    with host_at(cluster) as host:
        jobs = jobs or host.cpu_count()
        with Search(host, configs, builder, jobs, build_timeout_s, progress) as search:
            try:
                search.run(list(configs.configs))
            except NoWorkerError as error:  # what has finished is kept nowhere else
                for name in configs.configs.keys() - search.found.trials.keys():
                    search.found.trials[name] = Trial(
                        name, configs.label(name), "failed", str(error)
                    )
    return [search.found.trials[name] for name in configs.configs]


def _require_seconds(**limits_s: Any) -> None:
    for name, limit_s in limits_s.items():
        if not isinstance(limit_s, numbers.Real) or not limit_s > 0:  # type: ignore[operator]
            raise BenchError(f"{name} must be a positive number, not {limit_s!r}")


def _require_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise BenchError(f"{name} must be a function, not {type(function).__name__}")
