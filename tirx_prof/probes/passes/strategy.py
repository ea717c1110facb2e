"""`Strategy`: what a mode does with a kernel's markers, and `Body`, the kernel that it is given."""

from collections.abc import Callable, Collection
from typing import Protocol

from tirx_prof.capture.managed import Encoding
from tirx_prof.capture.model import Array
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Expr, Stmt
from tirx_prof.probes.markers import Marker
from tirx_prof.probes.passes.regions import Region, flatten, is_jump
from tirx_prof.probes.passes.statements import compiles_to_nothing, memory_loads

RECORDER = "tirx_prof_recorder"  # with a kernel's number, the C++ name of its recorder's type


class Calls:
    """Makes the calls of one kernel's recorder, whose `state` each thread holds."""

    def __init__(self, kernel_index: int, state_words: int) -> None:
        self.type = f"{RECORDER}_{kernel_index}"
        self.state = ir.decl_buffer((state_words,), "uint64", name="prof_state", scope="local")

    def __call__(self, method: str, *arguments: Expr, span: object = None) -> Stmt:
        """A new statement that calls a static function of the recorder."""
        call = ir.device_call(f"{self.type}::{method}", self.state.data, *arguments, source="")
        return ir.Evaluate(call, span)


class Body:
    """A kernel's statements, with all ends in place before the jumps that leave their regions.

    Attributes:
        markers: Each begin, end and instant, with its region if that is paired.
        opens, finishes: The calls that start a lane, and those that end it.
        is_nested: Whether all regions are paired, and none overlaps another.
        threads_at: For a marker, a mask of the threads that can come to it.
        holders: The statements other than markers that are or hold markers, jumps or such calls.
        adjacent: The markers that directly follow another, and so can share its clock read.
    """

    def __init__(
        self,
        statement: Stmt,
        markers: dict[Stmt, tuple[Marker, Region | None]],
        opens: Collection[Stmt],
        finishes: Collection[Stmt],
        is_nested: bool,
        threads_at: Callable[[Stmt], Array],
    ) -> None:
        self.threads_at = threads_at
        self.statement, self.markers, self.is_nested = statement, markers, is_nested
        self.opens, self.finishes = set(opens), set(finishes)
        self.holders: set[Stmt] = set()
        self.adjacent: set[Stmt] = set()
        self._visit(statement)

    def _visit(self, block: Stmt) -> bool:
        holds = follows_marker = False
        for step in flatten(block):
            if step in self.markers:
                loads = any(map(memory_loads, self.markers[step][0].operands))
                self.adjacent |= {step} if follows_marker and not loads else set()
                holds = follows_marker = True
                continue
            inner = [self._visit(it) for it in ir.blocks_of(step)]
            if any(inner) or step in self.opens or step in self.finishes or is_jump(step):
                self.holders.add(step)
                holds = True
            follows_marker = follows_marker and compiles_to_nothing(step)
        return holds


class Strategy(Protocol):
    """Turns the markers of one kernel into calls of its recorder.

    Attributes:
        recorder: The C++ type of its recorder.
        statement: The kernel's body with those calls.
        encoding: What the host must know to read the records.
    """

    @property
    def source_files(self) -> tuple[str, ...]:
        """The files of `recorders/` that it needs after managed.cuh."""

    recorder: str
    statement: Stmt
    encoding: Encoding
