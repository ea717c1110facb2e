"""A tree of tracks with the marks on them: what every writer is given."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tirx_prof.errors import TraceError
from tirx_prof.readings.counters import Counters
from tirx_prof.trace.arrows import match_arrivals
from tirx_prof.trace.layouts import BEGIN, END, INSTANT, KIND_BITS, KIND_MASK
from tirx_prof.trace.model import Array, Trace, starts_of
from tirx_prof.trace.pairing import UNMATCHED, Pairing

ROOT = 0
Arguments = Mapping[str, int | float | str]
_BATCH_RECORDS = 1 << 16


class Track(NamedTuple):
    """Tracks are numbered from 1 and shown in the order of their numbers."""

    number: int
    parent: int
    name: str


class Mark(NamedTuple):
    """A begin, an end or an instant. Those of one track come in order and nest."""

    track: int
    time_ns: int
    kind: int
    name: str
    arguments: Arguments | None = None
    arrows_from: Sequence[int] = ()  # numbers of the arrows that start here
    arrows_to: Sequence[int] = ()


@dataclass(frozen=True)
class Batch:
    """Many marks as columns. `name` indexes the timeline's names; rows `valued` have `value`."""

    track: Array
    time_ns: Array
    kind: Array
    name: Array
    valued: Array
    value: Array


@dataclass(frozen=True)
class _PlacedTrace:
    trace: Trace
    pairing: Pairing
    first_track: Array  # of each lane
    first_name: int
    offset_ns: int
    left_out: Array  # a flag for each record


class Timeline:
    """Traces, whose marks are many and stay in arrays, and single marks, which follow them."""

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.names: list[str] = []
        self.single_marks: list[Mark] = []
        self._traces: list[_PlacedTrace] = []

    def add_track(self, name: str, parent: int = ROOT) -> int:
        """A new track below those that its parent has; returns its number."""
        self.tracks.append(Track(len(self.tracks) + 1, parent, _encodable(name)))
        return len(self.tracks)

    def add_slice(
        self, track: int, start_ns: int, end_ns: int, name: str, arguments: Arguments | None = None
    ) -> None:
        """A slice after all else on its track; an instant if it has no length."""
        kind = BEGIN if end_ns > start_ns else INSTANT
        self.single_marks.append(Mark(track, start_ns, kind, _encodable(name), arguments))
        if kind == BEGIN:
            self.single_marks.append(Mark(track, end_ns, END, ""))

    def add_trace(
        self, trace: Trace, pairing: Pairing, parent: int = ROOT, offset_ns: int = 0
    ) -> None:
        """Tracks by launch, SM, block and lane."""
        if trace.mode == "summary":
            raise TraceError('a capture in summary mode has no timeline; profile with mode="trace"')
        first_track = self._add_lane_tracks(trace, pairing, parent)
        left_out = pairing.partner == UNMATCHED
        placed = _PlacedTrace(trace, pairing, first_track, len(self.names), offset_ns, left_out)
        self._traces.append(placed)
        self._add_arrows(placed)
        self.names += map(_encodable, trace.regions)
        lanes, until_ns = trace.lanes, trace.recorded_until_ns()
        if trace.counters:
            self._add_counted_launches(trace, trace.counters, parent, offset_ns)
        for lane in np.flatnonzero(lanes.lost).tolist():
            start_ns, end_ns = int(until_ns[lane]) + offset_ns, int(lanes.end_ns[lane]) + offset_ns
            lost = {"lost": int(lanes.lost[lane])}
            self.add_slice(int(first_track[lane]), start_ns, end_ns, "records lost", lost)

    def batches(self) -> Iterator[Batch]:
        """The marks of the traces."""
        for placed in self._traces:
            starts = placed.trace.first_records()
            for first in range(0, len(placed.trace.records), _BATCH_RECORDS):
                yield _batch(placed, starts, slice(first, first + _BATCH_RECORDS))

    def marks(self) -> Iterator[Mark]:
        """All marks one by one, for writers that cannot take arrays."""
        for batch in self.batches():
            values = dict(zip(batch.valued.tolist(), batch.value.tolist(), strict=True))
            columns = (batch.track, batch.time_ns, batch.kind, batch.name)
            rows = zip(*(column.tolist() for column in columns), strict=True)
            for row, (track, time_ns, kind, name) in enumerate(rows):
                arguments = {"value": values[row]} if row in values else None
                yield Mark(track, time_ns, kind, self.names[name], arguments)
        yield from self.single_marks

    def path_of(self, number: int) -> list[str]:
        """The names from the top down to a track."""
        track = self.tracks[number - 1]
        return [*(self.path_of(track.parent) if track.parent != ROOT else []), track.name]

    def _add_arrows(self, placed: _PlacedTrace) -> None:
        """To an instant at the wait's end, as Perfetto would draw one to a slice's start."""
        trace, records = placed.trace, placed.trace.records
        arrows = match_arrivals(trace, placed.pairing)

        def columns(rows: Array) -> Iterator[tuple[int, int, int]]:
            lane = trace.lanes_of(rows)
            track = placed.first_track[lane] + placed.pairing.track[rows]
            time_ns = records.time_ns[rows] + placed.offset_ns
            return zip(lane.tolist(), track.tolist(), time_ns.tolist(), strict=True)

        sources, source_of = np.unique(arrows.source, return_inverse=True)
        numbers: list[list[int]] = [[] for _ in sources]
        values = trace.values.value[np.searchsorted(trace.values.record, sources)].tolist()
        woken = []
        for (lane, track, time_ns), tag, value, own in zip(
            columns(sources), records.tag[sources].tolist(), values, numbers, strict=True
        ):
            is_arrival = tag & KIND_MASK == INSTANT
            name = _encodable(trace.regions[tag >> KIND_BITS]) if is_arrival else "arrives"
            self.single_marks.append(Mark(track, time_ns, INSTANT, name, {"value": value}, own))
            woken.append(_encodable(f"woken by {trace.role_name(lane)}"))
        placed.left_out[sources[records.tag[sources] & KIND_MASK == INSTANT]] = True
        for (_, track, time_ns), source in zip(
            columns(arrows.target), source_of.tolist(), strict=True
        ):
            number = len(self.single_marks) + 1
            numbers[source].append(number)
            self.single_marks.append(
                Mark(track, time_ns, INSTANT, woken[source], None, (), [number])
            )

    def _add_counted_launches(
        self, trace: Trace, counters: Counters, parent: int, offset_ns: int
    ) -> None:
        lanes, kernels = trace.lanes, [launch.kernel for launch in trace.launches]
        for launch, arguments in enumerate(counters.arguments_of(kernels)):
            if arguments and (own := lanes.launch == launch).any():
                start_ns, end_ns = int(lanes.start_ns[own].min()), int(lanes.end_ns[own].max())
                track = self.add_track(f"launch {launch + 1} with counters", parent)
                name = kernels[launch]
                self.add_slice(track, start_ns + offset_ns, end_ns + offset_ns, name, arguments)

    def _add_lane_tracks(self, trace: Trace, pairing: Pairing, parent: int) -> Array:
        lanes = trace.lanes
        extra_tracks = np.zeros(len(lanes), np.int64)
        moved = np.flatnonzero(pairing.track)
        moved_lane = trace.lanes_of(moved)
        np.maximum.at(extra_tracks, moved_lane, pairing.track[moved])
        if len(trace.launches) > 1:
            parent = self.add_track(f"{len(trace.launches)} launches", parent)
        shown = np.lexsort((lanes.group, lanes.block, lanes.sm, lanes.launch))
        shown = shown[(lanes.records[shown] > 0) | (lanes.lost[shown] > 0)]
        first_track = np.zeros(len(lanes), np.int32)
        folders: dict[tuple[int, ...], int] = {(): parent}

        def folder(key: tuple[int, ...], name: str) -> int:
            if key not in folders:
                folders[key] = self.add_track(name, folders[key[:-1]])
            return folders[key]

        columns = (lanes.launch, lanes.sm, lanes.block, lanes.role, extra_tracks)
        rows = list(zip(shown.tolist(), *(c[shown].tolist() for c in columns), strict=True))
        namesakes = collections.Counter(row[1:5] for row in rows)
        numbered: collections.Counter[tuple[int, ...]] = collections.Counter()
        for lane, launch, sm, block, role, extra in rows:
            repeated = f" #{launch + 1}" if len(trace.launches) > 1 else ""
            folder((launch,), trace.launches[launch].label + repeated)
            above = (launch, sm) if sm >= 0 else (launch,)
            folder(above, f"SM {sm}")
            home = folder((*above, block), f"block {block}")
            name = trace.role_name(lane)
            # Perfetto merges tracks that have the same name and parent.
            if role >= 0 and namesakes[launch, sm, block, role] > 1:
                name += f" {numbered[launch, block, role]}"
                numbered[launch, block, role] += 1
            first_track[lane] = self.add_track(name, home)
            for number in range(extra):
                self.add_track(f"{name} (overlap {number + 1})", home)
        return first_track


def _batch(placed: _PlacedTrace, starts: Array, rows: slice) -> Batch:
    records, values = placed.trace.records, placed.trace.values
    first, last = np.searchsorted(starts, [rows.start, rows.stop], side="right")
    counts = np.diff(np.clip(starts[first - 1 : last + 1], rows.start, rows.stop))
    track = np.repeat(placed.first_track[first - 1 : last], counts) + placed.pairing.track[rows]
    tag, time_ns = records.tag[rows], records.time_ns[rows]
    with_value = slice(*np.searchsorted(values.record, [rows.start, rows.stop]))
    valued, value = values.record[with_value] - rows.start, values.value[with_value]
    matched = ~placed.left_out[rows]
    if not matched.all():
        track, tag, time_ns = track[matched], tag[matched], time_ns[matched]
        valued, value = starts_of(matched)[valued[matched[valued]]], value[matched[valued]]
    name = (tag >> KIND_BITS).astype(np.int32) + placed.first_name
    return Batch(track, time_ns + placed.offset_ns, tag & KIND_MASK, name, valued, value)


def _encodable(name: str) -> str:
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
