"""A parsed kernel as the rules see it: its events, who comes to each, and each thread's course."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import tvm_ffi

from tirx_prof.capture.model import Array
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Buffer, Expr, Stmt
from tirx_prof.kernels.hopper.checks.events import Event, Kind
from tirx_prof.probes.passes.reach import Reach, Unknown
from tirx_prof.probes.passes.regions import is_jump


@dataclass(frozen=True, eq=False)
class Step:
    """An event in a course. `facts` hold there; `in_doubt` is under an undecided condition."""

    event: Event
    facts: ir.OpenKernel
    in_doubt: bool


@dataclass(frozen=True)
class Choice:
    """An `if` that is decided at run time."""

    ways: tuple["Course", ...]


@dataclass(frozen=True)
class Loop:
    """A loop, which is taken to run at least once. `count` is None unless it is constant."""

    first: "Course"
    later: "Course"
    count: int | None


Course = tuple[Step | Choice | Loop, ...]


class Kernel:
    """One kernel of a function, with those of the function's events that lie in it.

    `own` lists the statements that no building block with an event has emitted, and `aliases`
    gives the value of each name that is assigned once.
    """

    def __init__(self, entry: ir.DeviceEntry, threads: int, events: Iterable[Event]) -> None:
        self.entry, self.threads = entry, threads
        self.statements = list(ir.walk(entry.statement))
        self.position = {it: index for index, it in enumerate(self.statements)}
        self.events = [it for it in events if it.statements[0] in self.position]
        self.reach = Reach(entry.statement, threads)
        emitted = {it for event in self.events for s in event.statements for it in ir.walk(s)}
        self.own = [it for it in self.statements if it not in emitted]
        self.aliases = _copies_in(self.statements)
        self._parents = {block: it for it in self.statements for block in ir.blocks_of(it)}
        self._stored = {it.buffer for it in self.statements if isinstance(it, ir.BufferStore)}
        self._mentioned: dict[Stmt, set[Expr]] = {}

    def of_kind(self, kind: Kind, subject: object = None) -> list[Event]:
        """The events of a kind, in the order of the source; with a subject, only its own."""
        found = (it for it in self.events if it.kind is kind)
        return [it for it in found if subject is None or it.subject is subject]

    def threads_at(self, event: Event) -> Array:
        """A flag for each thread that may come to an event."""
        return self.reach.of[event.statements[0]]

    def is_sure(self, event: Event) -> bool:
        """Whether all of those threads come to an event if any does."""
        if event.statements[0] in self.reach.unsure:
            return False
        return not any(map(self._is_opaque, self.branches_around(event)))

    def is_before(self, first: Event | Stmt, second: Event | Stmt) -> bool:
        """Whether one event or statement comes before another in the source."""
        a, b = (it.statements[0] if isinstance(it, Event) else it for it in (first, second))
        return self.position[a] < self.position[b]

    def resolved(self, value: Expr) -> Expr:
        """An expression in which each name that is assigned once stands for its value."""

        def original(use: Expr) -> Expr:
            copied = self.aliases.get(getattr(use, "source", use))
            return use if copied is None else self.resolved(copied)

        if not isinstance(value, ir.ExprNode):
            return value
        loaded = tvm_ffi.structural_map(value, (ir.TensorLoad, original))
        return tvm_ffi.structural_map(
            loaded, (ir.Var, lambda it: it if ir.is_buffer_var(it) else original(it))
        )

    def mentions(self, statement: Stmt) -> set[Expr]:
        """The buffers and variables in a statement itself, without the statements inside it."""
        if statement not in self._mentioned:
            parts = (getattr(statement, name, None) for name in ("value", "condition"))
            found = {it for part in parts for it in names_in(part)}
            stored = {statement.buffer} if isinstance(statement, ir.BufferStore) else set()
            self._mentioned[statement] = found | stored
        return self._mentioned[statement]

    def branches_around(self, event: Event) -> Iterator[Stmt]:
        """The `if`s that enclose an event."""
        return (it for it in self.around(event) if isinstance(it, ir.IfThenElse))

    def around(self, event: Event) -> Iterator[Stmt]:
        """The statements that enclose an event, the innermost first."""
        statement = event.statements[0]
        while (statement := self._parents.get(statement)) is not None:
            yield statement

    def _is_opaque(self, branch: Stmt) -> bool:
        """Whether a condition comes from an instruction, which may tell threads apart unseen."""
        if not isinstance(self.reach.value_at(branch, branch.condition), Unknown):
            return False
        condition = self.resolved(branch.condition)
        loaded = (it.source for it in ir.nodes_in(condition, ir.TensorLoad))
        return bool(ir.nodes_in(condition, ir.Call)) or any(
            it.scope() == "local" and it not in self._stored for it in loaded
        )

    def courses(self, events: Iterable[Event]) -> Iterator[Course]:
        """The course through these events of one thread of each role that comes to any."""
        heads = {it.statements[0]: it for it in events}
        heads |= {it: Event(Kind.JUMP, statements=(it,)) for it in self.own if is_jump(it)}
        wanted = [self.reach.of[s] for s, it in heads.items() if it.kind is not Kind.JUMP]
        backwards = range(self.threads - 1, -1, -1)  # so that each role keeps its first thread
        roles = {tuple(flags[t] for flags in wanted): t for t in backwards}
        holders = set(heads)
        holders.update(it for event in heads.values() for it in self.around(event))
        start = ir.OpenKernel(self.threads, 1, None, (), ())
        for thread in (thread for role, thread in roles.items() if any(role)):
            yield _Tracer(self.reach, heads, holders, thread).trace(
                self.entry.statement, start, False
            )


@dataclass(frozen=True)
class _Tracer:
    """Follows one thread. `holders` are the statements that are or contain one of `heads`."""

    reach: Reach
    heads: dict[Stmt, Event]
    holders: set[Stmt]
    thread: int

    def trace(self, statement: Stmt, facts: ir.OpenKernel, in_doubt: bool) -> Course:
        if statement not in self.holders or not self.reach.of[statement][self.thread]:
            return ()
        if statement in self.heads:
            return (Step(self.heads[statement], facts, in_doubt),)
        if isinstance(statement, ir.IfThenElse):
            ways = self._ways(statement, facts)
            courses = tuple(self.trace(it, facts, in_doubt or len(ways) > 1) for it in ways)
            return courses[0] if len(ways) == 1 else (Choice(courses),)
        if ir.is_loop(statement):
            return self._loop(statement, facts, in_doubt)
        return tuple(
            it for block in ir.blocks_of(statement) for it in self.trace(block, facts, in_doubt)
        )

    def _ways(self, branch: Stmt, facts: ir.OpenKernel) -> list[Stmt]:
        value = self.reach.value_at(branch, branch.condition)
        if isinstance(value, Unknown):
            ways = facts.ways_through(branch)
            return [it for it in ways if it not in self.reach.of or self._reaches(it)] or ways
        return [branch.then_case if value[self.thread] else branch.else_case or ir.sequence()]

    def _reaches(self, statement: Stmt) -> bool:
        return bool(self.reach.of[statement][self.thread])

    def _loop(self, loop: Stmt, facts: ir.OpenKernel, in_doubt: bool) -> Course:
        if isinstance(loop, ir.While):
            body = self.trace(loop.body, facts, in_doubt)
            return (Loop(body, self.trace(loop.body, facts, in_doubt), None),)
        count = ir.constant(loop.extent) if loop.step is None else None
        if count is not None and count < 1:
            return ()
        first, later = (
            self.trace(
                loop.body, dataclasses.replace(facts, conditions=(*facts.conditions, it)), in_doubt
            )
            for it in (ir.EQ(loop.loop_var, loop.min), loop.loop_var > loop.min)
        )
        return first if count == 1 else (Loop(first, later, count),)


def steps_in(course: Course) -> Iterator[Step]:
    """All steps of a course, with those in its loops and choices."""
    for it in course:
        if isinstance(it, Step):
            yield it
        else:
            for inner in it.ways if isinstance(it, Choice) else (it.first, it.later):
                yield from steps_in(inner)


def names_in(value: Expr) -> list[Expr]:
    """The variables and buffers in an expression."""
    return ir.nodes_in(value, ir.Var) if isinstance(value, ir.ExprNode) else []


def _copies_in(statements: list[Stmt]) -> dict[Buffer | Expr, Expr]:
    """The value of each variable, and of each local scalar that is set once from earlier ones."""
    stores = collections.Counter(it.buffer for it in statements if isinstance(it, ir.BufferStore))
    copies: dict[Buffer | Expr, Expr] = {}
    read: set[Expr] = set()
    for it in statements:
        if isinstance(it, ir.Bind):
            copies[it.var] = it.value
        elif isinstance(it, ir.BufferStore) and stores[it.buffer] == 1:
            read.update(names_in(it.value))
            if ir.is_scalar(it.buffer) and it.buffer.scope() == "local" and it.buffer not in read:
                copies[it.buffer] = it.value
    return copies
