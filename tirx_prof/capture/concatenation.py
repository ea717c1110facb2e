"""Several traces as one, on one time axis.

Regions and files are joined by name, so only for traces of one build is the result exact. For
others it serves the views of a whole capture, such as its lanes and its events.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tirx_prof.capture.counters import CounterRange, Counters
from tirx_prof.capture.layouts import KIND_BITS, KIND_MASK
from tirx_prof.capture.model import (
    Array,
    DeviceInfo,
    Lanes,
    Records,
    RegionTotals,
    Trace,
    Values,
)
from tirx_prof.capture.samples import Samples
from tirx_prof.support.errors import TraceError

ItemT = TypeVar("ItemT")
_MOST_REGIONS = 1 << (16 - KIND_BITS)


def concatenate_traces(traces: Sequence[Trace]) -> Trace:
    """Launches of one GPU are placed by its timer, and those of several by their hosts' clocks."""
    if len(traces) <= 1:
        return traces[0] if traces else Trace("managed", "trace", (), (), Lanes.of(0))
    probed = [trace for trace in traces if len(trace.lanes)]
    placed, gpu, notes = _common_clock(probed) if probed else ([0], None, [])
    first_ns, remaining = min(placed), iter(placed)
    origins = [next(remaining) if len(trace.lanes) else first_ns for trace in traces]
    regions, roles, sites = (
        numbered(item for trace in traces for item in getattr(trace, name))
        for name in ("regions", "roles", "sites")
    )
    if len(regions) > _MOST_REGIONS:
        raise TraceError(f"{len(regions)} regions; a capture holds at most {_MOST_REGIONS}")
    lanes, records, values, sums = [], [], [], []
    first_launch = first_lane = first_record = 0
    for trace, origin_ns in zip(traces, origins, strict=True):
        shift_ns, tag = origin_ns - first_ns, trace.records.tag
        lanes.append(
            dataclasses.replace(
                trace.lanes,
                launch=trace.lanes.launch + first_launch,
                role=renumbering(trace.roles, roles)[trace.lanes.role],
                start_ns=trace.lanes.start_ns + shift_ns,
                end_ns=trace.lanes.end_ns + shift_ns,
            )
        )
        region = renumbering(trace.regions, regions)[tag >> KIND_BITS]
        records.append(
            Records.of(
                len(tag),
                tag=region << KIND_BITS | tag & KIND_MASK,
                time_ns=trace.records.time_ns + shift_ns,
                cycles=trace.records.cycles,
            )
        )
        values.append(dataclasses.replace(trace.values, record=trace.values.record + first_record))
        site = renumbering(trace.sites, sites)[trace.sums.site]
        sums.append(dataclasses.replace(trace.sums, lane=trace.sums.lane + first_lane, site=site))
        first_launch += len(trace.launches)
        first_lane += len(trace.lanes)
        first_record += len(tag)
    counters, samples = _merge_counters(traces, notes), _merge_samples(traces)
    slowdowns = [trace.slowdown for trace in traces if trace.slowdown]
    if slowdowns:
        notes.append(f"slowdowns of the merged captures: {'; '.join(map(str, slowdowns))}")
    return Trace(
        layout="managed",
        mode="summary" if {it.mode for it in probed} == {"summary"} else "trace",
        regions=tuple(regions),
        roles=tuple(roles),
        sites=tuple(sites),
        launches=tuple(launch for trace in traces for launch in trace.launches),
        lanes=Lanes.concatenate(lanes),
        records=Records.concatenate(records),
        values=Values.concatenate(values),
        sums=RegionTotals.concatenate(sums),
        origin_ns=first_ns,
        device=", ".join(dict.fromkeys(trace.device for trace in traces if trace.device)) or None,
        warnings=tuple(dict.fromkeys([*(w for trace in traces for w in trace.warnings), *notes])),
        counters=counters,
        samples=samples,
        places=_firsts((p for trace in traces for p in trace.places), lambda p: p.region),
        sources=_firsts((s for trace in traces for s in trace.sources), lambda s: s.file),
        card=gpu,
        examination=traces[0].examination,
    )


def clock_warnings(traces: Sequence[Trace]) -> list[str]:
    """What is doubtful about the times of these traces on one axis."""
    probed = [trace for trace in traces if len(trace.lanes)]
    return _common_clock(probed)[2] if len(probed) > 1 else []


def _common_clock(traces: Sequence[Trace]) -> tuple[list[int], DeviceInfo | None, list[str]]:
    gpus = [trace.card for trace in traces if trace.card]
    origins = [trace.origin_ns for trace in traces]
    if len(gpus) < len(traces):
        return origins, None, ["some captures do not name their GPU; all are taken to share one"]
    # The host sees the end of a kernel late, never early.
    offsets: dict[str | None, int] = {}
    for gpu in gpus:
        offsets[gpu.uuid] = min(gpu.host_offset_ns, offsets.get(gpu.uuid, gpu.host_offset_ns))
    if len(offsets) == 1:
        return origins, dataclasses.replace(gpus[0], host_offset_ns=offsets[gpus[0].uuid]), []
    note = (
        "launches on different GPUs are placed by the host's clock when it saw them end, which "
        "errs by its delay, and between machines by the difference of their clocks"
    )
    alike = len({gpu.sm_count for gpu in gpus}) == 1
    on_host = [origin + offsets[gpu.uuid] for origin, gpu in zip(origins, gpus, strict=True)]
    return on_host, DeviceInfo(None, gpus[0].sm_count, 0) if alike else None, [note]


def _merge_counters(traces: Sequence[Trace], notes: list[str]) -> Counters | None:
    found = [trace.counters for trace in traces if trace.counters is not None]
    alike = [it for it in found if _is_like(it, found[0])]
    if len(alike) < len(found):
        notes.append("counters with other metrics or another method than the first are left out")
    if not alike:
        return None
    return dataclasses.replace(
        alike[0],
        ranges=tuple(_in_step_with_launches(traces, alike[0])),
        dropped=sum(it.dropped for it in alike),
        warnings=tuple(dict.fromkeys(warning for it in alike for warning in it.warnings)),
    )


def _is_like(counters: Counters, first: Counters) -> bool:
    return (counters.metrics, counters.method()) == (first.metrics, first.method())


def _in_step_with_launches(traces: Sequence[Trace], first: Counters) -> Iterator[CounterRange]:
    """A kernel's n-th range is that of its n-th launch, so one without counters gets a blank."""
    uncounted = collections.Counter[str]()
    for trace in traces:
        ranges = trace.counters.ranges if trace.counters and _is_like(trace.counters, first) else ()
        for name in dict.fromkeys(it.name for it in ranges):
            yield from [CounterRange((name,), {})] * max(uncounted.pop(name, 0), 0)
        yield from ranges
        uncounted.update(launch.kernel for launch in trace.launches)
        uncounted.subtract(it.name for it in ranges)


def _merge_samples(traces: Sequence[Trace]) -> Samples | None:
    found = [trace.samples for trace in traces if trace.samples is not None]
    if not found:
        return None
    periods = (
        f"{kernel.name} was sampled every {it.period_cycles} cycles"
        for it in found
        for kernel in it.kernels
        if it.period_cycles != found[0].period_cycles
    )
    return Samples(
        tuple(kernel for it in found for kernel in it.kernels),
        found[0].device,
        found[0].period_cycles,
        total=sum(it.total for it in found),
        dropped=sum(it.dropped for it in found),
        unplaced=sum(it.unplaced for it in found),
        sources=_firsts((source for it in found for source in it.sources), lambda s: s.file),
        warnings=tuple(dict.fromkeys([*(w for it in found for w in it.warnings), *periods])),
    )


def numbered(items: Iterable[ItemT]) -> dict[ItemT, int]:
    """The distinct items, each with its index."""
    return {item: index for index, item in enumerate(dict.fromkeys(items))}


def renumbering(old: Sequence[ItemT], new: Mapping[ItemT, int]) -> Array:
    """The new index of each old one; -1 stays -1."""
    return np.array([*(new[item] for item in old), -1], np.int64)


def _firsts(items: Iterable[ItemT], key: Callable[[ItemT], str]) -> tuple[ItemT, ...]:
    found: dict[str, ItemT] = {}
    for item in items:
        found.setdefault(key(item), item)
    return tuple(found.values())
