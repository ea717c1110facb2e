"""The page's sections for one kernel, each from the trace of that kernel's own build."""

import functools
import math
from collections.abc import Iterator, Sequence

from tirx_prof.analysis.diagnosis import LEAST_SHARE
from tirx_prof.analysis.launch import LaunchView
from tirx_prof.analysis.summary import summarize
from tirx_prof.analysis.verdict import Verdict
from tirx_prof.capture.counters import Counters, Metric
from tirx_prof.capture.events import Events
from tirx_prof.capture.model import label_of
from tirx_prof.capture.part import Part
from tirx_prof.report import phrases
from tirx_prof.report.digest import Examined, KernelRow, Lead
from tirx_prof.report.kernel_details import counters_of, resources
from tirx_prof.report.page.findings import finding, other_shares
from tirx_prof.report.page.occupancy import occupancy
from tirx_prof.report.page.packing import Data, encode, fit, left_out, remarks
from tirx_prof.report.page.roles import Role, list_roles, rank_regions, time_per_role
from tirx_prof.report.page.source import listing
from tirx_prof.report.page.source_files import SourceFiles
from tirx_prof.report.page.timeline import Timelines
from tirx_prof.support import text

_COUNTER_BYTES, _FINDING_BYTES = 100_000, 150_000


def heading(row: KernelRow, examined: Examined | None, notes: list[str]) -> Data:
    """A kernel's name, times and verdict. Its `details` are None until they are filled in."""
    rank = examined.launch.rank if examined else None
    time = row.times.by_rank.get(rank, row.time)
    name = examined.name if examined and examined.name != time.name else row.short_name
    facts = [
        phrases.counted(time.launches, "launch", "launches"),
        text.duration(time.mean_ns)
        + " on average" * (time.launches > 1)
        + " with probes" * time.with_probes,
        *([f"grid {time.grid}"] if time.grid else []),
    ]
    folds = [it.by_rank[rank] for it in row.examined if rank in it.by_rank]
    if len(folds) > 1:
        number = next(at for at, it in enumerate(folds, 1) if it is examined)
        facts.append(f"examined launch {number} of {len(folds)}")
    if apart := phrases.outliers(row):
        notes = [*notes, f"Outliers: {apart}"]
    if examined:
        missing = f"Left out of this page; --kernel '{time.name}' makes one that has it."
    elif row.not_examined:
        missing = f"Not examined: {row.not_examined}"
    else:
        missing = "Copies and memsets are only timed."
    return {
        "name": label_of(name, 0, rank),
        "full_name": time.name if time.name != row.short_name else None,
        "facts": facts,
        "verdict": _verdict(examined.diagnosis.verdict if examined else None),
        "notes": notes,
        "missing": missing,
        "details": None,
    }


def _verdict(verdict: Verdict | None) -> Data | None:
    if verdict is None:
        return None
    loads = sorted(verdict.loads.items(), key=lambda it: -it[1])
    return {"text": str(verdict), "loads": [(unit, it, f"{it:.0%}") for unit, it in loads]}


class _Build:
    """What the kernels of one trace share: its roles, its regions' colours, and its arrows."""

    def __init__(self, part: Part) -> None:
        self.part, trace = part, part.trace
        self.roles: list[Role] = []
        if len(trace.lanes):
            self.roles = list_roles(summarize(trace, part.events), part.events)
        self.colours = rank_regions(trace, self.roles)

    @functools.cached_property
    def timelines(self) -> Timelines:
        return Timelines(self.part.trace, self.part.pairing, self.part.events, self.colours)


class KernelPages:
    """Fills in the sections of examined kernels. Their timelines come last, in the room left."""

    def __init__(self) -> None:
        self.files = SourceFiles()
        self._build_of = functools.cache(_Build)
        self._timed: list[tuple[Data, _Build, LaunchView]] = []

    def fill(self, kernels: Sequence[tuple[Data, Examined]], budget_bytes: int) -> None:
        """Give `details` to as many of these headings as fit."""
        for kernel, examined in kernels:
            build, trace, view = self._build_of(examined.part), examined.part.trace, None
            if (trace.lanes.launch == examined.index).any():
                view = LaunchView(trace, Events.of(0), examined.index)
            details = _details(examined, build, view)
            budget_bytes -= len(encode(details))
            if budget_bytes < 0:
                return
            self.files.add(examined, details["listing"])
            kernel |= {"details": details, "missing": None}
            if view and view.is_timeline:
                self._timed.append((details, build, view))

    def add_timelines(self, wanted: Sequence[range] | None, budget_bytes: int) -> None:
        """Share the budget among the timelines of the kernels that were filled in."""
        for done, (details, build, view) in enumerate(self._timed):
            own_bytes = budget_bytes // (len(self._timed) - done)
            details["timeline"] = build.timelines.of(view, wanted, own_bytes)
            budget_bytes -= len(encode(details["timeline"]))


def _details(examined: Examined, build: _Build, view: LaunchView | None) -> Data:
    diagnosis, counters = examined.diagnosis, counters_of(examined)
    roles = [it for it in build.roles if it.kernel == examined.launch.label]
    lines = listing(examined, roles)
    found = (
        finding(Lead(it, examined)) | {"shares": other_shares(it, lines)}
        for it in diagnosis.findings
    )
    findings = fit(found, _FINDING_BYTES)
    return {
        "facts": list(_facts(examined, view)),
        "findings": findings,
        "nothing_found": f"Nothing was found that costs {LEAST_SHARE:.0%} or more.",
        "remarks": [
            *remarks([*map(str, diagnosis.dependencies), *diagnosis.notes], "remarks"),
            *left_out(len(findings), len(diagnosis.findings), "findings, the smallest"),
        ],
        "not_judged": remarks(list(diagnosis.not_judged), "remarks"),
        "timeline": None,
        "occupancy": view and occupancy(view),
        "tracks": _tracks(examined),
        "roles": view and time_per_role(roles, build.colours),
        "listing": lines,
        "counters": None if counters is None else _counters(counters),
        "probes": remarks(_probes(examined) if view else [], "remarks on the probes"),
    }


def _facts(examined: Examined, view: LaunchView | None) -> Iterator[str]:
    trace, examination = examined.part.trace, examined.part.trace.examination
    if examination:
        yield f"{resources(examination)}."
    if examination and examination.time_ns is not None:
        yield f"Replayed alone with a cold L2, it takes {text.duration(examination.time_ns)}."
    if trace.slowdown:
        yield f"Without probes, the call takes {text.duration(1e3 * trace.slowdown.plain_us)}."
    if view is None:
        yield "It has no probes, so there is no timeline, SM occupancy or time per role."
        return
    recorded = [phrases.counted(len(view.lanes), "lane")]
    if view.is_timeline:
        recorded.append(phrases.counted(int(trace.lanes.records[view.lanes].sum()), "record"))
    if not trace.has_cycles:
        recorded.append(f"a raw buffer in the {trace.layout} layout")
    yield (
        f"With probes, its recorded lanes span {text.duration(view.span_ns)} "
        f"({', '.join(recorded)})."
    )
    if not view.is_timeline:
        yield 'Summary mode has no timeline; profile with mode="trace".'
    if (count := sum(it.label == examined.launch.label for it in trace.launches)) > 1:
        yield (
            f"Findings, timeline and occupancy are of 1 of the {count:,} launches with probes. "
            "Time per role and the source's margin add up all of them."
        )


def _tracks(examined: Examined) -> Data | None:
    examination = examined.part.trace.examination
    if not (examination and (tracks := examination.tracks)):
        return None
    units = [
        {"name": name, "percents": percents, "mean": f"{tracks.mean(name):.0f}%"}
        for name, percents in tracks.percents.items()
    ]
    return {"edges_ns": tracks.edges_ns, "units": units}


def _probes(examined: Examined) -> list[str]:
    trace, overhead = examined.part.trace, examined.launch.disturbance
    slowdown = examined.launch.slowdown or trace.slowdown
    return [
        *([f"Slowdown: {slowdown}"] if slowdown else []),
        *([str(overhead)] if overhead else []),
        *(str(place) for place in trace.places if place.skipped),
    ]


def _counters(counters: Counters) -> Data:
    metrics = fit(((it.label or it.unit, it.name) for it in counters.metrics), _COUNTER_BYTES)
    columns = (
        {
            "name": it.label,
            "values": [_show(m, it.values.get(m.name)) for m in counters.metrics[: len(metrics)]],
        }
        for it in counters
    )
    ranges = fit(columns, _COUNTER_BYTES)
    return {
        "method": f"From separate runs of the build without probes; {counters.method()}.",
        "metrics": metrics,
        "ranges": ranges,
        "notes": [
            *left_out(len(metrics), len(counters.metrics), "metrics"),
            *left_out(len(ranges), len(counters), "ranges"),
            *([f"{counters.dropped:,} range(s) were dropped."] if counters.dropped else []),
        ],
    }


def _show(metric: Metric, value: float | None) -> str:
    return metric.show(value if value is not None and math.isfinite(value) else None)
