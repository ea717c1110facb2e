"""Rules for what a kernel takes of an SM, for indices out of range, and for its stores."""

import numpy as np
import tvm_ffi

from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARPGROUP_THREADS, limits, registers_per_thread
from tirx_prof.kernels.hopper.checks.events import Bound, Event, Kind, at_line, warn_at
from tirx_prof.kernels.hopper.checks.kernel import Kernel, names_in
from tirx_prof.probes.passes.reach import Unknown
from tirx_prof.probes.passes.regions import has_jump
from tirx_prof.support.errors import CompileError, SharedMemoryError

_ARCH = "sm_90a"


def check(kernel: Kernel) -> None:
    """Raise a `CompileError` or give a `CompileWarning` for each mistake."""
    _check_shared_memory(kernel)
    if budgets := kernel.of_kind(Kind.REGISTERS):
        _check_registers(kernel, budgets)
    for event in kernel.events:
        for bound in event.bounds:
            if outside := [it for it in _values(kernel, event, bound) if not 0 <= it < bound.limit]:
                raise CompileError(at_line(event, bound.message.format(max(outside, key=abs))))
    _check_operands(kernel)
    _check_stores(kernel)
    _check_orders(kernel)


def _check_shared_memory(kernel: Kernel) -> None:
    declared, sm = ir.constant(kernel.entry.dynamic_shared_bytes), limits(_ARCH)
    commits = [it for it in kernel.own if ir.is_attribute(it, ir.DYNAMIC_SHARED_BYTES)]
    for event in kernel.of_kind(Kind.PIPELINE):
        if declared == 0 and ir.constant(event.amount):
            message = "the block has no shared memory; call pool.commit() after its last allocation"
            raise CompileError(at_line(event, message))
    if commits and declared and sm and declared > (most := sm.shared_bytes_per_block(1)):
        message = (
            f"the block needs {declared} bytes of shared memory, and may have {most}; use fewer "
            "stages or smaller tiles"
        )
        raise SharedMemoryError(at_line(commits[0], message))


def _check_registers(kernel: Kernel, budgets: list[Event]) -> None:
    given = {
        str(it.attr_key): ir.constant(it.value)
        for it in kernel.statements
        if ir.is_attribute(it, ir.MIN_BLOCKS) or ir.is_attribute(it, ir.MAX_REGISTERS)
    }
    if not given:
        warn_at(
            budgets[0],
            "without launch bounds, ptxas may ignore set_registers, or launch with too few "
            f'registers, so that the kernel hangs; put T.attr({{"{ir.MIN_BLOCKS}": 1}}) after '
            "T.device_entry()",
        )
    at_launch = given.get(ir.MAX_REGISTERS) or registers_per_thread(
        kernel.threads, given.get(ir.MIN_BLOCKS) or 1
    )
    counts = np.array([np.where(kernel.threads_at(it), it.amount, at_launch) for it in budgets])
    is_set = np.any([kernel.threads_at(it) for it in budgets], axis=0)
    least = np.min(
        [np.where(kernel.threads_at(it), it.amount, counts.max()) for it in budgets], axis=0
    )
    least = np.where(is_set, least, at_launch)
    for event in filter(kernel.is_sure, budgets):
        here = kernel.threads_at(event)
        for first in range(0, kernel.threads, WARPGROUP_THREADS):
            own = slice(first, first + WARPGROUP_THREADS)
            if not here[own].any():
                continue
            if not here[own].all():
                warn_at(event, "all threads of a warpgroup must call set_registers; move it up")
                return
            needed = least.copy()
            needed[own] = event.amount
            if event.amount > at_launch and needed.sum() > at_launch * kernel.threads:
                shares = needed[::WARPGROUP_THREADS]
                message = (
                    f"the warpgroups ask for {' + '.join(map(str, shares))} registers, but the "
                    f"launch gives them {len(shares)} x {at_launch}, so this waits for ever; "
                    f"lower the budgets to a sum of {len(shares) * at_launch}"
                )
                # Those who set no budget may have ended, and so have given theirs back.
                if needed[is_set].sum() > at_launch * kernel.threads:
                    raise CompileError(at_line(event, message))
                warn_at(event, message)
                return


def _values(kernel: Kernel, event: Event, bound: Bound) -> list[int]:
    """Values that a bound's expression surely takes: in each thread, or at a ring's last stage."""
    head = event.statements[0]
    if isinstance(bound.value, int):
        return [bound.value]
    values = kernel.reach.value_at(head, bound.value)
    if not isinstance(values, Unknown):
        return values[kernel.threads_at(event)].tolist() if kernel.is_sure(event) else []
    last = {it.stage: it.subject.stages - 1 for it in kernel.events if it.stage is not None}
    value = tvm_ffi.structural_map(
        kernel.resolved(bound.value),
        (ir.TensorLoad, lambda it: ir.const(last[it.source], "int32") if it.source in last else it),
    )
    found = ir.constant(value)
    if found is None or 0 <= found < bound.limit:
        return []
    guards = (names_in(kernel.resolved(it.condition)) for it in kernel.branches_around(event))
    return [] if any(name in last for names in guards for name in names) else [found]


def _check_operands(kernel: Kernel) -> None:
    """Check who issues each MMA, and that its operands hold what it takes them for."""
    issued = kernel.of_kind(Kind.MMA)
    reading = {it for event in issued for s in event.statements for it in ir.walk(s)}
    others = (it for it in kernel.statements if issued and it not in reading)
    used = set().union(*map(kernel.mentions, others))
    is_seen = not any(isinstance(it, ir.TilePrimitiveCall) for it in kernel.own)
    for event in issued:
        groups = np.split(kernel.threads_at(event), range(0, kernel.threads, WARPGROUP_THREADS))
        if any(0 < it.sum() < WARPGROUP_THREADS for it in groups) and kernel.is_sure(event):
            message = (
                "only part of a warpgroup issues this MMA; a consumer is four whole warps, of "
                "which the first is a multiple of 4"
            )
            raise CompileError(at_line(event, message))
        for operand, dtype in event.operands:
            packed = {it.amount for it in kernel.of_kind(Kind.PACK) if it.subject.same_as(operand)}
            if packed and dtype not in packed:
                message = f"a was packed as {min(packed)}, but b is {dtype}; pack it as {dtype}"
                raise CompileError(at_line(event, message))
            if is_seen and operand not in used:
                warn_at(event, "nothing fills one of this MMA's operands; check the loads' tiles")
                return


def _check_stores(kernel: Kernel) -> None:
    for event in kernel.of_kind(Kind.TAKE):
        steps = kernel.of_kind(Kind.STORE_STEP, event.subject)
        if not steps:
            message = "a tile from take() is never stored; call step() or flush(), and finish()"
            raise CompileError(at_line(event, message))
        if not any(kernel.is_before(event, it) for it in steps):
            warn_at(event, "a block's last tile from take() stays in registers; end with finish()")
            return
    waits = [it for it in kernel.own if "bulk_wait_group" in ir.op_name(it)]
    for event in kernel.of_kind(Kind.STORE):
        if not waits and not kernel.of_kind(Kind.STORE_WAIT):
            message = (
                "the block may end before TMA has read its stores; end with the store's wait()"
            )
            warn_at(event, message)
            return


def _check_orders(kernel: Kernel) -> None:
    loops = [it for it in kernel.own if isinstance(it, ir.While) and not has_jump(it.body)]
    for event in kernel.of_kind(Kind.ORDER):
        for loop in (it for it in loops if tvm_ffi.structural_equal(it.condition, event.subject)):
            stored = {it.buffer for it in ir.walk(loop) if isinstance(it, ir.BufferStore)}
            if not stored & kernel.mentions(loop):
                message = "this loop over tiles never ends; call the order's advance() in it"
                raise CompileError(at_line(loop, message))
