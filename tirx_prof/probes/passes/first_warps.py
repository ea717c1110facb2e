"""Moves the recording of a warpgroup that waits for wgmma out of its first warp.

That warp waits where it issues the next wgmma, and the other three at `wgmma.wait_group`.
"""

from collections.abc import Collection, Mapping, Sequence

from tirx_prof.capture.places import SiteKind
from tirx_prof.capture.stand_ins import StandIn
from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.ir import Stmt
from tirx_prof.probes.passes.reach import Reach
from tirx_prof.probes.passes.statements import wait_kind


def leave_first_warps(
    reach: Reach, leaders: Sequence[int], sites: Mapping[Stmt, str], automatic: Collection[str]
) -> tuple[list[int], tuple[StandIn, ...]]:
    """The lanes' recording threads after the move, and those that stand in for them.

    `sites` gives the region of each statement that a recording thread has to come to. Where it is
    not known which threads do, the author's regions stay with the first thread.
    """
    waits = [here for it, here in reach.of.items() if wait_kind(it) is SiteKind.WGMMA]
    doubtful = reach.unsure.keys() - reach.by_warpgroup
    warps = {it // WARP_THREADS for it in leaders}
    moved, stand_ins = list(leaders), []
    for group, first in enumerate(leaders):
        second = first + WARP_THREADS
        can_move = (
            first % WARPGROUP_THREADS < WARP_THREADS
            and second < len(reach.threads)
            and second // WARP_THREADS not in warps
        )
        if not (can_move and any(here[first] and here[second] for here in waits)):
            continue
        moved[group] = second
        warps.add(second // WARP_THREADS)
        missed = frozenset(
            region
            for it, region in sites.items()
            if reach.of[it][first]
            and (not reach.of[it][second] or (region not in automatic and it in doubtful))
        )
        stand_ins += [StandIn(first, group, missed)] if missed else []
    return moved, tuple(stand_ins)
