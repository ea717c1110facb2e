"""Where markers may stand: in a kernel, or beside the loops that bind its threads."""

from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import IRModule, Stmt, is_entry
from tirx_prof.probes.markers import Kind, marker_of
from tirx_prof.probes.passes.iket import is_annotation
from tirx_prof.probes.passes.regions import flatten
from tirx_prof.support.errors import MarkerError

_BELONG = "markers belong after T.device_entry(), in the kernel itself or in a @T.inline helper"
_ON_THE_HOST = (
    "this marker is in host code, as a T.device_entry() without T.thread_id starts no kernel; "
    "move it into the T.thread_binding loops or below T.launch_thread"
)


def place_markers(module: IRModule) -> IRModule:
    """The module with every marker inside a kernel; a `MarkerError` names one that cannot be.

    Between `T.device_entry()` and the thread axes, TVM runs code on the host. A choice of lanes
    there holds for each kernel, and markers beside a single kernel go to its start or its end.
    """

    def visit(statement: Stmt, problem: str) -> Stmt:
        if marker_of(statement):
            raise MarkerError(f"{ir.place(statement)}: {problem}")
        if is_entry(statement):
            return statement
        blocks = ir.blocks_of(statement)
        if ir.is_attribute(statement, ir.DEVICE_ENTRY):
            blocks, problem = [_sunk(blocks[0])], _ON_THE_HOST
        return ir.with_blocks(statement, [visit(block, problem) for block in blocks])

    return ir.map_functions(module, lambda _, function: visit(function.body, _BELONG))


def _sunk(body: Stmt) -> Stmt:
    """Host code whose markers have moved into its kernels, as far as that keeps their meaning."""
    steps, kernels = list(flatten(body, until=is_entry)), _kernels(body)
    first = [step for step in steps if _chooses_lanes(step)]
    last: list[Stmt] = []
    if len(kernels) == 1 and kernels[0] in steps:
        index = steps.index(kernels[0])
        first, last = (list(filter(_is_mark, part)) for part in (steps[:index], steps[index:]))
    moved = {*first, *last}

    def visit(statement: Stmt) -> Stmt:
        if statement in moved:
            return ir.Evaluate(0)
        if is_entry(statement):
            return ir.inside_scopes(statement, lambda inner: ir.sequence(*first, inner, *last))
        return ir.with_blocks(statement, list(map(visit, ir.blocks_of(statement))))

    return visit(body)


def _kernels(statement: Stmt) -> list[Stmt]:
    if is_entry(statement):
        return [statement]
    return [kernel for block in ir.blocks_of(statement) for kernel in _kernels(block)]


def _is_mark(statement: Stmt) -> bool:
    return bool(marker_of(statement)) or is_annotation(statement)


def _chooses_lanes(statement: Stmt) -> bool:
    marker = marker_of(statement)
    return bool(marker and marker.kind is Kind.LANES)
