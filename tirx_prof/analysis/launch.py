"""One launch of a capture, as the arrays that the rules of a diagnosis work on."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tirx_prof.analysis.finding import Finding, FindingKind
from tirx_prof.capture import places
from tirx_prof.capture.arrows import PASSING_CYCLES
from tirx_prof.capture.events import Events
from tirx_prof.capture.model import Array, Trace
from tirx_prof.capture.places import SiteKind, Work
from tirx_prof.support.frames import Frame

DATA_WAITS = (SiteKind.MBARRIER, SiteKind.POLL, SiteKind.COPY)
BARRIER_WAITS = (SiteKind.BARRIER, SiteKind.CLUSTER, SiteKind.GRID)


@dataclass(frozen=True)
class Commits:
    """Each `tcgen05.commit`, lane after lane in order of time; `barrier` is its value."""

    lane: Array
    region: Array
    time_ns: Array
    barrier: Array
    in_pair: Array


class LaunchView:
    """The lanes, blocks, SMs and regions of one launch, as arrays.

    Lanes, blocks and SMs are numbered from 0, and time runs from the launch's start. A row is one
    pass through a region; in summary mode it is a lane's total, with a `count` and without a start.
    """

    def __init__(self, trace: Trace, events: Events, launch: int) -> None:
        self.trace, self.launch, all_lanes = trace, trace.launches[launch], trace.lanes
        self.lanes = lanes = np.flatnonzero(all_lanes.launch == launch)
        origin_ns = all_lanes.start_ns[lanes].min()
        self.lane_start_ns = all_lanes.start_ns[lanes] - origin_ns
        self.lane_end_ns = all_lanes.end_ns[lanes] - origin_ns
        self.span_ns = max(int(self.lane_end_ns.max()), 1)
        self.group = all_lanes.group[lanes]
        self.blocks, first, self.block_of = np.unique(
            all_lanes.block[lanes], return_index=True, return_inverse=True
        )
        self.block_start_ns = least(self.block_of, self.lane_start_ns)
        self.block_end_ns = most(self.block_of, self.lane_end_ns)
        sm = all_lanes.sm[lanes][first]
        self.knows_sms = bool((sm >= 0).all())
        self.sms, self.sm_of = np.unique(sm if self.knows_sms else self.blocks, return_inverse=True)
        self.sm_start_ns = least(self.sm_of, self.block_start_ns)
        self.sm_end_ns = most(self.sm_of, self.block_end_ns)
        self.is_whole = len(self.blocks) == self.launch.blocks
        self.has_losses = bool(all_lanes.lost[lanes].any())
        self._events, self.origin_ns = events, origin_ns
        self.is_timeline = trace.mode == "trace"
        self._read_rows(events, origin_ns)

    def _read_rows(self, events: Events, origin_ns: int) -> None:
        trace, lanes = self.trace, self.trace.lanes
        position = np.full(len(lanes), -1)
        position[self.lanes] = np.arange(len(self.lanes))
        if self.is_timeline:
            rows = np.flatnonzero((position[events.lane] >= 0) & ~events.instant)
            lane, self.region = events.lane[rows], events.region[rows]
            self.start_ns, self.duration_ns = (
                events.start_ns[rows] - origin_ns,
                events.duration_ns[rows],
            )
            self.count, cycles = np.ones(len(rows), np.int64), events.duration_cycles[rows]
            self.barrier = np.where(events.has_value[rows], events.value[rows], -1)
        else:
            rows = np.flatnonzero(position[trace.sums.lane] >= 0)
            region, duration_ns = trace.summed_regions()
            lane, self.region = trace.sums.lane[rows], region[rows]
            self.count, cycles = trace.sums.count[rows], trace.sums.cycles[rows]
            self.duration_ns = duration_ns[rows]
        self.lane = position[lane]
        self.blocked_ns = blocked_ns(self.duration_ns, cycles, self.count)

    @functools.cached_property
    def places(self) -> list[places.Place | None]:
        """Each region's place, or None. An automatic wait hides the author's one around it."""
        found = {place.region: place for place in self.trace.places if not place.skipped}
        used = {self.trace.regions[region] for region in np.unique(self.region)}
        automatic = any(
            it.automatic and it.kind in places.WAITS for it in map(found.get, used) if it
        )
        return [
            it if it and (it.automatic or not automatic) else None
            for it in map(found.get, self.trace.regions)
        ]

    def rows_of(self, kinds: Collection[SiteKind], drains: bool = False) -> Array:
        """A mask of the rows of these kinds; with `drains`, only of waits for all wgmma."""
        wanted = [bool(it and it.kind in kinds and (it.drains or not drains)) for it in self.places]
        return np.array(wanted, bool)[self.region]

    def commits(self) -> Commits:
        """The instants at which its lanes committed tcgen05 MMAs; none in summary mode."""
        events, kinds = self._events, [it.kind if it and it.drains else None for it in self.places]
        is_commit = np.array([kind in places.ARRIVALS for kind in kinds], bool)
        in_pair = np.array([kind is SiteKind.PAIR_ARRIVAL for kind in kinds], bool)
        rows = np.flatnonzero(is_commit[events.region] & np.isin(events.lane, self.lanes))
        region, lane = events.region[rows], np.searchsorted(self.lanes, events.lane[rows])
        time_ns = events.start_ns[rows] - self.origin_ns
        return Commits(lane, region, time_ns, events.value[rows], in_pair[region])

    def does(self, work: Work) -> Array:
        """A mask of the lanes whose warp does this work."""
        groups = [work in group.work for group in self.launch.groups]
        return np.array(groups)[self.group] if groups else np.zeros(len(self.lanes), bool)

    @functools.cached_property
    def workers(self) -> Array:
        """A mask of the lanes that set the kernel's time: not the producers, which should wait.

        With tcgen05 they are the MMA issuers, which stand for the tensor cores.
        """
        feeds = self.does(Work.LOADS) & ~self.does(Work.STORES)
        choices = (self.does(Work.ISSUES), self.does(Work.MMA), ~feeds, feeds)
        return next(it for it in choices if it.any())

    def per_lane(self, rows: Array, values: Array) -> Array:
        """For each lane, the sum of `values` over its rows in the mask `rows`."""
        return np.bincount(self.lane[rows], values[rows], len(self.lanes))

    def lane_time_ns(self, lanes: Array) -> float:
        """The summed duration of the lanes in a mask."""
        return max(float((self.lane_end_ns - self.lane_start_ns)[lanes].sum()), 1)

    def name(self, lane: int) -> str:
        """A lane's role, with its first warp if the role has other lanes too."""
        role = self.trace.role_name(self.lanes[lane])
        beside = self.lanes[self.block_of == self.block_of[lane]]
        if sum(self.trace.role_name(other) == role for other in beside) == 1:
            return role
        groups, group = self.launch.groups, self.group[lane]
        if not groups:
            return f"{role} {group}"
        warp = groups[group].thread // 32
        is_alone = sum(it.thread // 128 == warp // 4 for it in groups) == 1
        if is_alone and Work.MMA in groups[group].work and warp % 4 == 1:
            warp -= 1  # a warpgroup that waits for wgmma records in its second warp
        return f"{role} at warp {warp}"

    def all_workers_in(self, lane: Array, start_ns: Array, end_ns: Array, weight: Array) -> Array:
        """For each block, how long all workers at once are in intervals of weight 1, none of -1."""
        block = np.tile(self.block_of[lane], 2)
        time_ns = np.concatenate([start_ns, end_ns])
        order = np.lexsort((time_ns, block))
        level, block = np.cumsum(np.concatenate([weight, -weight])[order]), block[order]
        workers = np.maximum(np.bincount(self.block_of, self.workers), 1)
        full = (level == workers[block])[:-1]
        return np.bincount(block[:-1][full], np.diff(time_ns[order])[full], len(self.blocks))

    def gain_ns(self, saved_ns: Array) -> float:
        """How much sooner the last SM would end if each block had that much less of waiting.

        An SM idles only while all its blocks wait, which they are taken to do independently.
        """
        block_ns = np.bincount(self.sm_of, self.block_end_ns - self.block_start_ns)
        share = np.bincount(self.sm_of, np.maximum(saved_ns, 0)) / np.maximum(block_ns, 1)
        resident = block_ns / np.maximum(self.sm_end_ns - self.sm_start_ns, 1)
        overhead, gpu = self.launch.disturbance, self.trace.card
        if overhead and gpu and not self.is_whole:  # other blocks ran beside the recorded ones
            fitting = min(overhead.plain.blocks_per_sm or 1, self.launch.blocks / gpu.sm_count)
            resident = np.maximum(resident, fitting)
        share = np.minimum(share, 1) ** np.maximum(resident, 1)
        return float(
            self.span_ns - (self.sm_end_ns - share * (self.sm_end_ns - self.sm_start_ns)).max()
        )

    def frames(self, region: int | None = None) -> tuple[Frame, ...]:
        """The source frames of a region; without one, those of the line that declares the grid."""
        place = None if region is None else self.places[region]
        return place.frames if place else self.launch.frames

    def finding(
        self,
        kind: FindingKind,
        title: str,
        gain_ns: float,
        evidence: Sequence[str],
        advice: str,
        frames: tuple[Frame, ...],
    ) -> Finding:
        """A finding about this launch, with its gain also as a share of the launch."""
        share = gain_ns / self.span_ns
        return Finding(
            kind, self.launch.label, title, gain_ns, share, tuple(evidence), advice, frames
        )


def blocked_ns(duration_ns: Array, cycles: Array, count: Array | int) -> Array:
    """The time of some waits, less what they take to pass an open barrier."""
    blocked: Array = duration_ns * np.maximum(1 - PASSING_CYCLES * count / np.maximum(cycles, 1), 0)
    return blocked


def most(index: Array, values: Array) -> Array:
    """The largest value for each index; every index up to the largest occurs."""
    found = np.full(index.max() + 1, values.min())
    np.maximum.at(found, index, values)
    return found


def least(index: Array, values: Array) -> Array:
    """The smallest value for each index; every index up to the largest occurs."""
    return -most(index, -values)
