"""The names of the roles in a kernel whose MMAs are tcgen05's, and so run without a warp."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tirx_prof.capture.model import Array
from tirx_prof.capture.places import Work
from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.ir import Stmt
from tirx_prof.probes.passes import statements
from tirx_prof.probes.passes.reach import Reach

_ROW = 16  # a softmax takes at least so many exponentials in a row of scores; a correction, a few


def name_tcgen05_roles(reach: Reach, work: Sequence[set[Work]]) -> list[str]:
    """Each warp's role, given what each does; nothing if none issues tcgen05 MMAs."""
    if not any(Work.ISSUES in own for own in work):
        return []
    count = functools.partial(_count, reach)
    writes, maxima = count(statements.writes_tmem), count(statements.takes_maximum)
    reads, stores = (np.array([it in own for own in work]) for it in (Work.READS_TMEM, Work.STORES))
    # An epilogue with a sigmoid has exponentials too, but only stores them.
    is_softmax = reads & (count(statements.exponentiates) >= _ROW) & (maxima > 0)
    warpgroup = np.arange(len(work)) * WARP_THREADS // WARPGROUP_THREADS
    is_softmax &= (writes > 0) | ~np.isin(warpgroup, warpgroup[stores & reads])

    def name(warp: int) -> str:
        if Work.ISSUES in work[warp]:
            return "MMA issuer"
        if is_softmax[warp]:
            return "softmax"
        if reads[warp] and writes[warp] and is_softmax.any():
            return "correction"
        if writes[warp] or Work.MMA in work[warp]:
            return "consumer"
        if reads[warp]:
            return "epilogue"
        return "loader" if Work.LOADS in work[warp] else "epilogue" if stores[warp] else "helper"

    return [name(warp) for warp in range(len(work))]


def _count(reach: Reach, does: Callable[[Stmt], bool]) -> Array:
    """For each warp, the statements of a kind that it comes to, with constant loops unrolled."""

    def visit(statement: Stmt) -> Array:
        found = reach.of[statement] * float(does(statement))
        trips = ir.constant(statement.extent) if isinstance(statement, ir.For) else None
        for block in ir.blocks_of(statement):
            found = found + visit(block) * (trips or 1)
        return np.asarray(found)

    by_thread = visit(next(iter(reach.of)))
    return np.maximum.reduceat(by_thread, np.arange(0, len(by_thread), WARP_THREADS))
