"""Time for each role and region."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tirx_prof.capture.events import Events
from tirx_prof.capture.model import Array, Launch, Trace
from tirx_prof.capture.pairing import stable_order
from tirx_prof.support import text
from tirx_prof.support.files import StrPath, also_written


@dataclass(frozen=True)
class Row:
    """One region in all the lanes of one role. None is what this kind of capture cannot tell."""

    kernel: str
    role: str
    region: str
    lanes: int
    count: int
    total_ns: float
    self_ns: float | None
    mean_ns: float
    p50_ns: float | None
    p99_ns: float | None
    share: float | None  # of the time for which the role's lanes were recorded
    total_cycles: int | None
    mean_cycles: float | None


@dataclass(frozen=True)
class Summary:
    """A capture's time as rows: by role, the longest region first. Prints as a table."""

    rows: tuple[Row, ...]
    trace: Trace = dataclasses.field(repr=False, compare=False)
    warnings: tuple[str, ...] = ()
    kernel: str | None = None  # the label of the one kernel to which the rows were narrowed

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def row(self, region: str, role: str | None = None) -> Row:
        """The one row of a region; `role` chooses if several have it."""
        found = [row for row in self if row.region == region and role in (None, row.role)]
        if len(found) != 1:
            raise KeyError(f"{len(found)} rows have region {region!r} and role {role!r}")
        return found[0]

    def to_dict(self) -> dict[str, Any]:
        """The rows and the capture's other facts, as dicts and lists that JSON can hold."""
        trace = self.trace
        return {
            "device": trace.device,
            "mode": trace.mode,
            "layout": trace.layout,
            "span_ns": int(trace.lanes.end_ns.max(initial=0)),
            "lanes": len(trace.lanes),
            "records": len(trace.records),
            "lost": int(trace.lanes.lost.sum()),
            "launches": [dataclasses.asdict(launch) for launch in trace.launches],
            "slowdown": dataclasses.asdict(trace.slowdown) if trace.slowdown else None,
            "warnings": list(self.warnings),
            "counters": trace.counters.to_dict() if trace.counters is not None else None,
            "samples": trace.samples.to_dict() if trace.samples is not None else None,
            "rows": [dataclasses.asdict(row) for row in self],
        }

    def to_csv(self, path: StrPath | None = None) -> str:
        """The rows as CSV, which is also written to `path` if there is one."""
        columns = [field.name for field in dataclasses.fields(Row)]
        return also_written(text.csv_text(columns, map(dataclasses.asdict, self)), path)

    def __str__(self) -> str:
        trace = self.trace
        warnings = [text.printable(f"warning: {warning}") for warning in self.warnings]
        if not len(trace.lanes):
            return "\n".join(["No launch has probes, so there are no regions.", *warnings])
        probed = [trace.launches[it] for it in np.unique(trace.lanes.launch)]
        probed = [it for it in probed if self.kernel in (None, it.label)]
        kernels = dict.fromkeys(launch.label for launch in probed)
        title = f"{', '.join(kernels)}{f' on {trace.device}' if trace.device else ''}: "
        title += ", ".join(self._extent(probed))
        header = ["kernel", "role", "region", "count", "total", "self", "mean", "p50", "p99"]
        cells = [[*header, "mean cycles", "share"], *map(_cells, self)]
        skipped = len(kernels) == 1
        header, *rows = (row[skipped:] for row in cells)
        notes = [f"probes in {it.kernel}: {it.disturbance}" for it in probed if it.disturbance]
        notes += [f"slowdown of {it.kernel}: {it.slowdown}" for it in probed if it.slowdown]
        notes += [str(place) for place in trace.places if place.skipped]
        notes += [f"slowdown: {trace.slowdown}"] if trace.slowdown else []
        table = text.table(header, rows, left=3 - skipped)
        lines = map(text.printable, dict.fromkeys(notes))
        return "\n".join([text.printable(title), table, *lines, *warnings])

    def of_kernel(self, label: str) -> "Summary":
        """The rows of the kernel with this label alone."""
        rows = tuple(row for row in self if row.kernel == label)
        return dataclasses.replace(self, rows=rows, kernel=label)

    def _extent(self, launches: Sequence[Launch]) -> Iterator[str]:
        trace, labels = self.trace, {it.label for it in launches}
        own = np.array([it.label in labels for it in trace.launches])[trace.lanes.launch]
        if any(it.row is not None for it in launches):
            yield "a replay with probes" if len(launches) == 1 else "replays with probes"
        else:
            start_ns = trace.lanes.start_ns[own].min() if self.kernel else 0
            yield f"{text.duration(int(trace.lanes.end_ns[own].max() - start_ns))} with probes"
        yield f"{own.sum()} lanes"
        yield (
            f"{trace.lanes.records[own].sum()} records" if trace.mode == "trace" else "summary mode"
        )


def summarize(trace: Trace, events: Events, warnings: Sequence[str] = ()) -> Summary:
    """Add up the events of a trace, and the sums of its launches in summary mode."""
    roles = _Roles(trace)
    found = list(_from_events(trace, events, roles)) if trace.mode == "trace" else []
    found += _from_sums(trace, roles) if len(trace.sums) else ()
    ordered = sorted(found, key=lambda item: (item[0], -item[1].total_ns))
    return Summary(tuple(row for _, row in ordered), trace, tuple(warnings))


def label_lanes(trace: Trace) -> tuple[list[tuple[str, str]], Array]:
    """The distinct (kernel, role) pairs in order of appearance, and each lane's index in them."""
    lanes = trace.lanes
    kind = np.where(lanes.role >= 0, lanes.role, len(trace.roles) + lanes.group)
    keys = lanes.launch * (int(kind.max(initial=0)) + 1) + kind
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    labels = [(trace.launches[lanes.launch[lane]].label, trace.role_name(lane)) for lane in first]
    distinct = list(dict.fromkeys(labels[index] for index in np.argsort(first)))
    position = {label: index for index, label in enumerate(distinct)}
    return distinct, np.array([position[label] for label in labels], np.int64)[inverse]


class _Roles:
    """The lanes of each role, and how long they were recorded."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._labels, self.of_lane = label_lanes(trace)
        self._lanes = np.bincount(self.of_lane)
        self._time_ns = np.bincount(self.of_lane, trace.recorded_until_ns() - trace.lanes.start_ns)

    def row(
        self,
        role: int,
        region: str,
        count: int,
        *,
        total_ns: float,
        self_ns: float | None,
        covered_ns: float,
        total_cycles: int,
        quantiles_ns: Sequence[float | None] = (None, None),
    ) -> tuple[int, Row]:
        has_cycles = self._trace.has_cycles
        return role, Row(
            *self._labels[role],
            region=region,
            lanes=int(self._lanes[role]),
            count=count,
            total_ns=total_ns,
            self_ns=self_ns,
            mean_ns=total_ns / count,
            p50_ns=quantiles_ns[0],
            p99_ns=quantiles_ns[1],
            share=covered_ns / float(self._time_ns[role]) if self._time_ns[role] else None,
            total_cycles=total_cycles if has_cycles else None,
            mean_cycles=total_cycles / count if has_cycles else None,
        )


def rows_by_key(keys: Array) -> Iterator[Array]:
    """The indices of each distinct key, the smallest key first. No key is negative."""
    order = stable_order(keys)
    yield from np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ()


def _from_events(trace: Trace, events: Events, roles: _Roles) -> Iterator[tuple[int, Row]]:
    role = roles.of_lane[events.lane]
    for rows in rows_by_key(role * len(trace.regions) + events.region):
        duration_ns = events.duration_ns[rows]
        yield roles.row(
            int(role[rows[0]]),
            trace.regions[events.region[rows[0]]],
            len(rows),
            total_ns=float(duration_ns.sum()),
            self_ns=float(events.self_ns[rows].sum()),
            covered_ns=float(duration_ns[~events.recursive[rows]].sum()),
            total_cycles=int(events.duration_cycles[rows].sum()),
            quantiles_ns=np.percentile(duration_ns, (50, 99)).tolist(),
        )


def _from_sums(trace: Trace, roles: _Roles) -> Iterator[tuple[int, Row]]:
    sums, sites, (_, ns) = trace.sums, trace.sites, trace.summed_regions()
    for rows in rows_by_key(roles.of_lane[sums.lane]):
        site_ns, site_cycles, site_count = (
            np.bincount(sums.site[rows], column[rows], len(sites))
            for column in (ns, sums.cycles, sums.count)
        )
        for name in dict.fromkeys(site.name for site in sites):
            own = [i for i, site in enumerate(sites) if site.name == name and site_count[i]]
            if not own:
                continue
            children = [i for i, s in enumerate(sites) if s.parents and s.parents[-1] == name]
            outermost = [i for i in own if name not in (sites[i].parents or ())]
            nesting_known = all(sites[i].parents is not None or sites[i].instant for i in own)
            total_ns = float(site_ns[own].sum())
            yield roles.row(
                int(roles.of_lane[sums.lane[rows[0]]]),
                name,
                int(site_count[own].sum()),
                total_ns=total_ns,
                self_ns=max(total_ns - float(site_ns[children].sum()), 0)
                if nesting_known
                else None,
                covered_ns=float(site_ns[outermost].sum()),
                total_cycles=int(site_cycles[own].sum()),
            )


def _cells(row: Row) -> list[str]:
    times = (row.total_ns, row.self_ns, row.mean_ns, row.p50_ns, row.p99_ns)
    return [
        row.kernel,
        row.role,
        row.region,
        str(row.count),
        *map(text.duration, times),
        "-" if row.mean_cycles is None else f"{row.mean_cycles:.0f}",
        "-" if row.share is None else f"{row.share:.1%}",
    ]
