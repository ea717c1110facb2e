"""A tree of tracks with the marks on them: what every writer is given."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tirx_prof.capture.arrows import match_arrivals
from tirx_prof.capture.counters import Counters
from tirx_prof.capture.layouts import BEGIN, END, INSTANT, KIND_BITS, KIND_MASK
from tirx_prof.capture.model import Array, Trace, starts_of
from tirx_prof.capture.pairing import UNMATCHED, Pairing
from tirx_prof.report.stacking import stack_levels
from tirx_prof.support.errors import TraceError

ROOT = 0
Arguments = Mapping[str, int | float | str]
Label = tuple[str, Arguments]  # a slice's name and arguments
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


@dataclass(frozen=True)
class Batch:
    """Many marks as columns. `name` indexes the timeline's names; rows `valued` have `value`.

    `arrows_from` and `arrows_to` have a row for each mark: the arrows that start and end there.
    """

    track: Array
    time_ns: Array
    kind: Array
    name: Array
    valued: Array
    value: Array
    arrows_from: Array | None = None
    arrows_to: Array | None = None


@dataclass(frozen=True)
class Slices:
    """Many slices as columns, in order on each track. `label` indexes `labels`."""

    track: Array
    start_ns: Array
    end_ns: Array
    label: Array
    labels: Sequence[Label]


class Counter(NamedTuple):
    """The percentages of a counter track, each from its time on."""

    time_ns: list[int]
    percents: list[float]


@dataclass(frozen=True)
class _PlacedTrace:
    trace: Trace
    pairing: Pairing
    first_track: Array  # of each lane
    first_name: int
    offset_ns: int
    left_out: Array  # a flag for each record


class Timeline:
    """A tree of tracks, with whole traces, whose marks stay in arrays, and single marks on it."""

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.names: list[str] = []
        self.single_marks: list[Mark] = []
        self.slices: list[Slices] = []
        self.counters: dict[int, Counter] = {}  # by track
        self._traces: list[_PlacedTrace] = []
        self._arrow_batches: list[Batch] = []
        self._arrow_count = 0

    def add_track(self, name: str, parent: int = ROOT) -> int:
        """A new track below those that its parent has; returns its number."""
        self.tracks.append(Track(len(self.tracks) + 1, parent, encodable(name)))
        return len(self.tracks)

    def add_slice(
        self, track: int, start_ns: int, end_ns: int, name: str, arguments: Arguments | None = None
    ) -> None:
        """Add a slice after all else on its track; one without length becomes an instant."""
        kind = BEGIN if end_ns > start_ns else INSTANT
        self.single_marks.append(Mark(track, start_ns, kind, encodable(name), arguments))
        if kind == BEGIN:
            self.single_marks.append(Mark(track, end_ns, END, ""))

    def add_slices(
        self,
        name: str,
        parent: int,
        times_ns: tuple[Array, Array],
        label: Array,
        labels: Sequence[Label],
    ) -> int:
        """Add slices by (starts, ends) on a new track, and on more where they overlap.

        `label` indexes `labels`. Returns the first track's number.
        """
        order = np.lexsort(times_ns[::-1])
        start_ns, end_ns = (it[order] for it in times_ns)
        level, first = stack_levels(start_ns, end_ns), self.add_track(name, parent)
        for number in range(1, int(level.max(initial=0)) + 1):
            self.add_track(f"{name} (overlap {number})", parent)
        self.slices.append(Slices(first + level, start_ns, end_ns, label[order], labels))
        return first

    def add_counter(self, name: str, parent: int, counter: Counter) -> None:
        """Add a counter track."""
        self.counters[self.add_track(name, parent)] = counter

    def add_trace(
        self, trace: Trace, pairing: Pairing, parent: int = ROOT, offset_ns: int = 0
    ) -> None:
        """Add a trace, with tracks by launch, SM, block and lane."""
        if trace.mode == "summary":
            raise TraceError('a capture in summary mode has no timeline; profile with mode="trace"')
        first_track = self._add_lane_tracks(trace, pairing, parent)
        left_out = pairing.partner == UNMATCHED
        placed = _PlacedTrace(trace, pairing, first_track, len(self.names), offset_ns, left_out)
        self._traces.append(placed)
        self.names += map(encodable, trace.regions)
        self._add_arrows(placed)
        lanes, until_ns = trace.lanes, trace.recorded_until_ns()
        if trace.counters:
            self._add_counted_launches(trace, trace.counters, parent, offset_ns)
        for lane in np.flatnonzero(lanes.lost).tolist():
            start_ns, end_ns = int(until_ns[lane]) + offset_ns, int(lanes.end_ns[lane]) + offset_ns
            lost = {"lost": int(lanes.lost[lane])}
            self.add_slice(int(first_track[lane]), start_ns, end_ns, "records lost", lost)

    def batches(self) -> Iterator[Batch]:
        """The marks of the traces, and then the ends of their arrows."""
        for placed in self._traces:
            starts = placed.trace.first_records()
            for first in range(0, len(placed.trace.records), _BATCH_RECORDS):
                yield _batch(placed, starts, slice(first, first + _BATCH_RECORDS))
        yield from self._arrow_batches

    def marks(self) -> Iterator[Mark]:
        """All marks one by one, for writers that cannot take arrays."""
        for batch in self.batches():
            values = dict(zip(batch.valued.tolist(), batch.value.tolist(), strict=True))
            columns = (batch.track, batch.time_ns, batch.kind, batch.name)
            rows = zip(*(column.tolist() for column in columns), strict=True)
            for row, (track, time_ns, kind, name) in enumerate(rows):
                arguments = {"value": values[row]} if row in values else None
                yield Mark(track, time_ns, kind, self.names[name], arguments)
        for it in self.slices:
            names = [encodable(name) for name, _ in it.labels]
            for batch_rows in in_batches(np.arange(len(it.track))):
                parts = (
                    c[batch_rows].tolist() for c in (it.track, it.start_ns, it.end_ns, it.label)
                )
                for track, start_ns, end_ns, label in zip(*parts, strict=True):
                    yield Mark(track, start_ns, BEGIN, names[label], it.labels[label][1])
                    yield Mark(track, end_ns, END, "")
        yield from self.single_marks

    def path_of(self, number: int) -> list[str]:
        """The names from the top down to a track."""
        track = self.tracks[number - 1]
        return [*(self.path_of(track.parent) if track.parent != ROOT else []), track.name]

    def _add_name(self, name: str) -> int:
        self.names.append(encodable(name))
        return len(self.names) - 1

    def _add_arrows(self, placed: _PlacedTrace) -> None:
        """Add flows that end in an instant, as Perfetto would draw them to a slice's start."""
        trace = placed.trace
        arrows = match_arrivals(trace, placed.pairing)
        if not len(arrows):
            return
        by_source = np.argsort(arrows.source, kind="stable")
        numbers = self._arrow_count + 1 + np.arange(len(arrows))
        self._arrow_count += len(arrows)
        sources, first, counts = np.unique(
            arrows.source[by_source], return_index=True, return_counts=True
        )
        tag = trace.records.tag[sources]
        is_arrival = tag & KIND_MASK == INSTANT
        placed.left_out[sources[is_arrival]] = True
        own_name = (tag >> KIND_BITS).astype(np.int32) + placed.first_name
        name = np.where(is_arrival, own_name, self._add_name("arrives"))
        value = trace.values.value[np.searchsorted(trace.values.record, sources)]
        for count in np.unique(counts).tolist():
            for rows in in_batches(np.flatnonzero(counts == count)):
                starts = _instants(placed, sources[rows], name[rows])
                starts = replace(starts, valued=np.arange(len(rows)), value=value[rows])
                ids = numbers[first[rows, None] + np.arange(count)]
                self._arrow_batches.append(replace(starts, arrows_from=ids))
        woken = self._woken_names(trace, trace.lanes_of(sources)).repeat(counts)
        for rows in in_batches(np.arange(len(arrows))):
            ends = _instants(placed, arrows.target[by_source[rows]], woken[rows])
            self._arrow_batches.append(replace(ends, arrows_to=numbers[rows, None]))

    def _woken_names(self, trace: Trace, wakers: Array) -> Array:
        """For each of these lanes, the index of the name "woken by ROLE"."""
        lanes, inverse = np.unique(wakers, return_inverse=True)
        index_of = functools.cache(lambda role: self._add_name(f"woken by {role}"))
        return np.array([index_of(trace.role_name(lane)) for lane in lanes.tolist()])[inverse]

    def _add_counted_launches(
        self, trace: Trace, counters: Counters, parent: int, offset_ns: int
    ) -> None:
        lanes, kernels = trace.lanes, [launch.kernel for launch in trace.launches]
        start_ns, end_ns = np.full(len(kernels), np.iinfo(np.int64).max), np.full(len(kernels), -1)
        np.minimum.at(start_ns, lanes.launch, lanes.start_ns + offset_ns)
        np.maximum.at(end_ns, lanes.launch, lanes.end_ns + offset_ns)
        for launch, arguments in enumerate(counters.arguments_of(kernels)):
            start, end = int(start_ns[launch]), int(end_ns[launch])
            if arguments and start <= end:
                track = self.add_track(f"launch {launch + 1} with counters", parent)
                self.add_slice(track, start, end, kernels[launch], arguments)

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


def _instants(placed: _PlacedTrace, rows: Array, name: Array) -> Batch:
    """An instant at the time of each of these records, on its track."""
    track = placed.first_track[placed.trace.lanes_of(rows)] + placed.pairing.track[rows]
    time_ns = placed.trace.records.time_ns[rows] + placed.offset_ns
    none = np.empty(0, np.int64)
    return Batch(track, time_ns, np.full(len(rows), INSTANT, np.uint8), name, none, none)


def in_batches(rows: Array) -> Iterator[Array]:
    """These rows in pieces that a writer can hold at once."""
    return (rows[first : first + _BATCH_RECORDS] for first in range(0, len(rows), _BATCH_RECORDS))


def encodable(name: str) -> str:
    """A name with what UTF-8 cannot hold spelled out."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
