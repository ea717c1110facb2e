"""Findings for tcgen05 kernels: what the MMA issuer waits for while the tensor cores have no work.

That warp runs ahead of the tensor cores, so its waits alone say nothing.
"""

from collections.abc import Iterator

import numpy as np

from tirx_prof.analysis import tensor_cores
from tirx_prof.analysis.finding import Finding
from tirx_prof.analysis.launch import LaunchView
from tirx_prof.analysis.rules.waiting import BUSY, Wakeups, slow_role
from tirx_prof.analysis.tensor_cores import Idleness, all_idle_ns, find_idleness
from tirx_prof.capture.model import Array
from tirx_prof.capture.places import WAITS, Work
from tirx_prof.support import text

_MOSTLY = 0.8  # of a block's time, for which the tensor cores of a healthy kernel have work
_FEWEST_STEPS = 4


def find(view: LaunchView, wakeups: Wakeups) -> Iterator[Finding]:
    """A finding for each role that leaves the tensor cores idle, and for a block's two ends."""
    idle = find_idleness(view)
    if idle is None:
        return
    region = view.region[idle.rows]
    wakers = np.array([_waker(view, wakeups, it) for it in range(len(view.places))])[region]
    steps = view.per_lane(view.rows_of(WAITS), view.count)[view.lane[idle.rows]]
    is_prologue = idle.is_first & (steps >= _FEWEST_STEPS)
    if is_prologue.any():
        yield _prologue(view, idle, is_prologue)
    roles = np.array([_role(view, it) for it in range(-1, view.group.max() + 1)])[wakers + 1]
    for role in np.unique(roles[~is_prologue]):
        chosen = (roles == role) & ~is_prologue
        lanes = np.isin(view.group, wakers[chosen])
        yield _waiting_for(view, idle, chosen, lanes)
    yield _last_epilogue(view, idle)


def are_busy(view: LaunchView) -> bool:
    """Whether the tensor cores are known to have work for most of a block's time."""
    idle = find_idleness(view)
    return idle is not None and _idle_share(view, idle) < 1 - _MOSTLY


def note(view: LaunchView) -> str:
    """What the diagnosis knows of the tensor cores' time, or why it knows nothing."""
    if (idle := find_idleness(view)) is None:
        return "waits are not judged: with tcgen05, that needs a trace with the commits' arrivals"
    return (
        f"the tensor cores have no work for at least {_idle_share(view, idle):.0%} of a block's "
        "time; the rules for tcgen05 have not been tried on a Blackwell GPU"
    )


def _idle_share(view: LaunchView, idle: Idleness) -> float:
    idle_ns = all_idle_ns(view, idle, np.ones(len(idle.rows), bool)) + _last_idle_ns(view, idle)
    return float(
        idle_ns.sum() / max((view.block_end_ns - view.block_start_ns)[idle.issuing_blocks].sum(), 1)
    )


def _waker(view: LaunchView, wakeups: Wakeups, region: int) -> int:
    """The group of lanes whose arrivals end most of the issuers' time in a wait, or -1."""
    own = (wakeups.region == region) & view.workers[wakeups.lane]
    if not own.any():
        return -1
    return int(np.bincount(view.group[wakeups.source_lane[own]], wakeups.blocked_ns[own]).argmax())


def _role(view: LaunchView, group: int) -> str:
    lanes = view.lanes[view.group == group]
    return view.trace.role_name(lanes[0]).partition(" (")[0] if len(lanes) else ""


def _gain_ns(view: LaunchView, idle: Idleness, saved_ns: Array) -> float:
    return view.gain_ns(tensor_cores.shared_with_peers(view, idle, saved_ns))


def _mean(idle: Idleness, saved_ns: Array) -> str:
    return text.duration(saved_ns[idle.issuing_blocks].mean())


def _costliest(view: LaunchView, idle: Idleness, chosen: Array) -> int:
    rows = idle.rows[chosen]
    idle_ns = (view.start_ns + view.duration_ns)[rows] - idle.start_ns[chosen]
    return int(np.bincount(view.region[rows], idle_ns).argmax())


def _prologue(view: LaunchView, idle: Idleness, chosen: Array) -> Finding:
    rows = idle.rows[chosen]
    first_ns = view.block_end_ns.astype(float)
    starts_ns = np.where(idle.issuers, view.lane_start_ns, np.inf)
    np.maximum.at(starts_ns, view.lane[rows], (view.start_ns + view.duration_ns)[rows])
    np.minimum.at(first_ns, view.block_of, starts_ns)
    saved_ns = (first_ns - view.block_start_ns) * idle.issuing_blocks
    return view.finding(
        "prologue",
        "The prologue is long",
        _gain_ns(view, idle, saved_ns),
        [f"A block issues its first MMA after {_mean(idle, saved_ns)}."],
        "start the first loads before tensor memory is allocated, prefetch tensor maps, keep "
        "blocks for several tiles, or overlap the launch with the kernel before it.",
        view.frames(_costliest(view, idle, chosen)),
    )


def _waiting_for(view: LaunchView, idle: Idleness, chosen: Array, lanes: Array) -> Finding:
    """The finding for idle time in the waits that these lanes end, which are none if unknown."""
    saved_ns = all_idle_ns(view, idle, chosen)
    gain_ns, frames = _gain_ns(view, idle, saved_ns), view.frames(_costliest(view, idle, chosen))
    evidence = [
        f"For {_mean(idle, saved_ns)} of each block, the MMA issuer waits here with all its "
        "MMAs done."
    ]
    if not lanes.any() or (view.workers[lanes].any() and not view.does(Work.LOADS)[lanes].all()):
        advice = "have the next MMAs' operands ready, and issue them, before the last ones end."
        return view.finding("drain", "The tensor cores run dry", gain_ns, evidence, advice, frames)
    name = _role(view, view.group[lanes][0])
    blocked_ns = view.blocked_ns[view.rows_of(WAITS) & lanes[view.lane]].sum()
    busy = 1 - blocked_ns / view.lane_time_ns(lanes)
    if name == "epilogue":
        evidence.append("It waits for the epilogue to free an accumulator.")
        advice = (
            "keep a second accumulator in tensor memory, or release this one as soon as it has "
            "been read; if there are two, the epilogue takes longer than a tile's MMAs."
        )
        title = "The epilogue is not overlapped"
        return view.finding("epilogue", title, gain_ns, evidence, advice, frames)
    is_self = view.workers[lanes].any()
    if busy > 1 - BUSY and not is_self:
        evidence.append(f"The {name} is busy for {busy:.0%} of its time, so it sets the pace.")
        return slow_role(view, lanes, gain_ns, evidence)
    if view.does(Work.READS_TMEM)[lanes].any() and not is_self:
        evidence.append(
            f"The {name} is blocked for {1 - busy:.0%} of its time too: they alternate."
        )
        advice = f"keep a second tile in flight, whose MMAs run during this one's {name}."
        title = f"The tensor cores wait for the {name}"
        return view.finding("drain", title, gain_ns, evidence, advice, frames)
    if not is_self:
        evidence.append(
            f"The {name} is not slow: it is blocked for {1 - busy:.0%} of its time too."
        )
    return view.finding(
        "starved",
        "The tensor cores are starved: too few stages, or slow loads",
        gain_ns,
        evidence,
        "more stages; if memory is the limit, larger tiles, pairs of blocks (cta_group::2), "
        "multicast or an order of tiles that reuses L2.",
        frames,
    )


def _last_idle_ns(view: LaunchView, idle: Idleness) -> Array:
    """For each block with an issuer, the time from its last MMA to its end."""
    done_ns = np.zeros(len(view.blocks))
    np.maximum.at(done_ns, view.block_of, idle.done_ns * idle.issuers)
    return np.where(done_ns > 0, np.maximum(view.block_end_ns - done_ns, 0), 0)


def _last_epilogue(view: LaunchView, idle: Idleness) -> Finding:
    saved_ns = _last_idle_ns(view, idle)
    commits = view.commits()
    return view.finding(
        "epilogue",
        "The last epilogue is not overlapped",
        _gain_ns(view, idle, saved_ns),
        [f"A block goes on for {_mean(idle, saved_ns)} after its last MMA."],
        "keep blocks for several tiles, with two accumulators, or fit two blocks on an SM.",
        view.frames(int(commits.region[commits.time_ns.argmax()])),
    )
