"""When the tensor cores of a tcgen05 kernel have no work, from commits and the waits that they end.

A warp only issues these MMAs. They finish in order, and a commit signals an mbarrier once all
before it have. So the MMAs of a commit are done, at the latest, when a wait at its barrier or at
a later commit's ends. Where that leaves doubt, the tensor cores are taken to be busy.
"""

from dataclasses import dataclass

import numpy as np

from tirx_prof.analysis.launch import BARRIER_WAITS, DATA_WAITS, Commits, LaunchView
from tirx_prof.capture.arrows import barriers_reached
from tirx_prof.capture.model import Array
from tirx_prof.capture.places import SiteKind, Work

_LONG_LATENCY = 0.9  # the quantile of the latencies that were seen, for a commit whose own was not


@dataclass(frozen=True)
class Idleness:
    """Intervals in which an MMA issuer has nothing in flight.

    Attributes:
        rows: The issuers' waits in which that happens, as rows of the view.
        start_ns: When it begins in each; it lasts until the wait ends.
        is_first: Whether the wait comes before its lane's first commit.
        issuers: A mask of the lanes that commit MMAs. In a pair, only one block has one.
        issuing_blocks: A mask of the blocks that have one.
        done_ns: For each lane, when its last MMA is done.
    """

    rows: Array
    start_ns: Array
    is_first: Array
    issuers: Array
    issuing_blocks: Array
    done_ns: Array


def find_idleness(view: LaunchView) -> Idleness | None:
    """None if the capture has no commit, or no wait that one ends."""
    if not view.is_timeline or not len((commits := view.commits()).lane):
        return None
    done_ns = _completions(view, commits)
    if done_ns is None:
        return None
    lanes, step_ns = len(view.lanes), 2 * view.span_ns
    issuers = (np.bincount(commits.lane, minlength=lanes) > 0) & view.does(Work.ISSUES)
    waits = view.rows_of([*DATA_WAITS, *BARRIER_WAITS], drains=True)
    rows = np.flatnonzero(waits & issuers[view.lane])
    lane, end_ns = view.lane[rows], (view.start_ns + view.duration_ns)[rows]
    keys = commits.lane * step_ns + commits.time_ns
    last = np.searchsorted(keys, lane * step_ns + view.start_ns[rows], side="right") - 1
    is_first = (last < 0) | (commits.lane[last] != lane)
    start_ns = np.maximum(end_ns - view.blocked_ns[rows], np.where(is_first, 0, done_ns[last]))
    lane_done_ns = np.zeros(lanes)
    np.maximum.at(lane_done_ns, commits.lane, done_ns)
    # What follows a lane's last commit is no wait for work.
    has_next = commits.lane[np.minimum(last + 1, len(keys) - 1)] == lane
    idle = (start_ns < end_ns) & has_next & (last + 1 < len(keys))
    blocks = np.bincount(view.block_of, issuers) > 0
    return Idleness(rows[idle], start_ns[idle], is_first[idle], issuers, blocks, lane_done_ns)


def all_idle_ns(view: LaunchView, idleness: Idleness, chosen: Array) -> Array:
    """For each block, how long all its issuers are idle, one of them in a `chosen` interval."""
    rows, issuers = idleness.rows, np.flatnonzero(idleness.issuers)
    block = view.block_of[np.concatenate([view.lane[rows], issuers])]
    start_ns = np.concatenate([idleness.start_ns, idleness.done_ns[issuers]])
    end_ns = np.concatenate(
        [(view.start_ns + view.duration_ns)[rows], view.block_end_ns[view.block_of[issuers]]]
    )
    time_ns, block = np.concatenate([start_ns, end_ns]), np.tile(block, 2)
    order = np.lexsort((time_ns, block))

    def level(weight: Array) -> Array:
        return np.cumsum(np.concatenate([weight, -weight])[order])[:-1]

    block, count = block[order][:-1], np.bincount(view.block_of, idleness.issuers)
    wanted = level(np.concatenate([chosen, np.zeros(len(issuers), bool)]).astype(np.int64)) > 0
    counts = wanted & (level(np.ones(len(start_ns), np.int64)) == count[block])
    return np.bincount(block[counts], np.diff(time_ns[order])[counts], len(view.blocks))


def shared_with_peers(view: LaunchView, idleness: Idleness, values: Array) -> Array:
    """A value for each block, in which a block without an issuer has its peer's."""
    peer = np.searchsorted(view.blocks, view.blocks ^ 1).clip(max=len(view.blocks) - 1)
    is_led = ~idleness.issuing_blocks & (view.blocks[peer] == view.blocks ^ 1)
    return np.where(is_led, values[peer], values)


def _completions(view: LaunchView, commits: Commits) -> Array | None:
    """For each commit, a time by which its MMAs and all earlier ones of its lane are done."""
    seen_ns, is_exact = _first_passes(view, commits)
    if not np.isfinite(seen_ns).any():
        return None
    # Commits with no wait between them end one batch of MMAs, which takes as long as the last.
    step_ns = 2 * view.span_ns
    wait_keys = np.sort(view.lane * step_ns + view.start_ns)
    waits_before = np.searchsorted(wait_keys, commits.lane * step_ns + commits.time_ns)
    starts_batch = (np.diff(waits_before, prepend=-1) != 0) | (
        np.diff(commits.lane, prepend=-1) != 0
    )
    batch = np.cumsum(starts_batch) - 1
    latency_ns = np.zeros(batch[-1] + 1)
    np.maximum.at(latency_ns, batch[is_exact], (seen_ns - commits.time_ns)[is_exact])
    done_ns = np.minimum(seen_ns, view.block_end_ns[view.block_of[commits.lane]])
    # A role that comes late to its wait tells little of when the MMAs ended; other batches do.
    for region in np.unique(commits.region):
        own = commits.region == region
        if len(known := latency_ns[batch[own]][latency_ns[batch[own]] > 0]):
            late = own & ~is_exact
            longest_ns = np.maximum(np.quantile(known, _LONG_LATENCY), latency_ns[batch[late]])
            done_ns[late] = np.minimum(done_ns[late], commits.time_ns[late] + longest_ns)
    offset_ns = commits.lane * step_ns
    bound_ns = np.minimum.accumulate((seen_ns.clip(max=view.span_ns) + offset_ns)[::-1])[::-1]
    return np.asarray(np.maximum.accumulate(np.minimum(done_ns + offset_ns, bound_ns)) - offset_ns)


def _first_passes(view: LaunchView, commits: Commits) -> tuple[Array, Array]:
    """When a wait at each commit's barrier next ends, and whether it was blocked until then."""
    waits = np.flatnonzero(view.rows_of([SiteKind.MBARRIER]) & (view.barrier >= 0))
    lane = np.concatenate([view.lane[waits], commits.lane])
    rows, number, block = barriers_reached(
        np.concatenate([view.barrier[waits], commits.barrier]),
        view.blocks[view.block_of[lane]],
        np.concatenate([np.zeros(len(waits), bool), commits.in_pair]),
    )
    time_ns = np.concatenate([(view.start_ns + view.duration_ns)[waits], commits.time_ns])
    order = np.lexsort((time_ns[rows], number, block))
    rows, key = rows[order], np.stack([number, block])[:, order]
    positions = np.where(rows < len(waits), np.arange(len(rows)), len(rows) - 1)
    following = np.minimum.accumulate(positions[::-1])[::-1]
    found = (rows >= len(waits)) & (rows[following] < len(waits))
    found &= (key[:, following] == key).all(axis=0)
    commit, wait = rows[found] - len(waits), rows[following[found]]
    seen_ns = np.full(len(commits.lane), np.inf)
    np.minimum.at(seen_ns, commit, time_ns[wait])
    is_exact = np.zeros(len(seen_ns), bool)
    is_exact[commit[(view.blocked_ns[waits[wait]] > 0) & (time_ns[wait] == seen_ns[commit])]] = True
    return seen_ns, is_exact
