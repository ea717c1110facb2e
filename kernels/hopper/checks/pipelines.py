"""Rules for a pipeline: that it is published, and that its ends keep in step."""

import math
import re
from collections.abc import Mapping

import numpy as np

from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARPGROUP_THREADS
from tirx_prof.kernels.hopper.checks.events import Event, Kind, Ring, at_line, warn_at
from tirx_prof.kernels.hopper.checks.kernel import Choice, Course, Kernel, Step, names_in, steps_in
from tirx_prof.support.errors import CompileError

_MANY = 1 << 20  # the iterations of a loop whose count comes at run time
_BLOCK_SYNC = re.compile(r"(cta|cluster|grid|storage|warpgroup)_sync|syncthreads|\.bar|func_call")
_STEPS = (
    *(Kind.ACQUIRE, Kind.EXPECT, Kind.WRITER_ADVANCE),
    *(Kind.WAIT, Kind.RELEASE, Kind.READER_ADVANCE),
)
# What an end may not do more and more often than another thing, and the remedy.
_PAIRS = (
    (Kind.EXPECT, Kind.WRITER_ADVANCE, "the writer stays on one stage; call advance() after each"),
    (Kind.EXPECT, Kind.ACQUIRE, "this overwrites stages that are in use; call acquire() first"),
    (Kind.RELEASE, Kind.READER_ADVANCE, "stages are released more often than the reader advances; "
     "call release() and advance() once for each"),
    (Kind.RELEASE, Kind.WAIT, "stages are released without a wait; call wait() before using each"),
)  # fmt: skip


def check(kernel: Kernel) -> None:
    """Raise a `CompileError` or give a `CompileWarning` for each mistake."""
    for created in kernel.of_kind(Kind.PIPELINE):
        ring = created.subject
        if ring.cluster > 1 and not kernel.entry.in_cluster:
            message = f"the kernel has no clusters; declare T.cta_id_in_cluster([{ring.cluster}])"
            raise CompileError(at_line(created, message))
        _check_published(kernel, created)
        if _is_used_directly(kernel, ring):
            continue
        _check_one_writer(kernel, ring)
        _check_starts(kernel, created)
        steps = [it for kind in _STEPS for it in kernel.of_kind(kind, ring)]
        loads = [it for it in kernel.of_kind(Kind.LOAD) if _signals(kernel, it, ring)]
        courses = list(kernel.courses(steps + loads))
        if ring.cluster == 1 and len({kernel.threads_at(it).tobytes() for it in loads}) == 1:
            for course in courses:
                _check_bytes(course)
        if all(_check_steps(kernel, ring, course) for course in courses):
            _check_consumers(kernel, created, courses)


def _check_published(kernel: Kernel, created: Event) -> None:
    for wait in filter(kernel.is_sure, kernel.of_kind(Kind.WAIT, created.subject)[:1]):
        syncs = [
            *(it.statements[0] for it in kernel.of_kind(Kind.PUBLISH)),
            *(it for it in kernel.own if _BLOCK_SYNC.search(ir.op_name(it))),
        ]
        between = [
            it for it in syncs if kernel.is_before(created, it) and kernel.is_before(it, wait)
        ]
        informed = np.any([kernel.reach.of[it] for it in between], axis=0)
        if kernel.threads > 32 and (kernel.threads_at(wait) & ~informed)[1:].any():
            message = (
                "this pipeline is used before its barriers are published; after creating all "
                "pipelines, have all threads call publish()"
            )
            raise CompileError(at_line(created, message))


def _is_used_directly(kernel: Kernel, ring: Ring) -> bool:
    """Whether the author's own statements use the ring's barriers, which no event then shows."""
    for it in kernel.own:
        if isinstance(it, ir.Evaluate) and not ir.op_name(it).startswith("tirx.prof."):
            names = kernel.mentions(it)
            if any(name in kernel.aliases for name in names):
                names = set(names_in(kernel.resolved(it.value)))
            if ring.full in names or ring.empty in names:
                return True
    return False


def _signals(kernel: Kernel, load: Event, ring: Ring) -> bool:
    return ring.full in set(names_in(kernel.resolved(load.subject)))


def _check_one_writer(kernel: Kernel, ring: Ring) -> None:
    for event in filter(kernel.is_sure, kernel.of_kind(Kind.EXPECT, ring)):
        if (count := kernel.threads_at(event).sum()) > 1:
            message = f"{count} threads fill this stage; put the writer under `if thread == 0:`"
            raise CompileError(at_line(event, message))


def _check_starts(kernel: Kernel, created: Event) -> None:
    """An end is made once, and a reader waits before its first MMA."""
    outer = set(kernel.around(created))
    for end in kernel.of_kind(Kind.END, created.subject):
        if any(ir.is_loop(it) and it not in outer for it in kernel.around(end)):
            warn_at(
                end, "this goes back to the first stage in each iteration; make it before the loop"
            )
        waits = [it for it in kernel.of_kind(Kind.WAIT) if it.stage.same_as(end.stage)]
        for mma in kernel.of_kind(Kind.MMA) if len(waits) == 1 else ():
            reads = any(end.stage in set(names_in(kernel.resolved(it))) for it in mma.tiles)
            is_alone = len(kernel.of_kind(Kind.WAIT, created.subject)) == 1
            is_alike = set(kernel.branches_around(mma)) <= set(kernel.branches_around(waits[0]))
            if reads and is_alone and is_alike and kernel.is_before(mma, waits[0]):
                warn_at(mma, "this MMA reads its stage before the wait for it; call wait() first")
                break


def _check_bytes(course: Course) -> None:
    """Between an `expect` and the next `advance`, the loads must bring what was announced."""
    start = None
    for index, it in enumerate(course):
        if not isinstance(it, Step):
            for inner in it.ways if isinstance(it, Choice) else (it.first,):
                _check_bytes(inner)
        elif it.event.kind is Kind.EXPECT:
            start, expect = index, it.event
        elif it.event.kind is Kind.WRITER_ADVANCE and start is not None:
            stretch, start = course[start + 1 : index], None
            sizes = {
                s.event: s.event.amount for s in steps_in(stretch) if s.event.kind is Kind.LOAD
            }
            expected = ir.constant(expect.amount)
            if not sizes or expected is None or None in sizes.values():
                continue
            loaded = _least(stretch, sizes)
            if expected != loaded == -_least(stretch, {e: -size for e, size in sizes.items()}):
                message = (
                    f"the stage expects {expected} bytes, but its loads bring {loaded}; pass the "
                    "copies to the writer's load(), which counts them"
                )
                raise CompileError(at_line(expect, message))


def _check_steps(kernel: Kernel, ring: Ring, course: Course) -> bool:
    """Warn if one role's calls drift apart; returns whether they do not."""
    events = [it.event for it in steps_in(course)]

    def outruns(more: Kind, fewer: Kind) -> bool:
        weights = _weights(course, more, fewer)
        return _least(course, weights) > 0 and _least(course, weights, _MANY) > ring.stages

    def first(kind: Kind) -> Event:
        return next(it for it in events if it.kind is kind)

    for more, fewer, message in _PAIRS:
        if outruns(more, fewer):
            warn_at(first(more), message)
            return False
    releases = kernel.of_kind(Kind.RELEASE, ring)
    is_own_task = not releases or any(it.kind is Kind.RELEASE for it in events)
    if is_own_task and all(outruns(it, Kind.RELEASE) for it in (Kind.WAIT, Kind.READER_ADVANCE)):
        remedy = (
            "after the last wgmma_wait() of a tile, release its last stage too"
            if releases
            else "call release() once the MMAs that read a stage are done"
        )
        message = f"some stages are never released, so the writer will wait for ever; {remedy}"
        warn_at(first(Kind.WAIT), message)
        return False
    return True


def _check_consumers(kernel: Kernel, created: Event, courses: list[Course]) -> None:
    ring = created.subject
    releases = kernel.of_kind(Kind.RELEASE, ring)
    acquired = (_least(it, _weights(it, Kind.ACQUIRE), _MANY) for it in courses)
    if not releases or max(acquired) <= ring.stages or not all(map(kernel.is_sure, releases)):
        return
    arrive = [list(ir.walk(it.statements[-1]))[-1] for it in releases]
    arriving = np.any([kernel.reach.of[it] for it in arrive], axis=0).sum()
    if arriving == ring.consumers * ring.cluster or any(it in kernel.reach.unsure for it in arrive):
        return
    for course in courses:
        if any(it.event.kind is Kind.RELEASE for it in steps_in(course)):
            # Warpgroups that take turns skip stages, and then fewer release each one.
            for other in (Kind.WAIT, Kind.READER_ADVANCE):
                for pair in ((Kind.RELEASE, other), (other, Kind.RELEASE)):
                    if _least(course, _weights(course, *pair)) == -math.inf:
                        return
    warpgroups = arriving // ring.cluster
    fate = "hang" if warpgroups < ring.consumers else "overwrite stages that are in use"
    message = (
        f"the pipeline has consumers={ring.consumers}, but {warpgroups} of the "
        f"{kernel.threads // WARPGROUP_THREADS} warpgroups release each stage, so the writer would "
        f"{fate}; pass the number of warpgroups that read, and the thread's index in the block"
    )
    raise CompileError(at_line(created, message))


def _weights(course: Course, more: Kind, fewer: Kind | None = None) -> dict[Event, int]:
    signs = {more: 1, fewer: -1}
    return {it.event: signs[it.event.kind] for it in steps_in(course) if it.event.kind in signs}


def _least(course: Course, weights: Mapping[Event, int], iterations: int | None = None) -> float:
    """The least sum of weights on any way through a course.

    A loop without a constant count runs that many `iterations`, or else any number of times.
    """
    total: float = 0
    for it in course:
        if isinstance(it, Step):
            total += -math.inf if it.event.kind is Kind.JUMP else weights.get(it.event, 0)
        elif isinstance(it, Choice):
            total += min(_least(way, weights, iterations) for way in it.ways)
        elif any(step.event in weights for step in steps_in((it,))):
            total += _least(it.first, weights, iterations)
            each, count = _least(it.later, weights, iterations), it.count or iterations
            total += each * (count - 1) if count else -math.inf if each < 0 else 0
    return total
