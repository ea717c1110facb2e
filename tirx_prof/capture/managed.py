"""Decoding the buffers of the managed form."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tirx_prof.capture.clock import GlobalTimer, SmClocks
from tirx_prof.capture.layouts import END_SM_SHIFT, KIND_BITS, ROLE_SHIFT, Header, PacketLayout, Sum
from tirx_prof.capture.model import (
    Array,
    Lanes,
    Launch,
    Mode,
    Records,
    RegionTotals,
    Site,
    Storage,
    Trace,
    Values,
    starts_of,
)
from tirx_prof.capture.packets import unpack
from tirx_prof.capture.stand_ins import StandIn, StandInMerger
from tirx_prof.support.errors import MarkerError


@dataclass(frozen=True)
class Encoding:
    """How a kernel's probes keep their records, and what the stored words mean.

    Attributes:
        fallback_reason: Why a trace is not staged in shared memory, where that would be faster.
        shared_end_bytes: The dynamic shared memory with the staging, if there is one.
        packets: A trace's layouts, by their number.
        sites: Those of a summary, in the order of their `cells`.
        narrow_sites: Those whose sums have 32 bits.
        counted_by: For each site, the one that holds its count.
    """

    storage: Storage
    fallback_reason: str | None = None
    shared_end_bytes: int = 0
    packets: tuple[PacketLayout, ...] = ()
    sites: tuple[Site, ...] = ()
    cells: int = 0
    narrow_sites: tuple[int, ...] = ()
    counted_by: tuple[int, ...] = ()


@dataclass(frozen=True)
class LaunchBuffer:
    """What one launch recorded, copied from the GPU without the buffer's unused capacity."""

    launch: Launch
    blocks: Array  # the grid's index of each recorded block
    headers: Array  # int64, a row for each recording thread of those blocks
    words: Array  # int64, the stored words of one lane after the other
    regions: tuple[str, ...]  # those that some recording thread should reach
    encoding: Encoding
    roles: tuple[int, ...] = ()  # for each lane of a block, unless it names its own
    stand_ins: tuple[StandIn, ...] = ()


def decode_managed(
    buffers: Sequence[LaunchBuffer],
    *,
    mode: Mode,
    regions: tuple[str, ...],
    roles: tuple[str, ...],
    timer: GlobalTimer,
    max_records: int | None = None,
    device: str | None = None,
) -> Trace:
    """One trace from the launches of one call. Lanes keep their first `max_records`."""
    started = [h[h[:, Header.END_NS] != 0, Header.START_NS] for h in (b.headers for b in buffers)]
    if not any(map(len, started)):
        raise MarkerError(
            "no lane was recorded: no thread is a leader, or no chosen block is in the grid"
        )
    origin_ns = int(np.concatenate(started).min())
    sites = tuple(dict.fromkeys(site for buffer in buffers for site in buffer.encoding.sites))
    parts: list[_Decoder] = []
    for index, buffer in enumerate(buffers):
        part = _Decoder(buffer, origin_ns, timer)
        if mode == "summary":
            part.read_sums(sites, sum(len(p.lanes) for p in parts))
        else:
            part.read_records(regions, max_records, sum(len(p.records) for p in parts))
        part.lanes = dataclasses.replace(part.lanes, launch=np.full(len(part.lanes), index))
        parts.append(part)
    lanes = Lanes.concatenate([part.lanes for part in parts])
    records = Records.concatenate([part.records for part in parts])
    # Averaging the timer's readings can put the first start a few ns off zero.
    first_ns = int(lanes.start_ns.min())
    return Trace(
        layout="managed",
        mode=mode,
        regions=regions,
        roles=roles,
        sites=sites,
        launches=tuple(buffer.launch for buffer in buffers),
        lanes=dataclasses.replace(
            lanes, start_ns=lanes.start_ns - first_ns, end_ns=lanes.end_ns - first_ns
        ),
        records=dataclasses.replace(records, time_ns=records.time_ns - first_ns),
        values=Values.concatenate([part.values for part in parts]),
        sums=RegionTotals.concatenate([part.sums for part in parts]),
        origin_ns=origin_ns + first_ns,
        device=device,
        warnings=tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )


class _Decoder:
    """Decodes one launch."""

    def __init__(self, buffer: LaunchBuffer, origin_ns: int, timer: GlobalTimer) -> None:
        self._buffer, self._origin_ns, self._timer = buffer, origin_ns, timer
        self.warnings: list[str] = []
        self.lanes, self.records = Lanes.of(0), Records.of(0)
        self.values, self.sums = Values.of(0), RegionTotals.of(0)
        headers = buffer.headers
        leaders, has_ended = headers[:, Header.LEADERS], headers[:, Header.END_NS] != 0
        if (leaders > 1).any():
            lane = int(np.argmax(leaders > 1))
            raise MarkerError(
                f"{self._describe(lane)} has {leaders[lane]} recording threads; "
                "`leader` must hold in one thread of each lane"
            )
        self._leave_out(
            ~has_ended & (leaders > 0),
            "left the kernel by a way that the pass cannot see, such as inline PTX",
        )
        # A block that was suspended can resume on another SM, whose clock is unrelated.
        moved = has_ended & (
            (headers[:, Header.START_SM] != headers[:, Header.END_FACTS] >> END_SM_SHIFT & 0xFFFF)
            | (headers[:, Header.END_CYCLES] < headers[:, Header.START_CYCLES])
        )
        self._leave_out(moved, "moved to another SM, as happens when processes share a GPU")
        kept = has_ended & ~moved
        if moved.any() and not kept.any():
            raise MarkerError(self.warnings[-1])
        self._index, self._headers = np.flatnonzero(kept), headers[kept]
        stored = headers[:, Header.WORDS_STORED]
        self._words = buffer.words if kept.all() else buffer.words[np.repeat(kept, stored)]

    def read_records(self, regions: tuple[str, ...], cap: int | None, first_record: int) -> None:
        """Decode the words of trace mode into `lanes`, `records` and `values`."""
        if not len(self._headers):
            return
        headers = self._headers
        found = unpack(self._words, headers, self._buffer.encoding.packets)
        clocks = self._fit_clocks(found.sync_lane, found.sync_cycles, found.sync_ns)
        if len(found.unsure_lanes):
            self.warnings.append(
                f"{len(found.unsure_lanes)} lane(s) had several long waits in a row, one of more "
                "than 2^32 cycles, and that many may be given to the wrong one; the first is "
                f"{self._describe(int(self._index[found.unsure_lanes[0]]))}"
            )
        zero = headers[:, Header.START_CYCLES] + clocks.shift(headers[:, Header.START_SM])
        time_ns = clocks.to_ns(found.cycles + zero[found.lane])
        records = Records.of(len(time_ns), tag=found.tag, time_ns=time_ns, cycles=found.cycles)
        values = Values.of(len(found.carriers), record=found.carriers, value=found.values)
        counts = np.bincount(found.lane, minlength=len(headers))
        reached = headers[:, Header.END_FACTS] & (1 << END_SM_SHIFT) - 1
        self._read_lanes(clocks, counts, reached - counts)
        if merger := self._merger():
            records, values = merger.records(records, values, regions)
            self.lanes = merger.lanes
        if cap is not None:
            records, values = self._keep_first(cap, records, values)
        self.records = records
        self.values = dataclasses.replace(values, record=values.record + first_record)
        if not self.lanes.lost.any():
            seen = np.flatnonzero(np.bincount(self.records.tag)) >> KIND_BITS
            self._check_reached({regions[event] for event in seen})

    def _keep_first(self, cap: int, records: Records, values: Values) -> tuple[Records, Values]:
        counts = self.lanes.records
        kept = np.arange(len(records)) - np.repeat(starts_of(counts)[:-1], counts) < cap
        beyond = np.maximum(counts - cap, 0)
        self.lanes = dataclasses.replace(
            self.lanes, records=counts - beyond, lost=self.lanes.lost + beyond
        )
        values = values.take(kept[values.record])
        renumbered = dataclasses.replace(values, record=np.cumsum(kept)[values.record] - 1)
        return records.take(kept), renumbered

    def _merger(self) -> StandInMerger | None:
        starts, stand_ins = self._headers[:, Header.START_CYCLES], self._buffer.stand_ins
        return StandInMerger(self.lanes, starts, self._groups, stand_ins) if stand_ins else None

    @property
    def _lane_cycles(self) -> Array:
        cycles: Array = self._headers[:, Header.END_CYCLES] - self._headers[:, Header.START_CYCLES]
        return cycles

    def read_sums(self, all_sites: tuple[Site, ...], first_lane: int) -> None:
        """Decode the words of summary mode into `lanes` and `sums`."""
        if not len(self._headers):
            return
        none = np.zeros(0, np.int64)
        self._read_lanes(self._fit_clocks(none, none, none), 0, 0)
        encoding = self._buffer.encoding
        sites = encoding.sites
        cells = self._words.reshape(len(self._headers), -1, len(Sum))
        sums, opened = cells[:, : len(sites)], cells[:, len(sites) :, 0]
        counts = sums[:, list(encoding.counted_by), Sum.COUNT]
        balanced = opened == 0 if opened.shape == counts.shape else np.ones(counts.shape, bool)
        for index in np.flatnonzero(~balanced.all(axis=0)):
            self._leave_out(
                self._index[~balanced[:, index]],
                f"did not end {sites[index].name!r} as often as they began it",
                "that region's totals",
            )
        if len(narrow := np.array(encoding.narrow_sites, np.int64)):
            too_long = np.flatnonzero(self._lane_cycles >> 32)
            balanced[np.ix_(too_long, narrow)] = False
            why = 'ran for more than 2^32 cycles, which only mode="trace" can time'
            self._leave_out(self._index[too_long], why, "their busiest automatic regions")
        lane, site = np.nonzero(balanced & (counts > 0))
        totals = RegionTotals.of(
            len(lane),
            lane=lane,
            site=np.array([all_sites.index(s) for s in sites], np.int64)[site],
            cycles=sums[lane, site, Sum.CYCLES],
            count=counts[lane, site],
        )
        if merger := self._merger():
            totals, self.lanes = merger.sums(totals, [it.name for it in all_sites]), merger.lanes
        self.sums = dataclasses.replace(totals, lane=totals.lane + first_lane)
        reached = (counts > 0).any(axis=0) | ~balanced.all(axis=0)
        self._check_reached({sites[index].name for index in np.flatnonzero(reached)})

    def _fit_clocks(self, lane: Array, cycles: Array, ns: Array) -> SmClocks:
        """Fit the SMs' clocks to the headers and these syncs, timed from their lanes' starts."""
        headers = self._headers

        def joined(synced: Array, start: Header, end: Header) -> Array:
            return np.concatenate(
                [synced + headers[lane, start], headers[:, start], headers[:, end]]
            )

        clocks = SmClocks(
            joined(0 * lane, Header.START_SM, Header.START_SM),
            joined(cycles, Header.START_CYCLES, Header.END_CYCLES),
            joined(ns, Header.START_NS, Header.END_NS) - self._origin_ns,
            self._timer,
        )
        if clocks.is_nominal:
            self.warnings.append(
                f"{self._buffer.launch.kernel} ended within two ticks of the global timer, so "
                "nanoseconds assume the GPU's nominal clock; cycles are exact"
            )
        elif clocks.is_rough:
            self.warnings.append(
                f"{self._buffer.launch.kernel} lasts few ticks of this GPU's global timer, so "
                f"nanoseconds are only good to about {self._timer.tick_ns}; cycles are exact"
            )
        return clocks

    def _read_lanes(self, clocks: SmClocks, records: Array | int, lost: Array | int) -> None:
        headers = self._headers
        position, group = np.divmod(self._index, self._groups)
        role = (headers[:, Header.END_FACTS] >> ROLE_SHIFT) - 1
        if self._buffer.roles:
            roles = np.array([*self._buffer.roles, *(-1 for _ in self._buffer.stand_ins)])
            role = np.where(role < 0, roles[group], role)
        shift = clocks.shift(headers[:, Header.START_SM])
        self.lanes = Lanes.of(
            len(headers),
            block=self._buffer.blocks[position],
            group=group,
            sm=headers[:, Header.START_SM],
            role=role,
            start_ns=clocks.to_ns(headers[:, Header.START_CYCLES] + shift),
            end_ns=clocks.to_ns(headers[:, Header.END_CYCLES] + shift),
            cycles=self._lane_cycles,
            records=records,
            lost=lost,
        )

    def _check_reached(self, seen: set[str]) -> None:
        if missing := [name for name in self._buffer.regions if name not in seen]:
            self.warnings.append(
                f"{self._buffer.launch.kernel}: no recording thread reached "
                f"{', '.join(map(repr, missing))}; if other threads did, choose "
                'CudaProfiler(lanes="warp") or a leader'
            )

    def _leave_out(self, lanes: Array, why: str, what: str = "their records") -> None:
        chosen = np.flatnonzero(lanes) if lanes.dtype == bool else lanes
        if len(chosen):
            self.warnings.append(
                f"{len(chosen)} lane(s) {why}, so {what} are left out; "
                f"the first is {self._describe(int(chosen[0]))}"
            )

    def _describe(self, lane: int) -> str:
        position, group = divmod(lane, self._groups)
        launch = self._buffer.launch
        block = self._buffer.blocks[position]
        return f"{launch.lane_unit} {group} of block {block} of {launch.kernel}"

    @property
    def _groups(self) -> int:
        return len(self._buffer.headers) // len(self._buffer.blocks)
