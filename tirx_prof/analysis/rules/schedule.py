"""Findings about how the blocks fill the GPU: a tail wave, idle SMs, and slow blocks."""

from collections.abc import Iterator

import numpy as np

from tirx_prof.analysis.finding import Finding
from tirx_prof.analysis.launch import LaunchView, most
from tirx_prof.capture.model import Array
from tirx_prof.capture.places import WAITS, SiteKind, Work
from tirx_prof.support import text

_SLOW = 1.25  # times the usual block
_OUTLIER = 1.5  # equal blocks with an SM each differ by less
_MOST_NAMED = 4


def find(view: LaunchView) -> Iterator[Finding]:
    """Findings for a tail wave, idle SMs and slow blocks. They need a capture of all blocks."""
    if not view.is_whole or (not view.knows_sms and view.block_start_ns.max() > view.span_ns / 10):
        return
    used, gpu = len(view.sms), view.trace.card
    sm_count = max(gpu.sm_count, used) if gpu else used
    mean_end_ns = float(view.sm_end_ns.mean())
    uneven_ns, idle_ns = view.span_ns - mean_end_ns, mean_end_ns * (1 - used / sm_count)
    tiles = _tiles(view)
    tile_ns = (view.block_end_ns - view.block_start_ns) / tiles
    sm_tiles = np.bincount(view.sm_of, tiles)
    last = int(view.sm_end_ns.argmax())
    slowest = int(np.where(view.sm_of == last, tile_ns, -1).argmax())
    has_more = sm_tiles[last] > sm_tiles.min()
    # The last SM is late either for the extra tile that it got, or for one that took too long.
    excess_ns = (tile_ns[slowest] - np.median(tile_ns)) * tiles[slowest]
    if not has_more or (
        tile_ns[slowest] > _SLOW * np.median(tile_ns) and excess_ns > uneven_ns / 2
    ):
        is_outlier = tile_ns[slowest] > _OUTLIER * np.median(tile_ns) and excess_ns > uneven_ns / 2
        if is_outlier and not _may_have_queued(view, slowest, uneven_ns):
            yield _slow_blocks(view, slowest, tile_ns, uneven_ns)
        uneven_ns = 0
    evidence = [f"{len(view.blocks)} blocks ran on {used} of {sm_count} SMs."]
    if uneven_ns:
        unit = "tile(s)" if tiles.max() > 1 else "block(s)"
        fuller = sm_tiles >= sm_tiles[last]
        evidence.append(
            f"{fuller.sum()} SM(s) ran {sm_tiles[last]:.0f} {unit} or more, and the others ended "
            f"after {text.duration(view.sm_end_ns[~fuller].mean())} on average."
        )
    yield view.finding(
        "tail",
        "A tail wave leaves SMs idle" if uneven_ns > idle_ns else "Some SMs get no work",
        uneven_ns + idle_ns,
        evidence,
        f"a tile size that makes the tiles a multiple of {sm_count} or just under, or split the "
        "last tiles across SMs (split-K, stream-K)."
        if view.does(Work.MMA).any()
        else f"more and smaller blocks, or a multiple of {sm_count} of equal work.",
        view.frames(),
    )


def _tiles(view: LaunchView) -> Array:
    """Each block's number of tiles. A persistent block drains its wgmma once for each tile."""
    if view.does(Work.ISSUES).any():
        return _epilogues(view)
    drains = view.per_lane(view.rows_of([SiteKind.WGMMA], drains=True), view.count)
    waits = view.per_lane(view.rows_of([SiteKind.WGMMA]), view.count)
    is_per_tile = 0 < drains.sum() < 0.4 * waits.sum() and not view.has_losses
    return np.maximum(most(view.block_of, drains * is_per_tile), 1)


def _epilogues(view: LaunchView) -> Array:
    """Each block's passes of the rarest wait of tensor memory's readers that differs by block."""
    rows = view.rows_of([SiteKind.MBARRIER]) & view.does(Work.READS_TMEM)[view.lane]
    counts = (
        most(view.block_of, view.per_lane(rows & (view.region == region), view.count))
        for region in np.unique(view.region[rows])
    )
    varying = [it for it in counts if 0 < it.min() < it.max() and not view.has_losses]
    return min(varying, key=np.sum, default=np.ones(len(view.blocks)))


def _may_have_queued(view: LaunchView, block: int, uneven_ns: float) -> bool:
    """Whether a block may be slow only because others shared its SM.

    Equal blocks that do so differ up to fivefold, but their SMs end within one block's time.
    """
    shares_sm = np.count_nonzero(view.sm_of == view.sm_of[block]) > 1
    usual_ns = np.median(view.block_end_ns - view.block_start_ns)
    return bool(shares_sm and uneven_ns < usual_ns and _relative_passes(view, block) <= _SLOW)


def _relative_passes(view: LaunchView, block: int) -> float:
    """How many regions a block passes, over how many the median block does."""
    passes = np.bincount(view.block_of[view.lane], view.count, len(view.blocks))
    return float(passes[block] / usual) if (usual := np.median(passes)) else 1


def _slow_blocks(view: LaunchView, slowest: int, tile_ns: Array, gain_ns: float) -> Finding:
    length_ns = view.block_end_ns - view.block_start_ns
    usual_ns, late_ns = float(np.median(length_ns)), int(view.block_start_ns[slowest])
    slow = np.flatnonzero(tile_ns > _SLOW * np.median(tile_ns))
    evidence = [
        f"Block {view.blocks[slowest]} took {text.duration(length_ns[slowest])}, against a median "
        f"of {text.duration(usual_ns)}"
        + (f", and started after {text.duration(late_ns)}." if late_ns > gain_ns / 4 else ".")
    ]
    if len(slow) > 1:
        worst = view.blocks[slow[np.argsort(-tile_ns[slow])][:_MOST_NAMED]]
        evidence.append(f"{len(slow)} blocks are slow; the worst are {', '.join(map(str, worst))}.")
    regions, own = len(view.places), view.block_of[view.lane] == slowest
    duration_ns = view.duration_ns * view.workers[view.lane]  # a producer waits for whoever is slow
    if (passes := _relative_passes(view, slowest)) > _SLOW:
        evidence.append(f"It passes {passes:.1f} times as many regions.")
    extra_ns = np.bincount(view.region[own], duration_ns[own], regions) - np.bincount(
        view.region, duration_ns, regions
    ) / len(view.blocks)
    known = np.array([it is not None for it in view.places])
    region = int(np.where(known, extra_ns, -np.inf).argmax())
    is_there = known[region] and extra_ns[region] > (length_ns[slowest] - usual_ns) / 4
    if is_there:
        evidence.append(f"The region that grows most in it is {view.trace.regions[region]}.")
    elif view.rows_of(WAITS).any():
        evidence.append("Its extra time is in its own work, not in waits.")
    return view.finding(
        "slow-block",
        f"Blocks are out of balance: block {view.blocks[slowest]} ends last",
        gain_ns,
        evidence,
        "split the long blocks' work, start them first, or hand out work from a counter.",
        view.frames(region if is_there else None),
    )
