"""What the checksums of a capture file cannot show: that its parts agree with each other."""

import numpy as np

from tirx_prof.capture.layouts import END, FINALIZE, KIND_BITS, KIND_MASK
from tirx_prof.capture.model import MAX_LANES, MAX_RECORDS, Array, Trace
from tirx_prof.capture.program import Cause, Program
from tirx_prof.capture.recording import Recording

_LATEST_NS = 1 << 55


def validate(recording: Recording) -> None:
    """Raise a `ValueError` that names the first thing that is wrong."""
    program = recording.program
    require(program or recording.traces, "number of traces")
    if program:
        _validate_program(program)
    rows = range(len(program.launches) if program else 0)
    for trace in recording.traces:
        _validate_trace(trace)
        require(all(it.row is None or it.row in rows for it in trace.launches), "row of a launch")


def require(condition: object, what: str) -> None:
    """Raise a `ValueError` about `what` unless the condition holds."""
    if not condition:
        raise ValueError(f"wrong {what}")


def _require_ranges(ranges: dict[str, tuple[Array, int, int]]) -> None:
    for what, (array, low, high) in ranges.items():
        require(not len(array) or (low <= int(array.min()) and int(array.max()) < high), what)


def _validate_program(program: Program) -> None:
    launches, scopes, pauses = program.launches, program.scopes, program.pauses
    processes = len(program.processes)
    require(processes, "number of processes")
    owners = [it.process for it in program.streams] + [it.process for it in program.host_waits]
    require(all(0 <= it < processes for it in owners), "process")
    _require_ranges(
        {
            "kernel": (launches.kernel, 0, len(program.kernels)),
            "shape": (launches.shape, 0, len(program.shapes)),
            "stream": (launches.stream, 0, len(program.streams)),
            "scope": (launches.scope, -1, len(scopes)),
            "name of a scope": (scopes.name, 0, len(program.scope_names)),
            "parent of a scope": (scopes.parent, -1, len(scopes)),
            "order of scopes": (np.arange(len(scopes)) - scopes.parent, 1, len(scopes) + 1),
            "process of a scope": (scopes.process, 0, processes),
            "process of a pause": (pauses.process, 0, processes),
            "cause of a pause": (pauses.cause, 0, len(Cause)),
        }
    )
    for table in (launches, scopes, pauses):
        lengths_ns = table.end_ns - table.start_ns
        _require_ranges(
            {"start": (table.start_ns, 0, _LATEST_NS), "duration": (lengths_ns, 0, _LATEST_NS)}
        )


def _validate_trace(trace: Trace) -> None:
    lanes, records, values, sums = trace.lanes, trace.records, trace.values, trace.sums
    require(len(lanes) > 0 or trace.examination, "lane count")
    require(trace.launches, "launch count")
    _require_ranges(
        {
            "launch": (lanes.launch, 0, len(trace.launches)),
            "role": (lanes.role, -1, len(trace.roles)),
            "SM": (lanes.sm, -1, 1 << 32),
            "group": (lanes.group, 0, MAX_LANES),
            "record count": (lanes.records, 0, MAX_RECORDS + 1),
            "lane start": (lanes.start_ns, 0, _LATEST_NS),
            "lane length": (lanes.end_ns - lanes.start_ns, 0, _LATEST_NS),
            "region": (records.tag >> KIND_BITS, 0, len(trace.regions)),
            "kind": (records.tag & KIND_MASK, 0, FINALIZE),
            "time": (records.time_ns, 0, _LATEST_NS),
            "value": (values.record, 0, len(records)),
            "lane": (sums.lane, 0, len(lanes)),
            "site": (sums.site, 0, len(trace.sites)),
            "count": (sums.count, 1, 1 << 63),
        }
    )
    groups = np.array([len(launch.groups) or MAX_LANES for launch in trace.launches])
    require((lanes.group < groups[lanes.launch]).all(), "group")
    require(lanes.records.sum() == len(records), "record count")
    backwards = np.flatnonzero(np.diff(records.time_ns) < 0) + 1
    require(np.isin(backwards, trace.first_records()).all(), "order of records")
    require((np.diff(values.record) > 0).all(), "order of values")
    require((records.tag[values.record] & KIND_MASK != END).all(), "place of a value")
    require(all(site.name in trace.regions for site in trace.sites), "site")
    slowdowns = filter(None, [trace.slowdown, *(it.slowdown for it in trace.launches)])
    require(all(it.plain_us > 0 for it in slowdowns), "slowdown")
    if tracks := trace.examination and trace.examination.tracks:
        steps_ns = np.diff(np.array(tracks.edges_ns, float))
        require(len(steps_ns) and not tracks.edges_ns[0] and (steps_ns > 0).all(), "counter track")
        require(tracks.edges_ns[-1] < _LATEST_NS, "counter track")
        for percents in tracks.percents.values():
            require(len(percents) == len(steps_ns) and np.isfinite(percents).all(), "counter track")
