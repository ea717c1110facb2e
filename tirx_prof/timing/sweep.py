"""Several workloads in a row, with nothing lost if one fails or the user interrupts."""

import contextlib
import numbers
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tirx_prof.codegen.artifact import Artifact
from tirx_prof.support import text
from tirx_prof.support.errors import BenchError, DataWarning, Error
from tirx_prof.timing.check import Check
from tirx_prof.timing.environment import describe_environment, measure_ceilings
from tirx_prof.timing.inputs import InputFactory
from tirx_prof.timing.protocol import require_number
from tirx_prof.timing.report import Entry, Report, require_distinct
from tirx_prof.timing.runner import bench
from tirx_prof.timing.selection import bench_impls_mode
from tirx_prof.workers.cluster import Cluster
from tirx_prof.workers.packing import pack
from tirx_prof.workers.pool import NoWorkerError, Pool, answers
from tirx_prof.workers.process import START_S, WorkerLost, first_line


@dataclass(frozen=True)
class Workload:
    """The arguments of one `bench` call, with the work and the least memory traffic of a call.

    `build` makes the build of our GEMM or attention that `funcs` will call, such as
    `partial(gemm.build_kernel, config)`. A cluster runs it on a CPU, so that no GPU waits for it.
    """

    name: str
    funcs: Mapping[str, Callable[[Any], Any]]
    input_factory: InputFactory
    references: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    check: Check | None = None
    flops: int | None = None
    bytes: int | None = None
    build: Callable[[], Artifact] | None = None


def sweep(
    workloads: Sequence[Workload],
    *,
    save: Callable[[Report], None] | None = None,
    cluster: str | None = None,
    gpu: str | None = None,
    timeout_s: float = 600,
    **options: Any,
) -> Report:
    """Benchmark each workload, and show progress on stderr.

    A workload that fails is noted in `failures`. Ctrl-C, or a cluster that has lost all its GPUs,
    ends the sweep and leaves it incomplete.

    Args:
        workloads: What to measure; their names must differ.
        save: Is given the report after each workload.
        cluster: The address of a Ray cluster, "HOST:PORT" or "auto". Each workload then runs whole
            on one of its GPUs.
        gpu: A part of the name of the kind of GPU to use, if the cluster has several.
        timeout_s: On a cluster, the limit for one workload, and for its build.
        options: Those of `bench`.

    Returns:
        The results, with the GPU's ceilings and the software's versions.

    Raises:
        BenchError: Two workloads have one name, or the cluster cannot serve.
        DeviceError: There is no GPU.
    """
    require_distinct([workload.name for workload in workloads], "the sweep")
    if cluster is None and gpu is not None:
        raise BenchError("gpu chooses among a cluster's GPUs; here, use torch.cuda.set_device")
    require_number("timeout_s", timeout_s, 1, numbers.Real)
    with contextlib.ExitStack() as stack:
        site: _Here | _OnCluster = _Here()
        if cluster is not None:
            site = _OnCluster(stack.enter_context(Cluster(cluster)), gpu, timeout_s)
        report = Report(site.environment(), complete=False)
        places = {workload.name: index for index, workload in enumerate(workloads)}
        try:
            report.ceilings = site.ceilings()
            for done, (name, outcome) in enumerate(site.outcomes(workloads, options), 1):
                if isinstance(outcome, Entry):
                    report.entries.append(outcome)
                    report.entries.sort(key=lambda entry: places[entry.name])
                else:
                    report.failures[name] = outcome
                report.complete = done == len(workloads)
                if save:
                    save(report)
        except (KeyboardInterrupt, NoWorkerError) as error:
            done, cause = len(report.entries), f": {error}" * isinstance(error, NoWorkerError)
            print(f"interrupted after {done} of {len(workloads)} workloads{cause}", file=sys.stderr)
    return report


class _Here:
    """Measures in this process. It is also the service of a cluster's workers."""

    def start(self) -> None:
        """Do nothing; a worker needs no preparation."""

    def environment(self) -> dict[str, Any]:
        return describe_environment()

    def ceilings(self) -> dict[str, float]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)  # says nothing of the workloads
            return measure_ceilings()

    def outcomes(
        self, workloads: Sequence[Workload], options: Mapping[str, Any]
    ) -> Iterator[tuple[str, Entry | str]]:
        started = time.perf_counter()
        for index, workload in enumerate(workloads):
            _say(workload.name, index + 1, index, len(workloads), started)
            yield workload.name, _measure(workload, options)

    def build(self, build: Callable[[], Artifact]) -> bytes | str:
        """The pickled build, or why there is none."""
        try:
            return pickle.dumps(build())
        except Error as error:
            return first_line(error)

    def measure(
        self, workload: Workload, options: Mapping[str, Any], build: bytes | None
    ) -> Entry | str:
        """A workload's entry, with the build that another worker made for it."""
        if build is not None:
            from tirx_prof.kernels.builds import adopt

            adopt([pickle.loads(build)])
        outcome = _measure(workload, options)
        torch.cuda.synchronize()  # raises if a kernel has crashed, so that a new process goes on
        return outcome


class _OnCluster:
    """Has a cluster's CPUs build, and its GPUs of one kind measure."""

    def __init__(self, cluster: Cluster, gpu: str | None, timeout_s: float) -> None:
        self._cluster, self._timeout_s, self._service = cluster, timeout_s, pack(_Here(), "a sweep")
        cluster.reserve_gpus(gpu)
        self._runners = cluster.runners(self._service)

    def environment(self) -> Any:
        return self._ask("environment")

    def ceilings(self) -> Any:
        return self._ask("ceilings")

    def outcomes(
        self, workloads: Sequence[Workload], options: Mapping[str, Any]
    ) -> Iterator[tuple[str, Entry | str]]:
        started = time.perf_counter()
        options = {**options, "impls": bench_impls_mode(options.get("impls"))}  # ours, not a node's
        for done, (name, outcome) in enumerate(self._finished(workloads, options), 1):
            _say(name, done, done, len(workloads), started)
            for note in outcome.result["warnings"] if isinstance(outcome, Entry) else ():
                warnings.warn(note, DataWarning, stacklevel=3)
            is_lost = isinstance(outcome, WorkerLost)
            yield name, f"{outcome.status}: {outcome.detail}" if is_lost else outcome

    def _finished(
        self, workloads: Sequence[Workload], options: Mapping[str, Any]
    ) -> Iterator[tuple[str, Any]]:
        def measure(workload: Workload, build: bytes | None) -> None:
            self._runners.submit(workload, self._timeout_s, "measure", workload, options, build)

        by_build: dict[bytes, list[Workload]] = {}
        for workload in workloads:
            pack(workload, f"the workload {workload.name!r}")  # to fail before any work is done
            if workload.build is None:
                measure(workload, None)
            else:
                by_build.setdefault(pack(workload.build, "a build"), []).append(workload)
        pools: list[Pool] = [self._runners]
        if by_build:
            pools.append(self._cluster.builders(self._service, len(by_build)))
            for sharers in by_build.values():
                pools[1].submit(sharers, self._timeout_s, "build", sharers[0].build)
        for pool, subject, answer in answers(pools):
            if pool is self._runners:
                yield subject.name, answer
                continue
            for workload in subject:
                if isinstance(answer, bytes):
                    measure(workload, answer)
                else:
                    yield workload.name, answer

    def _ask(self, method: str) -> Any:
        answer = self._runners.call(START_S, method)
        if isinstance(answer, WorkerLost):
            raise BenchError(f"the sweep cannot start: {answer.detail}")
        return answer


def _say(name: str, number: int, done: int, count: int, started: float) -> None:
    if count > 1:
        left_s = (time.perf_counter() - started) / max(done, 1) * (count - done)
        estimate = f", about {left_s:.0f} s left" if 0 < done < count else ""
        print(text.printable(f"[{number}/{count}] {name}{estimate}"), file=sys.stderr)


def _measure(workload: Workload, options: Mapping[str, Any]) -> Entry | str:
    """A workload's entry, or why it has none."""
    torch.manual_seed(0)
    try:
        result = bench(
            workload.funcs,
            workload.input_factory,
            references=workload.references,
            check=workload.check,
            **options,
        )
    except (Error, RuntimeError) as error:  # torch's own, such as running out of memory
        return str(error).strip().partition("\n")[0]
    return Entry(workload.name, result, workload.flops, workload.bytes)
