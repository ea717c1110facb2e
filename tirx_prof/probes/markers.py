"""Markers: statements that name a place in a kernel, and do nothing until the pass lowers them."""

from dataclasses import dataclass
from enum import Enum

from tirx_prof.capture import layouts
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Expr, IRModule, Stmt
from tirx_prof.support.errors import Error, MarkerError

_OP, _BARRIER = "prof.mark", "barrier"


class Kind(Enum):
    """What a marker marks. Its name is a region's, a role's, or for LANES the lane's unit."""

    BEGIN = "begin"
    END = "end"
    INSTANT = "instant"
    ROLE = "role"
    LANES = "lanes"


RECORD_KINDS = {Kind.BEGIN: layouts.BEGIN, Kind.END: layouts.END, Kind.INSTANT: layouts.INSTANT}


@dataclass(frozen=True)
class Marker:
    """A marker, as read back from a statement. An automatic one can name a `barrier`."""

    kind: Kind
    name: str
    operands: tuple[Expr, ...] = ()
    barrier: Expr | None = None

    def call(self) -> Expr:
        """The marker as an expression to evaluate."""
        ir.register_erasable_op(_OP)
        operands = self.operands if self.barrier is None else (_BARRIER, self.barrier)
        return ir.call_intrin("void", f"tirx.{_OP}", self.kind.value, self.name, *operands)

    def statement(self, span: object) -> Stmt:
        """The marker as a statement, with the source location `span`."""
        return ir.Evaluate(self.call(), span)


def misuse(message: str) -> Error:
    """A `MarkerError` that names the kernel's line which is being parsed."""
    return ir.kernel_error(MarkerError, message)


@ir.per_statement
def marker_of(statement: Stmt) -> Marker | None:
    """The marker that a statement is, if it is one."""
    if ir.op_name(statement) != f"tirx.{_OP}":
        return None
    kind, name, *operands = statement.value.args
    if len(operands) == 2 and getattr(operands[0], "value", None) == _BARRIER:
        return Marker(Kind(str(kind.value)), str(name.value), barrier=operands[1])
    return Marker(Kind(str(kind.value)), str(name.value), tuple(operands))


def markers_in(statement: Stmt) -> list[Marker]:
    """All the markers within a statement, in the order of the source."""
    return list(filter(None, map(marker_of, ir.walk(statement))))


def erase_markers(module: IRModule) -> IRModule:
    """The module as if it had never been marked."""

    def erase(statement: Stmt) -> Stmt:
        return ir.Evaluate(0) if marker_of(statement) else statement

    return ir.map_functions(module, lambda _, f: ir.transform(f.body, erase))
