"""Finding a warp with nothing to do, which can start the bulk copies of a trace for the others."""

from collections.abc import Collection

from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.codegen.ir import Stmt
from tirx_prof.probes.markers import markers_in
from tirx_prof.probes.passes import statements
from tirx_prof.probes.passes.reach import Reach
from tirx_prof.probes.passes.regions import flatten, has_jump


def find_idle_warp(entry: Stmt, reach: Reach, recording_threads: Collection[int]) -> int | None:
    """The last warp that goes from the kernel's set-up straight to its end, if one surely does.

    At their ends, lanes wait for that warp, and it for them. So it must not wait for them anywhere
    else, and none of them may wait for it to exit.
    """
    steps = list(flatten(entry))
    last = max((at for at, it in enumerate(steps) if _is_block_barrier(it)), default=None)
    if last is None or len(recording_threads) > WARP_THREADS:
        return None
    rest = [inner for step in steps[last + 1 :] for inner in ir.walk(step)]
    if any(map(has_jump, steps[:last])) or any(map(statements.involves_whole_block, rest)):
        return None
    set_up = (inner for step in steps[:last] for inner in ir.walk(step))
    if any(ir.is_loop(it) and markers_in(it) for it in set_up):
        return None
    if any(map(statements.may_exit_unseen, ir.walk(entry))):
        return None
    busy = {thread // WARP_THREADS for thread in recording_threads}
    for it in rest:
        if statements.work_of(it) or statements.wait_kind(it) or ir.is_loop(it):
            busy.update((reach.threads[reach.of[it]] // WARP_THREADS).tolist())
    return max(set(range(len(reach.threads) // WARP_THREADS)) - busy, default=None)


def _is_block_barrier(step: Stmt) -> bool:
    is_plain = not ir.blocks_of(step) and statements.predicate_of(step) is None
    return is_plain and bool(statements.wait_kind(step)) and statements.involves_whole_block(step)
