"""A ranked list of what costs a capture's kernels time."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tirx_prof.analysis import gains, rules
from tirx_prof.analysis.agreement import compare_waits, describe_agreement
from tirx_prof.analysis.evidence import Evidence
from tirx_prof.analysis.finding import Finding
from tirx_prof.analysis.launch import LaunchView, least, most
from tirx_prof.analysis.program import KernelTime, kernel_times
from tirx_prof.analysis.rules import (
    host,
    overlap,
    schedule,
    tcgen05,
    waiting,
)
from tirx_prof.analysis.verdict import Verdict, bound_by_launch, shortest_ns
from tirx_prof.capture.arrows import match_arrivals
from tirx_prof.capture.examination import Examination
from tirx_prof.capture.model import Trace
from tirx_prof.capture.part import Part
from tirx_prof.capture.places import SiteKind, Work
from tirx_prof.capture.recording import Recording
from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.support import text
from tirx_prof.support.frames import Frame

_MOST_EXPERIMENTS = 6
_LONG_WAIT = 0.25  # of a launch, for its slowest block
LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Dependency:
    """The share of a role's time that it is blocked until another role arrives."""

    role: str
    waits_on: str
    share: float
    is_healthy: bool  # a producer whose pipeline is full

    def __str__(self) -> str:
        verdict = ", as it should: its pipeline is full" if self.is_healthy else ""
        return (
            f"{self.role} is blocked on {self.waits_on} for {self.share:.0%} of its time{verdict}"
        )


@dataclass(frozen=True)
class KernelDiagnosis:
    """The findings for a kernel's examined launch, or else for its median one by duration.

    Attributes:
        launch: The launch's index among those of all the capture's traces.
        span_ns: Its time without probes, unless `with_probes`; 0 from `check`.
        notes: Remarks on how to read the findings.
        part: The index of its trace.
        time: The kernel's row in the program's table, if a program was recorded.
        verdict: What bounds it; None without counters.
        not_judged: What could not be found out, each with the reason.
    """

    kernel: str
    launch: int
    span_ns: int
    findings: tuple[Finding, ...]
    dependencies: tuple[Dependency, ...]
    notes: tuple[str, ...]
    part: int = 0
    time: KernelTime | None = None
    verdict: Verdict | None = None
    not_judged: tuple[str, ...] = ()
    with_probes: bool = False

    def __str__(self) -> str:
        time = f", {text.duration(self.span_ns)}" + " with probes" * self.with_probes
        lines = [text.printable(self.kernel + time * bool(self.span_ns))]
        lines += [str(self.verdict)] if self.verdict else []
        lines += [f"{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        if not self.findings:
            least = f" that costs {LEAST_SHARE:.0%} or more" * bool(self.span_ns)
            lines.append(f"Nothing was found{least}.")
        unjudged = (f"not judged: {it}" for it in self.not_judged)
        remarks = (*map(str, self.dependencies), *self.notes, *unjudged)
        return "\n".join([*lines, *(text.printable(f"- {remark}") for remark in remarks)])


@dataclass(frozen=True)
class Diagnosis:
    """A sequence of all kernels' findings, the largest gain first. Prints kernel by kernel.

    `program` are the findings about the host, which belong to no kernel.
    """

    kernels: tuple[KernelDiagnosis, ...]
    program: tuple[Finding, ...] = ()

    @property
    def findings(self) -> list[Finding]:
        """The findings of the program and of all kernels, the largest gain first."""
        found = (*self.program, *(it for kernel in self.kernels for it in kernel.findings))
        return sorted(found, key=lambda it: -(it.program_gain_ns or it.gain_ns))

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, rank: int) -> Finding:
        return self.findings[rank]

    def to_dict(self) -> dict[str, Any]:
        """The whole diagnosis as dicts and lists that JSON can hold."""
        return dict(json.loads(json.dumps(dataclasses.asdict(self))))

    def __str__(self) -> str:
        own = (f"{text.printable(it.kernel)}: {it}" for it in self.program)
        return "\n\n".join([*map(str, self.kernels), *own])


def diagnose(recording: Recording, parts: Sequence[Part]) -> Diagnosis:
    """Apply all rules to one launch of each kernel, and to the program; the longest comes first.

    Launches with another grid, or with far more work, are diagnosed separately.
    """
    program, kernels, first_launch = recording.program, [], 0
    times = {(it.id, it.rank, it.grid): it for it in kernel_times(recording)} if program else {}
    for number, part in enumerate(parts):
        for kernel in _diagnose_part(part):
            launch, time = part.trace.launches[kernel.launch], None
            if program and launch.row is not None:
                grid = str(program.shapes[program.launches.shape[launch.row]])
                time = times.get((launch.kernel_id, launch.rank, grid))
            placed = dataclasses.replace(kernel, launch=first_launch + kernel.launch, part=number)
            kernels.append(_in_program(placed, time, part.trace.examination) if time else placed)
        first_launch += len(part.trace.launches)
    kernels.sort(key=lambda it: -(it.time.total_ns if it.time else it.span_ns))
    return Diagnosis(tuple(kernels), tuple(host.find(program)) if program else ())


def _in_program(
    kernel: KernelDiagnosis, time: KernelTime, examination: Examination | None
) -> KernelDiagnosis:
    """With what each finding would save the program, whose launches may find their data in L2."""
    ceilings = examination.ceilings if examination else None
    most_ns = time.total_ns - time.launches * shortest_ns(ceilings)
    if ceilings and most_ns <= 0:
        loads = kernel.verdict.loads if kernel.verdict else {}
        verdict = bound_by_launch(time.total_ns / time.launches, ceilings, loads)
        note = "the verdict is on its launches in the program; the time above is with a cold L2"
        return dataclasses.replace(
            kernel, time=time, verdict=verdict, findings=(), notes=(*kernel.notes, note)
        )
    findings = (
        dataclasses.replace(it, program_gain_ns=min(it.share * time.total_ns, most_ns))
        for it in kernel.findings
    )
    return dataclasses.replace(kernel, time=time, findings=tuple(findings))


def wanted_experiments(trace: Trace) -> list[tuple[str, tuple[Frame, ...]]]:
    """The kind and line of each experiment that an examined launch's leading findings ask for."""
    found = [it for evidence, own in _examine_part(Part(trace)) for it in _suspects(evidence, own)]
    wanted = [
        gains.experiment_for(it)
        for it in sorted(found, key=lambda it: -it.share)
        if it.kind in gains.WASTE or (it.kind in gains.OF_PIPELINES and it.share >= LEAST_SHARE)
    ]
    return list(dict.fromkeys(wanted))[:_MOST_EXPERIMENTS]


@dataclass(frozen=True)
class _Choice:
    """The launch that stands for `among` like ones, with its timeline's wakeups if it has one."""

    index: int
    among: int = 1
    wakeups: waiting.Wakeups | None = None
    is_unclear: bool = False  # whether the trace's counters and samples may be another launch's


def _diagnose_part(part: Part) -> Iterator[KernelDiagnosis]:
    for evidence, choice in _examine_part(part):
        view, examination = evidence.view, evidence.examination
        found = _explained([gains.weigh(evidence, it) for it in _suspects(evidence, choice)])
        wakeups = None if view and view.has_losses else choice.wakeups
        yield KernelDiagnosis(
            evidence.launch.label,
            choice.index,
            round(evidence.time_ns),
            tuple(it for it in found if it.share >= LEAST_SHARE),
            tuple(_dependencies(view, wakeups, found)) if view and wakeups else (),
            tuple(_notes(view, choice)) if view else (),
            verdict=evidence.verdict,
            not_judged=examination.not_judged if examination else (),
            with_probes=evidence.with_probes,
        )


def _examine_part(part: Part) -> Iterator[tuple[Evidence, _Choice]]:
    """The evidence of one launch from each group of like ones."""
    trace, lanes = part.trace, part.trace.lanes
    if not len(lanes):
        if trace.examination:
            yield Evidence(trace.launches[0], trace.examination, trace), _Choice(0)
        return
    recorded, index = np.unique(lanes.launch, return_inverse=True)
    spans_ns = most(index, lanes.end_ns) - least(index, lanes.start_ns)
    passes = np.bincount(lanes.launch, lanes.records + lanes.lost)
    passes += np.bincount(lanes.launch[trace.sums.lane], trace.sums.count, len(passes))
    alike = collections.defaultdict(list)
    for launch in recorded[np.argsort(spans_ns, kind="stable")].tolist():
        it = trace.launches[launch]
        alike[it.label, it.blocks, it.disturbance, int(passes[launch]).bit_length()].append(launch)
    variants = collections.Counter(trace.launches[it[0]].kernel for it in alike.values())
    has_readings = trace.counters is not None or trace.samples is not None
    arrows = match_arrivals(trace, part.pairing)
    for launches in alike.values():
        examination = trace.examination if 0 in launches else None
        launch = 0 if examination else launches[(len(launches) - 1) // 2]
        # Outside a session, counters and samples know a kernel by its name alone.
        is_unclear = (
            has_readings and variants[trace.launches[launch].kernel] > 1 and not examination
        )
        view = LaunchView(trace, part.events, launch)
        wakeups = waiting.Wakeups.of(view, part.pairing, arrows)
        yield (
            Evidence(view.launch, examination, None if is_unclear else trace, view),
            _Choice(launch, 1 if examination else len(launches), wakeups, is_unclear),
        )


def _suspects(evidence: Evidence, choice: _Choice | None = None) -> list[Finding]:
    """What all the rules find, with gains that are not yet weighed."""
    found = rules.find(evidence)
    if (view := evidence.view) and choice and choice.wakeups:
        of_blocks = list(schedule.find(view))
        # While one block runs on alone, all units idle, whatever the grid and the loads are like.
        if any(it.kind == "slow-block" and it.share >= _LONG_WAIT for it in of_blocks):
            found = [
                it for it in found if it.kind not in ("tail", "low-occupancy", "narrow-access")
            ]
        has_too_few_blocks = any(it.kind == "tail" for it in found)
        found += [it for it in of_blocks if it.kind != "tail" or not has_too_few_blocks]
        if not view.has_losses:
            found += [*waiting.find(view, choice.wakeups), *overlap.find(view)]
            found += tcgen05.find(view, choice.wakeups)
    return found


def _explained(findings: list[Finding]) -> list[Finding]:
    """The findings by gain, without the symptoms of a wasteful line.

    Waste fills one queue and idles all else, which looks like latency, waiting and imbalance.
    """
    waste = max((it.share for it in findings if it.kind in gains.WASTE), default=0)
    causes = (it for it in findings if it.kind in gains.WASTE or it.share > 2 * waste)
    return sorted(causes, key=lambda it: -it.share)


def _dependencies(
    view: LaunchView, wakeups: waiting.Wakeups, findings: list[Finding]
) -> Iterator[Dependency]:
    if not len(wakeups.lane):
        return
    roles = np.array([view.trace.role_name(lane) for lane in view.lanes.tolist()], object)
    names, role = np.unique(roles, return_inverse=True)
    if len(names) < 2:
        return
    waited_ns = np.zeros((len(names), len(names)))
    np.add.at(waited_ns, (role[wakeups.lane], role[wakeups.source_lane]), wakeups.blocked_ns)
    is_fed = not any(it.kind == "starved" and it.share >= 0.1 for it in findings)
    # Around busy tensor cores, every role waits.
    has_issuer = bool(view.does(Work.ISSUES).any())
    tensor_cores_run = has_issuer and tcgen05.are_busy(view)
    for waiter, other in zip(*np.nonzero(waited_ns), strict=True):
        own = role == waiter
        if (share := float(waited_ns[waiter, other] / view.lane_time_ns(own))) >= LEAST_SHARE:
            feeds = bool((view.does(Work.LOADS) & ~view.workers)[own].all())
            is_healthy = tensor_cores_run if has_issuer else feeds and is_fed
            yield Dependency(str(names[waiter]), str(names[other]), share, is_healthy)


def _notes(view: LaunchView, choice: _Choice) -> Iterator[str]:
    if choice.among > 1:
        yield f"this is the middle one of {choice.among} launches by length"
    if choice.is_unclear:
        yield "counters and samples are not used, as launches that differ have this name"
    if view.launch.slowdown:
        yield f"the probes' overhead in its replay: {view.launch.slowdown}"
    if choice.index == 0 and (examination := view.trace.examination):
        yield from describe_agreement(compare_waits(view, examination.sampled_waits))
    if (it := view.launch.disturbance) and it.method:
        yield f"{it.method}; --max-overhead sets the limit"
    if (it := view.launch.disturbance) and it.plain.spill_bytes:
        yield f"the kernel spills {it.plain.spill_bytes} bytes of registers even without probes"
    first_warps = [it.thread % WARPGROUP_THREADS < WARP_THREADS for it in view.launch.groups]
    waiters = view.group[view.lane[view.rows_of([SiteKind.WGMMA])]]
    if first_warps and len(waiters) and np.array(first_warps)[waiters].all():
        yield "only each warpgroup's first warp is recorded, which waits for a wgmma at its issue"
    if not view.is_whole:
        yield f"{len(view.blocks)} of {view.launch.blocks} blocks: their balance is not judged"
    if view.has_losses:
        yield "records were lost, so waits are not judged"
    elif not any(place.automatic for place in view.trace.places):
        yield "with auto=True, every wait is judged"
    elif view.does(Work.ISSUES).any():
        yield tcgen05.note(view)
    elif not view.is_timeline:
        yield 'a prologue counts as waiting for data, and epilogues are not judged: mode="trace"'
