"""Findings for a kernel that has too little in flight to keep any unit busy.

Too few blocks, too few warps, narrow loads and serial loads all leave the same gap to the ceiling.
So only the first of these causes that holds is named.
"""

import itertools
from collections.abc import Iterator

from tirx_prof.analysis.evidence import Evidence
from tirx_prof.analysis.finding import Finding
from tirx_prof.capture.examination import Access, Examination, LoadWait
from tirx_prof.codegen.arch import WARP_THREADS, Limits, limits, registers_per_thread
from tirx_prof.support import text
from tirx_prof.support.integers import ceil_div

_WARPS = "sm__warps_active.avg.per_cycle_active"
METRICS = {_WARPS: "warps on an SM"}

_REACHABLE = 0.95  # of a ceiling, by a kernel that does real work
_UNDERUSED = 0.7  # the load of the busiest unit
_FEW_BLOCKS, _LOW_OCCUPANCY = 0.5, 0.34  # of what the GPU holds
_IDLE_SMS = 0.1
_WAITING = 0.4  # of the samples
_FEW_BYTES = 8  # that a thread has in flight
_SERIAL_TRIPS = 4
_WIDEST_BYTES = 16


def find(evidence: Evidence) -> Iterator[Finding]:
    """At most one finding of the kinds tail, low-occupancy, narrow-access and stall."""
    examination = evidence.examination
    sm = limits(examination.arch) if examination else None
    # Without a run, the code alone decides; after one, a busy unit shows that enough is in flight.
    if examination and sm and (evidence.loads or not evidence.time_ns):
        rules = (_too_few_blocks, _low_occupancy, _narrow_loads, _serial_loads)
        found = (finding for rule in rules for finding in rule(evidence, examination, sm))
        yield from itertools.islice(found, 1)


def _too_few_blocks(evidence: Evidence, it: Examination, sm: Limits) -> Iterator[Finding]:
    if not it.sm_count:
        return
    blocks, fitting = it.shape.blocks, max(_blocks_per_sm(it, sm), 1)
    filled = blocks / (it.sm_count * fitting)
    is_starved = filled <= _FEW_BLOCKS and _is_underused(evidence) and not it.is_pipelined
    # A large block on each SM is as many warps as it takes.
    has_few_warps = blocks * it.shape.threads / (it.sm_count * sm.threads) <= _LOW_OCCUPANCY
    lacks_warps = is_starved and has_few_warps and evidence.time_ns
    if blocks > (1 - _IDLE_SMS) * it.sm_count and not lacks_warps:
        return
    share = _gain(evidence, filled if is_starved else blocks / it.sm_count)
    yield evidence.finding(
        "tail",
        "Too few blocks to fill the GPU",
        share,
        [
            f"The grid has {blocks:,} block(s) of {it.shape.threads} threads, and the GPU holds "
            f"{it.sm_count * fitting:,}: {fitting} on each of {it.sm_count} SMs."
        ],
        "smaller tiles, or split each tile's K across blocks (split-K, stream-K)."
        if it.is_pipelined and evidence.loads.get("tensor cores")
        else "give each block less of the work, and launch more; a reduction then ends with "
        "atomics or a second kernel.",
        evidence.launch.frames,
    )


def _low_occupancy(evidence: Evidence, it: Examination, sm: Limits) -> Iterator[Finding]:
    threads, fitting = it.shape.threads, _blocks_per_sm(it, sm)
    warps, most = fitting * ceil_div(threads, WARP_THREADS), sm.threads // WARP_THREADS
    active = min(fitting * threads / sm.threads, 1)  # a block may not fill its warps
    is_small_block = fitting == sm.blocks
    is_low = active <= (_FEW_BLOCKS if is_small_block else _LOW_OCCUPANCY)
    if not is_low or it.is_pipelined or not _is_underused(evidence):
        return
    shared_bytes = it.static_shared_bytes + it.shape.dynamic_shared_bytes
    wanted = min(2 * max(fitting, 1), sm.blocks)
    if is_small_block:
        limit, frames = "the block size", it.block_frames
        cause = f"an SM holds {sm.blocks} blocks at most, and these have {threads} threads"
        advice = "blocks of 128 or 256 threads, each with the work of several of these."
    elif sm.blocks_per_sm(threads, 1, shared_bytes) == fitting:
        limit, cause = "shared memory", f"a block takes {text.size(shared_bytes)} of shared memory"
        frames = it.shared_frames
        advice = (
            f"at most {text.size(sm.shared_bytes_per_block(wanted))} a block, which lets {wanted} "
            "fit, or more threads in a block."
        )
    else:
        limit, cause = "registers", f"a thread takes {it.registers} registers"
        frames = ()  # no one line holds them
        advice = (
            f"at most {registers_per_thread(threads, wanted)} registers, which lets {wanted} "
            "blocks fit: fewer live values, less unrolling, or launch bounds."
        )
    facts = [f"{warps} of {most} warps fit on an SM, as {cause}."]
    if achieved := evidence.values.get(_WARPS):
        facts.append(f"On average {achieved:.1f} are there, too few to hide each other's waits.")
    title = f"Occupancy is low, limited by {limit}"
    share = _gain(evidence, 0 if is_small_block else active)
    frames = frames or evidence.launch.frames
    yield evidence.finding("low-occupancy", title, share, facts, advice, frames)


def _narrow_loads(evidence: Evidence, it: Examination, _: Limits) -> Iterator[Finding]:
    """Accesses of under 4 bytes, or a 4-byte load that is all that its thread has in flight."""
    moved = [a for a in it.accesses if a.space == "global" and a.operation != "atomic"]
    narrow = [a for a in moved if a.width_bytes < 4 and _is_dense(a)]
    wait = _main_wait(it)
    if wait and wait.size_bytes <= _FEW_BYTES and _trips(it, wait) < _SERIAL_TRIPS:
        narrow = [a for a in moved if a.width_bytes <= 4 and _is_dense(a)]
    requests = sum(a.requests or 0 for a in narrow)
    if not _is_underused(evidence) or 2 * requests <= sum(a.requests or 0 for a in moved):
        return
    awaited = wait.frames if wait else None
    worst = max(narrow, key=lambda a: (a.frames == awaited, a.operation == "load", a.requests or 0))
    facts = [
        f"A thread moves {worst.width_bytes} byte(s) at a time, where it could move "
        f"{_WIDEST_BYTES}."
    ]
    facts += [_in_flight(it, wait)] if wait else []
    yield evidence.finding(
        "narrow-access",
        f"A global {worst.operation} is narrow",
        _gain(evidence, worst.width_bytes / _WIDEST_BYTES, "DRAM"),
        facts,
        f"give each thread {_WIDEST_BYTES // worst.width_bytes} neighbouring elements, and move "
        "them at once (T.vectorized).",
        worst.frames,
    )


def _serial_loads(evidence: Evidence, it: Examination, _: Limits) -> Iterator[Finding]:
    wait = _main_wait(it)
    if not wait or not _is_underused(evidence) or it.is_pipelined:
        return
    if wait.loads <= 2 and (trips := _trips(it, wait)) >= _SERIAL_TRIPS:
        yield evidence.finding(
            "stall",
            "Loads wait for one another",
            _gain(evidence, 1 - sum(other.share for other in it.load_waits)),
            [_in_flight(it, wait), f"It goes to memory and back {trips:,.0f} times in a row."],
            "issue several loads before using the first: unroll the loop, load into registers "
            "ahead of the stores and branches, or follow several chains of pointers at once.",
            wait.frames,
        )


def _gain(evidence: Evidence, remaining: float, *units: str) -> float:
    """The share saved if the time falls to `remaining`, or until a unit reaches its ceiling."""
    loads = [load for unit, load in evidence.loads.items() if unit in units or not units]
    return max(1 - max(remaining, *(load / _REACHABLE for load in loads)), 0) if loads else 0


def _is_underused(evidence: Evidence) -> bool:
    return max(evidence.loads.values(), default=0) < _UNDERUSED


def _blocks_per_sm(it: Examination, sm: Limits) -> int:
    shared_bytes = it.static_shared_bytes + it.shape.dynamic_shared_bytes
    return sm.blocks_per_sm(it.shape.threads, it.registers, shared_bytes)


def _is_dense(access: Access) -> bool:
    """Whether a warp's threads have an element each, so that it is no broadcast."""
    return 32 * (access.ideal_cost or 0) >= WARP_THREADS * access.width_bytes


def _main_wait(it: Examination) -> LoadWait | None:
    return it.load_waits[0] if sum(wait.share for wait in it.load_waits) >= _WAITING else None


def _trips(it: Examination, wait: LoadWait) -> float:
    """How often a warp waits for a batch of loads, if all batches are like this one."""
    loads = (a for a in it.accesses if (a.space, a.operation) == ("global", "load"))
    warps = it.shape.blocks * ceil_div(it.shape.threads, WARP_THREADS)
    return sum(a.requests or 0 for a in loads) / warps / max(wait.loads, 1)


def _in_flight(it: Examination, wait: LoadWait) -> str:
    return (
        f"Warps wait for loads in {sum(other.share for other in it.load_waits):.0%} of the "
        f"samples, and a thread has {wait.loads} in flight, of {wait.size_bytes} bytes in all."
    )
