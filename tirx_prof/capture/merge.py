"""Several recordings as one, in which each build keeps its own regions, lines and readings."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from tirx_prof.capture.concatenation import (
    clock_warnings,
    concatenate_traces,
    numbered,
    renumbering,
)
from tirx_prof.capture.model import MAX_LANES, MAX_RECORDS, Launch, Trace
from tirx_prof.capture.program import Kernel, Launches, Pauses, Program, Scopes
from tirx_prof.capture.recording import Recording, build_of, number_namesakes
from tirx_prof.support.errors import TraceError


def merge_recordings(recordings: Sequence[Recording]) -> Recording:
    """All launches of the recordings, on one time axis. Raises if they cannot share one."""
    _check(recordings)
    traces, first_row = [], 0
    for it in recordings:
        traces += [_with_rows_from(trace, first_row) for trace in it.traces]
        first_row += len(it.program.launches) if it.program else 0
    programs = [it.program for it in recordings if it.program]
    notes = [*(w for it in recordings for w in it.warnings), *clock_warnings(traces)]
    program = _merge_programs(programs) if programs else None
    return number_namesakes(
        Recording(coalesce(traces), program, tuple(dict.fromkeys(notes)), merged=True)
    )


def coalesce(traces: Iterable[Trace]) -> tuple[Trace, ...]:
    """Join the traces of one build, rank, GPU and grid, as long as only the first has readings."""
    groups: dict[Hashable, list[Trace]] = collections.defaultdict(list)
    epochs = collections.Counter[Hashable]()
    for trace in traces:
        launches = frozenset(
            (it.kernel, it.rank, it.blocks, build_of(trace, it)) for it in trace.launches
        )
        uuid = trace.card.uuid if trace.card else None
        key = (launches, uuid, trace.mode if len(trace.lanes) else None)
        readings = (trace.counters, trace.samples, trace.examination)
        epochs[key] += any(it is not None for it in readings)
        groups[key, epochs[key]].append(trace)
    return tuple(map(concatenate_traces, groups.values()))


def _with_rows_from(trace: Trace, first_row: int) -> Trace:
    if not first_row:
        return trace
    launches = (
        it if it.row is None else dataclasses.replace(it, row=it.row + first_row)
        for it in trace.launches
    )
    return dataclasses.replace(trace, launches=tuple(launches))


def _check(recordings: Sequence[Recording]) -> None:
    if not recordings:
        raise TraceError("there is no capture to merge")
    traces = [trace for it in recordings for trace in it.traces if len(trace.lanes)]
    # A session that traces sums up those kernels whose timeline would cost too much.
    asked = (it for it in traces if not any(_has_method(launch) for launch in it.launches))
    if len({trace.mode for trace in asked}) > 1:
        raise TraceError("a trace and a summary cannot be merged")
    if any(not trace.has_cycles for trace in traces):
        raise TraceError("a raw buffer has too little of the timer to be placed beside another")
    seen: list[Hashable] = [launch for trace in traces for launch in _identities(trace)]
    processes = (process for it in recordings if it.program for process in it.program.processes)
    seen += [(process.rank, process.started_ns) for process in processes]
    if len(set(seen)) < len(seen):
        raise TraceError("the same capture is given twice")
    lanes, records = (sum(len(getattr(t, name)) for t in traces) for name in ("lanes", "records"))
    if lanes > MAX_LANES or records > MAX_RECORDS:
        raise TraceError(
            f"{lanes} lanes and {records} records; a capture holds at most {MAX_LANES} and "
            f"{MAX_RECORDS}"
        )


def _has_method(launch: Launch) -> bool:
    return bool(launch.disturbance and launch.disturbance.method)


def _identities(trace: Trace) -> set[Hashable]:
    """Each launch, with the GPU and the time at which its first lane started."""
    indices, first = np.unique(trace.lanes.launch, return_index=True)
    uuid = trace.card.uuid if trace.card else None
    launches = (trace.launches[index] for index in indices)
    return {
        (it.kernel, it.rank, it.disturbance, uuid, trace.origin_ns + int(start_ns))
        for it, start_ns in zip(launches, trace.lanes.start_ns[first], strict=True)
    }


def _merge_programs(programs: Sequence[Program]) -> Program:
    kernels: dict[str, Kernel] = {}
    for kernel in (kernel for it in programs for kernel in it.kernels):
        if kernels.setdefault(kernel.id, kernel).not_examined and not kernel.not_examined:
            kernels[kernel.id] = kernel
    ids = numbered(kernels)
    shapes = numbered(shape for it in programs for shape in it.shapes)
    names = numbered(name for it in programs for name in it.scope_names)
    origin_ns = min(it.origin_ns for it in programs)
    launches, scopes, pauses, streams, waits = [], [], [], [], []  # type: ignore[var-annotated]
    first_process = first_scope = 0
    for it in programs:
        shift_ns = it.origin_ns - origin_ns
        own, ranges = it.launches, it.scopes
        columns = {
            "kernel": renumbering([kernel.id for kernel in it.kernels], ids)[own.kernel],
            "shape": renumbering(it.shapes, shapes)[own.shape],
            "stream": own.stream + len(streams),
            "scope": np.where(own.scope < 0, -1, own.scope + first_scope),
        }
        launches.append(Launches.of(len(own), **own.shifted(shift_ns) | columns))
        columns = {
            "name": renumbering(it.scope_names, names)[ranges.name],
            "parent": np.where(ranges.parent < 0, -1, ranges.parent + first_scope),
            "process": ranges.process + first_process,
        }
        scopes.append(Scopes(**ranges.shifted(shift_ns) | columns))
        columns = {"process": it.pauses.process + first_process}
        pauses.append(Pauses(**it.pauses.shifted(shift_ns) | columns))
        streams += [dataclasses.replace(s, process=s.process + first_process) for s in it.streams]
        waits += [dataclasses.replace(w, process=w.process + first_process) for w in it.host_waits]
        first_process += len(it.processes)
        first_scope += len(ranges)
    return Program(
        origin_ns,
        tuple(process for it in programs for process in it.processes),
        tuple(kernels.values()),
        tuple(shapes),
        tuple(streams),
        tuple(names),
        tuple(waits),
        Launches.concatenate(launches),
        Scopes.concatenate(scopes),
        Pauses.concatenate(pauses),
    )
