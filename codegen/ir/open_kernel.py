"""What is known of a kernel while TVMScript is still parsing its body; apache-tvm only."""

import contextlib
import math
from dataclasses import dataclass

from tirx_prof.codegen.arch import WARPGROUP_THREADS
from tirx_prof.codegen.ir import nodes
from tirx_prof.codegen.ir.adapter import adapter
from tirx_prof.codegen.ir.entries import device_entries
from tirx_prof.codegen.ir.nodes import Expr, Stmt


@dataclass(frozen=True)
class OpenKernel:
    """A kernel's launch bounds, and the way to the statement that is being parsed.

    `earlier` are the finished statements of each block around that one, in order. `conditions` are
    what the `if`s around it make true there.
    """

    threads: int | None
    min_blocks: int
    max_registers: int | None
    earlier: tuple[Stmt, ...]
    conditions: tuple[Expr, ...]

    def ways_through(self, statement: Stmt) -> list[Stmt]:
        """The branches of an earlier `if` that a thread here may have taken; else nothing."""
        if not isinstance(statement, adapter.IfThenElse):
            return []
        ways = {True: statement.then_case, False: statement.else_case or nodes.sequence()}
        if not nodes.nodes_in(statement.condition, adapter.TensorLoad):  # those may change
            analyzer = adapter.tvm.sym.Analyzer()
            with contextlib.ExitStack() as known:
                for condition in self.conditions:
                    known.enter_context(analyzer.constraint_scope(condition))
                outcome = analyzer.simplify(statement.condition)
            if isinstance(outcome, adapter.IntImm):
                return [ways[bool(outcome.value)]]
        return list(ways.values())


def describe_open_kernel() -> OpenKernel:
    """The kernel that TVMScript's builder has open."""
    attributes: dict[str, int | None] = {}
    earlier: list[Stmt] = []
    conditions: list[Expr] = []
    axes: list[int | None] = []
    for frame in adapter.IRBuilder.current().frames:
        kind = type(frame).__name__
        if kind == "AttrFrame" and frame.attr_key == nodes.DEVICE_ENTRY:
            earlier.clear()
        elif kind == "AttrFrame" and frame.attr_key in (nodes.MIN_BLOCKS, nodes.MAX_REGISTERS):
            attributes[str(frame.attr_key)] = nodes.constant(frame.value)
        elif kind == "LaunchThreadFrame" and "threadIdx" in str(frame.iter_var.thread_tag):
            axes.append(nodes.constant(frame.extent))
        elif kind == "IfFrame":
            conditions.append(
                frame.condition if frame.then_stmts is None else adapter.tirx.Not(frame.condition)
            )
        earlier.extend(getattr(frame, "stmts", ()))
    body = adapter.AttrStmt(0, nodes.DEVICE_ENTRY, True, nodes.sequence(*earlier))
    entries = device_entries("open", adapter.Function([], body))
    sizes = axes + [nodes.constant(it.threads) for it in entries]
    # Less than a warpgroup means that the block is declared in a way that is not seen here.
    threads = math.prod(size or 0 for size in sizes)
    return OpenKernel(
        threads if threads >= WARPGROUP_THREADS else None,
        attributes.get(nodes.MIN_BLOCKS) or 1,
        attributes.get(nodes.MAX_REGISTERS),
        tuple(earlier),
        tuple(conditions),
    )
