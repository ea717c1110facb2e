"""The kernels within a PrimFunc, with their launch sizes and their threads' indices.

A kernel starts at `T.device_entry()`, or else where its outermost thread axis is opened.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from tirx_prof.codegen import tvm_compat
from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.frames import Frame
from tirx_prof.codegen.tvm_compat import Expr, IRModule, PrimFunc, Stmt, product

# Values of ScopeIdDef.scope: which id is counted within which parent.
_CLUSTER_IN_GRID, _BLOCK_IN_GRID, _BLOCK_IN_CLUSTER = 0, 1, 2
_WARPGROUP_IN_BLOCK, _WARP_IN_BLOCK, _WARP_IN_WARPGROUP = 3, 4, 5
_THREAD_IN_WARP, _THREAD_IN_BLOCK, _THREAD_IN_WARPGROUP = 6, 7, 8
# The threads in what is counted, and in its parent if that is not the block.
_UNITS = {
    _THREAD_IN_BLOCK: (1, None),
    _WARP_IN_BLOCK: (WARP_THREADS, None),
    _WARPGROUP_IN_BLOCK: (WARPGROUP_THREADS, None),
    _WARP_IN_WARPGROUP: (WARP_THREADS, WARPGROUP_THREADS),
    _THREAD_IN_WARP: (1, WARP_THREADS),
    _THREAD_IN_WARPGROUP: (1, WARPGROUP_THREADS),
}


@dataclass(frozen=True)
class DeviceEntry:
    """One kernel of a PrimFunc. Its sizes are expressions that the host evaluates."""

    name: str
    statement: Stmt
    blocks: Expr
    threads: Expr
    dynamic_shared_bytes: Expr
    in_cluster: bool

    @property
    def grid_frames(self) -> tuple[Frame, ...]:
        """Where the source declares the grid."""
        grids = (
            statement
            for statement in tvm_compat.walk(self.statement)
            if (it := _definition(statement))
            and int(it.scope) in (_BLOCK_IN_GRID, _CLUSTER_IN_GRID)
        )
        return tvm_compat.frames(next(grids, self.statement))


def is_entry(statement: Stmt) -> bool:
    """Whether device code starts here, unless it has started further out."""
    return tvm_compat.is_attribute(statement, tvm_compat.DEVICE_ENTRY) or bool(_axis(statement))


def device_entries(function_name: str, function: PrimFunc) -> list[DeviceEntry]:
    """The kernels that a PrimFunc launches, under the names that TVM gives them."""

    def find(statement: Stmt) -> Iterator[Stmt]:
        if is_entry(statement):
            yield statement
        else:
            for block in tvm_compat.blocks_of(statement):
                yield from find(block)

    return [
        _describe(f"{function_name}_kernel{f'_{index}' if index else ''}", statement)
        for index, statement in enumerate(find(function.body))
    ]


def map_entries(module: IRModule, rewrite: Callable[[DeviceEntry], Stmt]) -> IRModule:
    """A module in which `rewrite(entry)` stands for each kernel."""

    def rewrite_function(name: str, function: PrimFunc) -> Stmt:
        entries = iter(device_entries(name, function))

        def visit(statement: Stmt) -> Stmt:
            if is_entry(statement):
                return rewrite(next(entries))
            blocks = [visit(block) for block in tvm_compat.blocks_of(statement)]
            return tvm_compat.with_blocks(statement, blocks)

        return visit(function.body)

    return tvm_compat.map_functions(module, rewrite_function)


def thread_ids(entry: Stmt, threads: Any) -> dict[Expr, Any]:
    """The value of each variable that tells threads apart, for an array of linear indices."""
    found, extents = {}, _axis_extents(entry)
    for statement in tvm_compat.walk(entry):
        if (axis := _axis(statement)) and axis[0].startswith("threadIdx."):
            inner = [e for name, e in extents.items() if "threadIdx.x" <= name < axis[0]]
            stride = tvm_compat.constant(product(inner))
            found[axis[1]] = threads // stride % tvm_compat.constant(axis[2])
        elif (definition := _definition(statement)) and int(definition.scope) in _UNITS:
            unit, parent = _UNITS[int(definition.scope)]
            index = (threads % parent if parent else threads) // unit
            *leading, last = definition.def_ids
            for variable, extent in zip(leading, definition.extents or (), strict=False):
                index, found[variable] = divmod(index, tvm_compat.constant(extent))
            found[last] = index
    return found


def _describe(name: str, entry: Stmt) -> DeviceEntry:
    counts: dict[int, Expr] = {}
    declared_bytes, allocated_bytes = None, 0
    for statement in tvm_compat.walk(entry):
        if (definition := _definition(statement)) and definition.extents is not None:
            counts.setdefault(int(definition.scope), product(definition.extents))
        elif tvm_compat.is_attribute(statement, tvm_compat.DYNAMIC_SHARED_BYTES):
            declared_bytes = statement.value
        elif isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope() == "shared.dyn":
            dtype = tvm.DataType(str(statement.buffer.dtype))
            bits = dtype.bits * dtype.lanes
            allocated_bytes = product(statement.buffer.shape) * ((bits + 7) // 8)
    axes = _axis_extents(entry)
    for scope, prefix in ((_BLOCK_IN_GRID, "blockIdx"), (_THREAD_IN_BLOCK, "threadIdx")):
        if axes:
            counts.setdefault(scope, product(e for n, e in axes.items() if n.startswith(prefix)))
    cluster = counts.get(_BLOCK_IN_CLUSTER, 1)
    in_block = ((s, unit) for s, (unit, parent) in _UNITS.items() if s in counts and not parent)
    return DeviceEntry(
        name=name,
        statement=entry,
        blocks=counts.get(_BLOCK_IN_GRID, counts.get(_CLUSTER_IN_GRID, 1) * cluster),
        threads=next((counts[scope] * unit for scope, unit in in_block), None),
        dynamic_shared_bytes=allocated_bytes if declared_bytes is None else declared_bytes,
        in_cluster=tvm_compat.constant(cluster) != 1,
    )


def _definition(statement: Stmt) -> Any:
    return getattr(statement, "def") if isinstance(statement, tirx.stmt.ScopeIdDefStmt) else None


def _axis(statement: Stmt) -> tuple[str, Expr, Expr] | None:
    """The name, the variable and the extent of the thread axis that a statement opens."""
    if tvm_compat.is_attribute(statement, "thread_extent"):
        return str(statement.node.thread_tag), statement.node.var, statement.value
    if isinstance(statement, tirx.For) and statement.thread_binding is not None:
        return str(statement.thread_binding.thread_tag), statement.loop_var, statement.extent
    return None


def _axis_extents(entry: Stmt) -> dict[str, Expr]:
    return {axis[0]: axis[2] for axis in map(_axis, tvm_compat.walk(entry)) if axis}
