"""A program's scopes, pauses and streams as tracks, with each probed launch's inside below."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tirx_prof.capture.model import Trace
from tirx_prof.capture.part import Part
from tirx_prof.capture.program import Cause, Program
from tirx_prof.capture.table import Array
from tirx_prof.report.perfetto.timeline import Arguments, Counter, Label, Timeline, encodable
from tirx_prof.report.program_tracks import (
    PAUSE_NAMES,
    process_names,
    program_tracks,
    scope_paths,
)
from tirx_prof.support.errors import TraceError


def program_timeline(program: Program, parts: Sequence[Part]) -> Timeline:
    """All GPU work on the program's axis. A replay's lanes begin where their real launch does."""
    probed = [part for part in parts if len(part.trace.lanes)]
    starts_ns = [_starts_ns(program, part.trace) for part in probed]
    shift_ns = max([0, *(-int(it.min()) for it in starts_ns)])
    timeline = Timeline()
    streams = _add_tracks(timeline, program, _Labels(program, parts), shift_ns)
    _add_counter_tracks(timeline, program, parts, streams, shift_ns)
    for number, (part, start_ns) in enumerate(zip(probed, starts_ns, strict=True), 1):
        first = part.trace.launches[0]
        if first.row is None:
            folder = timeline.add_track(f"profiled outside the program ({number})")
        elif part.trace.mode == "trace":
            stream = streams[int(program.launches.stream[first.row])]
            folder = timeline.add_track(f"replay with probes ({number})", stream)
        else:
            continue  # its launch's arguments say that it has no timeline
        if part.trace.mode == "trace":
            timeline.add_trace(_moved(part.trace, start_ns + shift_ns), part.pairing, folder)
    if not timeline.tracks:
        raise TraceError("the program ran no GPU work and has no scope, so it has no timeline")
    return timeline


class _Labels:
    """Names and arguments for the rows of a program's tables."""

    def __init__(self, program: Program, parts: Sequence[Part]) -> None:
        self._program = program
        paths, self._path_of = scope_paths(program)
        self._paths = [encodable(it) for it in paths]
        self._examined: list[Arguments] = [{}]
        self._examined_of = np.zeros(len(program.launches), np.int64)
        for trace in (part.trace for part in parts):
            for index, launch in enumerate(trace.launches):
                if launch.row is not None:
                    self._examined_of[launch.row] = len(self._examined)
                    self._examined.append(_readings(trace, index))

    def scopes(self, rows: Array) -> tuple[Array, list[Label]]:
        used, label = np.unique(self._program.scopes.name[rows], return_inverse=True)
        return label, [(self._program.scope_names[it], {}) for it in used.tolist()]

    def pauses(self, rows: Array) -> tuple[Array, list[Label]]:
        return self._program.pauses.cause[rows], [(PAUSE_NAMES[it], {}) for it in Cause]

    def launches(self, rows: Array) -> tuple[Array, list[Label]]:
        launches = self._program.launches
        columns = [
            *(it[rows] for it in (launches.kernel, launches.shape, launches.graph)),
            launches.size_bytes[rows],
            self._path_of[launches.scope[rows]],
            self._examined_of[rows],
        ]
        order = np.lexsort(columns)
        is_new = np.append(True, np.any([np.diff(it[order]) != 0 for it in columns], axis=0))
        label = np.empty(len(rows), np.int64)
        label[order] = np.cumsum(is_new) - 1
        distinct = zip(*(it[order[is_new]].tolist() for it in columns), strict=True)
        return label, [self._launch(*it) for it in distinct]

    def _launch(
        self, kernel: int, shape: int, graph: int, size_bytes: int, path: int, examined: int
    ) -> Label:
        it, launched = self._program.kernels[kernel], self._program.shapes[shape]
        arguments: dict[str, int | float | str] = {
            "grid": str(launched),
            "threads": launched.threads if launched.block else 0,
            "registers": it.registers,
            "shared_bytes": it.static_shared_bytes + launched.dynamic_shared_bytes,
            "bytes": size_bytes,
            "graph_id": graph,
            "scope": self._paths[path],
        }
        given = {name: value for name, value in arguments.items() if value}
        return it.label, given | dict(self._examined[examined])


def _add_tracks(
    timeline: Timeline, program: Program, labels: _Labels, shift_ns: int
) -> dict[int, int]:
    """Add the tracks of each process, and return that of each stream."""
    names, folders, streams = process_names(program), {}, {}
    for it in program_tracks(program):
        if it.process not in folders:
            folders[it.process] = timeline.add_track(names[it.process])
        table = getattr(program, it.table)
        times_ns = table.start_ns[it.rows] + shift_ns, table.end_ns[it.rows] + shift_ns
        label, own = getattr(labels, it.table)(it.rows)
        track = timeline.add_slices(it.name, folders[it.process], times_ns, label, own)
        if it.table == "launches":
            streams[int(table.stream[it.rows[0]])] = track
    return streams


def _add_counter_tracks(
    timeline: Timeline,
    program: Program,
    parts: Sequence[Part],
    streams: dict[int, int],
    shift_ns: int,
) -> None:
    """Add the units' loads in each examined launch's replay, from the real launch's start on."""
    for number, trace in enumerate((part.trace for part in parts), 1):
        launch, tracks = trace.launches[0], trace.examination and trace.examination.tracks
        if tracks and launch.row is not None:
            stream = streams[int(program.launches.stream[launch.row])]
            folder = timeline.add_track(f"units in a replay of {launch.label} ({number})", stream)
            start_ns = int(program.launches.start_ns[launch.row]) + shift_ns
            time_ns = [start_ns + it for it in tracks.edges_ns]
            for unit, percents in tracks.percents.items():
                timeline.add_counter(unit, folder, Counter(time_ns, [*percents, 0]))


def _readings(trace: Trace, index: int) -> Arguments:
    """The arguments of a launch that was examined."""
    how = "without probes"
    if (trace.lanes.launch == index).any():
        how = "with probes" if trace.mode == "trace" else "in summary mode, which has no timeline"
    found: dict[str, int | float | str] = {"examined": f"in a replay {how}"}
    if slowdown := trace.launches[index].slowdown:
        found["slowdown with probes"] = str(slowdown)
    if trace.counters and index == 0:
        found["counters"] = encodable(f"from replays; {trace.counters.method()}")
        values = trace.counters[0].values.items()
        found |= {name: it for name, it in values if it is not None and math.isfinite(it)}
    return found


def _lane_starts_ns(trace: Trace) -> Array:
    """For each launch, the start of its first lane; one without lanes gets the trace's end."""
    first_ns = np.full(len(trace.launches), trace.lanes.end_ns.max())
    np.minimum.at(first_ns, trace.lanes.launch, trace.lanes.start_ns)
    return first_ns


def _starts_ns(program: Program, trace: Trace) -> Array:
    """Where each launch begins on the program's axis: at its row, or else by the host's clock."""
    on_host_ns = trace.origin_ns + trace.card.host_offset_ns if trace.card else program.origin_ns
    start_ns: Array = _lane_starts_ns(trace) + (on_host_ns - program.origin_ns)
    for index, launch in enumerate(trace.launches):
        if launch.row is not None:
            start_ns[index] = program.launches.start_ns[launch.row]
    return start_ns


def _moved(trace: Trace, start_ns: Array) -> Trace:
    """The trace with each launch at this start. A session's counters are on the real launch."""
    lanes = trace.lanes
    shift_ns = (start_ns - _lane_starts_ns(trace))[lanes.launch]
    time_ns = trace.records.time_ns + np.repeat(shift_ns, lanes.records)
    return dataclasses.replace(
        trace,
        lanes=dataclasses.replace(
            lanes, start_ns=lanes.start_ns + shift_ns, end_ns=lanes.end_ns + shift_ns
        ),
        records=dataclasses.replace(trace.records, time_ns=time_ns),
        counters=trace.counters if trace.launches[0].row is None else None,
    )
