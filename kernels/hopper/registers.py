"""Moving registers between the warpgroups of a block, with PTX's `setmaxnreg`."""

import numbers

from tvm.script import tirx as T

from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import registers_per_thread
from tirx_prof.codegen.ir import Stmt
from tirx_prof.kernels.hopper.checks import Kind, noted, refusal, warn

_BUDGETS = range(24, 257, 8)
_ASSUMED = 128
_OP = "tirx.ptx.setmaxnreg"


def set_registers(count: int, *, current: int | None = None) -> None:
    """Give each thread of this warpgroup `count` registers, with PTX's `setmaxnreg`.

    Each role must be one branch of an if/else.

    Args:
        count: A multiple of 8 from 24 to 256.
        current: The registers that the warpgroup has here, as PTX must be told whether the count
            rises or falls. It is needed only where a `CompileWarning` says that launch bounds and
            earlier calls do not settle it.

    Raises:
        CompileError: PTX does not allow this count, or the budgets exceed the launch's registers.
    """
    if not isinstance(count, numbers.Integral) or count not in _BUDGETS:
        raise refusal(f"set_registers takes a multiple of 8 from 24 to 256, not {count}")
    possible = {current} if current else _present_counts()
    if not possible or min(possible) < count < max(possible):
        known = " or ".join(map(str, sorted(possible))) or "an unknown number of"
        warn(
            f"set_registers({count}) assumes that the warpgroup has {_ASSUMED} registers, but it "
            f"may have {known} registers here; pass current="
        )
        possible = {_ASSUMED}
    direction = "inc" if count >= max(possible) else "dec"
    with noted(Kind.REGISTERS, amount=count):
        T.evaluate(T.ptx[f"setmaxnreg.{direction}.sync.aligned.u32"](count))


def _present_counts() -> set[int]:
    """The counts that a warpgroup can have at the statement being parsed; none if not known."""
    kernel = ir.describe_open_kernel()
    at_launch = kernel.threads and registers_per_thread(kernel.threads, kernel.min_blocks)
    counts = set(filter(None, [kernel.max_registers or at_launch]))
    for statement in kernel.earlier:
        counts = _counts_after(statement, counts, kernel)
    return counts


def _counts_after(statement: Stmt, counts: set[int], kernel: ir.OpenKernel) -> set[int]:
    if ir.op_name(statement).startswith(_OP):
        return set(filter(None, map(ir.constant, statement.value.args[:1])))
    if ways := kernel.ways_through(statement):
        return set().union(*(_counts_after(way, counts, kernel) for way in ways))
    for block in ir.blocks_of(statement):
        counts = _counts_after(block, counts, kernel)
    return counts
