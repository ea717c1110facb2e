"""Findings about what the working lanes wait for: data, a slow role, or each other."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tirx_prof.analysis.finding import Finding
from tirx_prof.analysis.launch import BARRIER_WAITS, DATA_WAITS, LaunchView, blocked_ns, least, most
from tirx_prof.capture import places
from tirx_prof.capture.arrows import Arrows
from tirx_prof.capture.layouts import KIND_BITS
from tirx_prof.capture.model import Array
from tirx_prof.capture.pairing import Pairing
from tirx_prof.capture.places import SiteKind, Work
from tirx_prof.support import text

BUSY = 0.2  # a role that waits for less of its time is the one that sets the pace
_FEWEST_STEPS = 4
_UNEQUAL = 0.2  # of their time; equal warps differ by less in how long they wait


@dataclass(frozen=True)
class Wakeups:
    """A launch's blocked waits: which lane waited where and how long, and which lane woke it."""

    lane: Array
    region: Array
    blocked_ns: Array
    source_lane: Array
    since_arrival_ns: Array

    @classmethod
    def of(cls, view: LaunchView, pairing: Pairing, arrows: Arrows) -> "Wakeups":
        """The wakeups of those arrows of a trace that lie in this launch."""
        records = view.trace.records
        lane, source = view.trace.lanes_of(arrows.target), view.trace.lanes_of(arrows.source)
        own = np.isin(lane, view.lanes)
        ends = arrows.target[own]
        duration_ns, cycles = (
            it[ends] - it[pairing.partner[ends]] for it in (records.time_ns, records.cycles)
        )
        return cls(
            np.searchsorted(view.lanes, lane[own]),
            records.tag[ends] >> KIND_BITS,
            blocked_ns(duration_ns, cycles, 1),
            np.searchsorted(view.lanes, source[own]),
            records.time_ns[ends] - records.time_ns[arrows.source[own]],
        )


def find(view: LaunchView, wakeups: Wakeups) -> Iterator[Finding]:
    """Findings for the workers' waits. A waiting producer has a full pipeline, which is good."""
    if view.does(Work.ISSUES).any():  # an MMA issuer waits when all is well; see rules/tcgen05.py
        return
    # Where nothing is loaded asynchronously, a spin on memory is a barrier between blocks.
    spins = view.rows_of([SiteKind.POLL]) & ~view.does(Work.LOADS).any()
    data = view.rows_of(DATA_WAITS) & ~spins & view.workers[view.lane]
    first = _first_fills(view, data)
    if first.any():
        yield _prologue(view, first)
    if (data & ~first).any():
        yield _starved(view, data & ~first, wakeups)
    barriers = (view.rows_of(BARRIER_WAITS) | spins) & view.workers[view.lane]
    if view.is_timeline and first.any():
        filled_ns = view.per_lane(first, view.start_ns)
        barriers &= view.start_ns > filled_ns[view.lane]
    # Without a timeline, consumers in ping-pong cannot be told from ones that all wait.
    if barriers.any() and (view.is_timeline or not view.does(Work.MMA).any()):
        yield from _barriers(view, barriers)
    if len(np.unique(view.group[view.workers])) > 1 and view.rows_of(places.WAITS).any():
        yield from _slow_worker(view, (data & ~first) | barriers)


def _first_fills(view: LaunchView, data: Array) -> Array:
    """Each lane's first wait for data, if more follow and no wgmma comes before it."""
    first = np.zeros(len(data), bool)
    if view.is_timeline:
        rows = np.flatnonzero(data | view.rows_of([SiteKind.WGMMA]))
        first[rows[np.unique(view.lane[rows], return_index=True)[1]]] = True
    found: Array = first & data & (view.per_lane(data, view.count) >= _FEWEST_STEPS)[view.lane]
    return found


def _prologue(view: LaunchView, first: Array) -> Finding:
    block = view.block_of[view.lane[first]]
    setup_ns = view.start_ns[first] - view.block_start_ns[block]
    saved_ns = np.zeros(len(view.blocks))
    np.maximum.at(saved_ns, block, setup_ns + view.duration_ns[first])
    return view.finding(
        "prologue",
        "The prologue is long",
        view.gain_ns(saved_ns),
        [
            f"A block sets up for {text.duration(setup_ns.mean())}, and then waits "
            f"{text.duration(view.duration_ns[first].mean())} for its first data."
        ],
        "start the first loads before other set-up, prefetch tensor maps, keep blocks for several "
        "tiles, or overlap the launch with the kernel before it (programmatic dependent launch).",
        view.frames(_costliest(view, first)),
    )


def _starved(view: LaunchView, rows: Array, wakeups: Wakeups) -> Finding:
    region = _costliest(view, rows)
    worker = view.trace.role_name(view.lanes[view.lane[rows & (view.region == region)][0]])
    share = view.blocked_ns[rows].sum() / view.lane_time_ns(view.workers)
    evidence = [f"The {worker} lanes are blocked on data for {share:.0%} of their time."]
    gain_ns = view.gain_ns(_all_blocked_ns(view, rows))
    woken = wakeups.region == region
    feeders = view.does(Work.LOADS) & ~view.workers
    if woken.any():
        feeders = view.group == np.bincount(view.group[wakeups.source_lane[woken]]).argmax()
    kinds = {it.kind for it in view.places[region : region + 1] if it}
    if SiteKind.COPY in kinds or not (feeders & ~view.workers).any():
        advice = "keep more loads in flight: more stages, or more blocks on each SM."
        return view.finding(
            "starved",
            f"The {worker} waits for data",
            gain_ns,
            evidence,
            advice,
            view.frames(region),
        )
    feeder = int(np.flatnonzero(feeders)[0])
    name, own = view.name(feeder), view.rows_of(places.WAITS) & feeders[view.lane]
    idle = view.blocked_ns[own].sum() / view.lane_time_ns(feeders)
    if idle < BUSY and own.any():
        evidence.append(f"The {name} is busy for {1 - idle:.0%} of its time, so it sets the pace.")
        return slow_role(view, feeders, gain_ns, evidence)
    if own.any():
        evidence.append(
            f"The {name} is not slow: it is blocked for {idle:.0%} of its time too, so data is "
            "asked for too late, or memory is the limit."
        )
    if woken.any():
        stages = len(np.unique(view.barrier[rows & (view.region == region)]))
        latency = text.duration(np.median(wakeups.since_arrival_ns[woken]))
        evidence.append(
            f"The ring has {stages} stage(s), and data comes {latency} after its request."
        )
    return view.finding(
        "starved",
        f"The {worker} is starved by the {name}: too few stages, or slow loads",
        gain_ns,
        evidence,
        "more stages, or release each stage sooner; if memory is the limit, larger tiles, "
        "multicast or an order of tiles that reuses L2.",
        view.frames(region),
    )


def _barriers(view: LaunchView, rows: Array) -> Iterator[Finding]:
    share = view.blocked_ns[rows].sum() / view.lane_time_ns(view.workers)
    gain_ns = view.gain_ns(_all_blocked_ns(view, rows))
    place = view.places[_costliest(view, rows)]
    # Equal warps never come at the same moment, and one that waits leaves the SM to the others.
    if place and place.kind == SiteKind.BARRIER and gain_ns < _UNEQUAL * view.span_ns:
        return
    yield view.finding(
        "barrier",
        "All recorded warps wait at a barrier for others",
        gain_ns,
        [f"They are at barriers for {share:.0%} of their time."],
        'record every warp (--lanes warp, or lanes="warp") to see which comes late; in a cluster '
        "or a grid, look at the other blocks.",
        view.frames(_costliest(view, rows)),
    )


def _slow_worker(view: LaunchView, rows: Array) -> Iterator[Finding]:
    """A finding for the worker that its peers wait for, whether at a barrier or at the end."""
    early_ns = view.block_end_ns[view.block_of] - view.lane_end_ns
    idle_ns = view.per_lane(rows, view.blocked_ns) + early_ns
    groups = np.unique(view.group[view.workers])
    ranked = sorted(groups, key=lambda group: idle_ns[view.group == group].mean())
    slow, others = view.group == ranked[0], view.group == ranked[-1]
    saved_ns = most(view.block_of, idle_ns * others) - most(view.block_of, idle_ns * slow)
    own, theirs = (
        idle_ns[it].sum() / (view.lane_time_ns(it) + early_ns[it].sum()) for it in (slow, others)
    )
    evidence = [f"It is idle for {own:.0%} of its block's time, and its peers for {theirs:.0%}."]
    if theirs - own >= _UNEQUAL:
        yield slow_role(view, slow, view.gain_ns(saved_ns), evidence)


def slow_role(view: LaunchView, lanes: Array, gain_ns: float, evidence: list[str]) -> Finding:
    """The finding that these lanes hold the others up, at the wait before their longest work."""
    name, frames = view.name(int(np.flatnonzero(lanes)[0])), view.frames()
    rows = np.flatnonzero(view.rows_of(places.WAITS) & lanes[view.lane])
    if view.is_timeline and len(rows):
        lane = view.lane[rows]
        is_last = np.append(np.diff(lane) != 0, True)
        next_ns = np.where(is_last, view.lane_end_ns[lane], np.roll(view.start_ns[rows], -1))
        gaps_ns = np.bincount(view.region[rows], next_ns - (view.start_ns + view.duration_ns)[rows])
        region = int(gaps_ns.argmax())
        share, frames = gaps_ns[region] / view.lane_time_ns(lanes), view.frames(region)
        evidence = [*evidence, f"{share:.0%} of its time is in the code that follows this wait."]
    return view.finding(
        "slow-role",
        f"Roles are out of balance: the {name} holds the others up",
        gain_ns,
        evidence,
        "move some of its work to the roles that wait, or give it more warps; PC samples show "
        "its slow lines.",
        frames,
    )


def _all_blocked_ns(view: LaunchView, rows: Array) -> Array:
    """For each block, how long all its workers are blocked at once in these rows."""
    if not view.is_timeline:
        own_ns = np.where(view.workers, view.per_lane(rows, view.blocked_ns), np.inf)
        return np.nan_to_num(least(view.block_of, own_ns), posinf=0)
    end_ns = (view.start_ns + view.duration_ns)[rows]
    ones = np.ones(len(end_ns), np.int64)
    return view.all_workers_in(view.lane[rows], end_ns - view.blocked_ns[rows], end_ns, ones)


def _costliest(view: LaunchView, rows: Array) -> int:
    return int(np.bincount(view.region[rows], view.blocked_ns[rows] + 1e-9).argmax())
