"""Rules for wgmma: what is used while MMAs still run, followed through each warpgroup's course."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Buffer, Stmt
from tirx_prof.kernels.hopper.checks.events import Event, Kind, warn_at
from tirx_prof.kernels.hopper.checks.kernel import Choice, Course, Kernel, Loop, Step

_DEEPEST = 4  # batches in flight and stages behind that are told apart
_MOST_STATES = 256
_NO_BATCH = "no wgmma_wait() covers an MMA outside a batch; issue it under `with wgmma_batch():`"
_NO_WAIT = "the accumulator is used while its MMAs may still run; call wgmma_wait() and pin() first"
_NO_PIN = "the compiler may move this use of the accumulator above the wait; call its pin() first"
_EARLY = "the stage is released while an MMA may still read it; call wgmma_wait() first"
_UNSET = (
    "this MMA adds to registers that were never set; pass accumulate=step > 0, or fill(0) first"
)
_DISCARDS = "this MMA overwrites a result that was never read; pass accumulate=step > 0"
Items = frozenset[Hashable]  # accumulators' numbers, and (a reader's number, stages behind it)


@dataclass(frozen=True)
class _State:
    """What one warpgroup's MMAs hold: `batches` are committed, the oldest first."""

    batches: tuple[Items, ...] = ()
    uncommitted: Items = frozenset()
    unpinned: Items = frozenset()
    written: Items = frozenset()
    unread: Items = frozenset()
    is_fenced: bool = False


def check(kernel: Kernel) -> None:
    """Give a `CompileWarning` for each kind of mistake. ptxas hides some of them, at a cost."""
    issued = kernel.of_kind(Kind.MMA)
    calls = (it for it in kernel.own if ir.op_name(it).endswith("func_call"))
    if not issued or any("wgmma" in str(it.value.args[-1]) for it in calls):
        return
    registers = {it.subject for it in issued}
    kinds = (Kind.MMA, Kind.PIN, Kind.RELEASE, Kind.READER_ADVANCE)
    events = [it for it in kernel.events if it.kind in kinds]
    stores = [
        s
        for it in kernel.events
        if it.kind in (Kind.STORE, Kind.TAKE, Kind.PACK)
        for s in it.statements
    ]
    for statement in dict.fromkeys([*kernel.own, *(it for s in stores for it in ir.walk(s))]):
        events += _own_events(kernel, statement, registers)
    found: dict[str, Event] = {}
    roles = [_Follower(kernel).verdicts(course) for course in kernel.courses(events)]
    for event, message in (it for verdicts in roles for it in verdicts.items()):
        # Some threads may rightly go astray, such as those whose rows are only padding.
        if message and all(verdicts.get(event, message) for verdicts in roles):
            found.setdefault(message, event)
    if _NO_BATCH in found:  # the others follow from it
        found = {_NO_BATCH: found[_NO_BATCH]}
    if _NO_WAIT in found:
        found.pop(_EARLY, None)
    for message, event in found.items():
        warn_at(event, message)


def _own_events(kernel: Kernel, statement: Stmt, registers: set[Buffer]) -> Iterator[Event]:
    """The event that one of the author's statements amounts to, if any."""
    name, only = ir.op_name(statement), (statement,)
    if name.endswith("wgmma_fence"):
        yield Event(Kind.FENCE, statements=only)
    elif name.endswith("wgmma_commit_group"):
        yield Event(Kind.COMMIT, statements=only)
    elif name.endswith("wgmma_wait_group"):
        yield Event(
            Kind.MMA_WAIT, amount=ir.constant(statement.value.args[0]) or 0, statements=only
        )
    elif not ir.blocks_of(statement) and (used := kernel.mentions(statement) & registers):
        if name.endswith(("noop_barrier", "func_call")):
            yield Event(Kind.PIN, used, statements=only)
        elif "wgmma" in name:
            yield Event(Kind.MMA, next(iter(used)), statements=only)
        else:
            yield Event(Kind.TOUCH, used, statements=only)


class _Follower:
    """Carries the set of possible states along a course. A mistake is one in all of them."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._numbers: dict[Buffer, int] = {}
        self._verdicts: dict[Step, set[str | None]] = {}
        self._jumped: set[_State] = set()
        self._is_lost = False
        loads = (s for it in kernel.of_kind(Kind.LOAD) for s in it.statements)
        self._loaded = {name for s in loads for it in ir.walk(s) for name in kernel.mentions(it)}

    def verdicts(self, course: Course) -> dict[Event, str | None]:
        """The mistake at each event that can be one; None where there is none."""
        self._follow(course, {_State()})
        overall: dict[Event, set[str | None]] = {}
        for step, verdicts in self._verdicts.items():
            overall.setdefault(step.event, set()).update(verdicts)
        found: dict[Event, str | None] = dict.fromkeys(overall)
        for step, verdicts in () if self._is_lost else self._verdicts.items():
            # A condition may keep a step out of just the iterations in which it would be wrong.
            if None not in (overall[step.event] if step.in_doubt else verdicts):
                found[step.event] = min(filter(None, verdicts))
        return found

    def _follow(self, course: Course, states: set[_State]) -> set[_State]:
        for it in course:
            if len(states) > _MOST_STATES:
                self._is_lost = True
                return set()
            if isinstance(it, Choice):
                states = set().union(*(self._follow(way, states) for way in it.ways))
            elif isinstance(it, Loop):
                states = self._loop(it, states)
            elif it.event.kind is Kind.JUMP:
                self._jumped |= states
                states = set()
            else:
                states = {self._step(it, state) for state in states}
        return states

    def _loop(self, loop: Loop, states: set[_State]) -> set[_State]:
        outer, self._jumped = self._jumped, set()
        seen = new = self._follow(loop.first, states) | self._jumped
        while new:
            new = (self._follow(loop.later, new) | self._jumped) - seen
            seen = seen | new
        self._jumped = outer
        return seen

    def _step(self, step: Step, state: _State) -> _State:
        event, verdict = step.event, None
        if event.kind is Kind.FENCE:
            return replace(state, is_fenced=True)
        if event.kind is Kind.COMMIT:
            batches = (*state.batches, state.uncommitted)
            oldest = frozenset().union(*batches[: 1 - _DEEPEST])
            batches = (oldest, *batches[1 - _DEEPEST :]) if len(batches) > _DEEPEST else batches
            return replace(state, batches=batches, uncommitted=frozenset())
        if event.kind is Kind.MMA_WAIT:
            done = max(len(state.batches) - event.amount, 0) if event.amount < _DEEPEST else None
            ended = (it for batch in state.batches[:done] for it in batch if isinstance(it, int))
            left = () if done is None else state.batches[done:]
            return replace(state, batches=left, unpinned=state.unpinned.union(ended))
        if event.kind is Kind.PIN:
            return replace(state, unpinned=state.unpinned - self._numbered(event.subject))
        if event.kind is Kind.READER_ADVANCE:
            (reader,) = self._numbered({event.stage})
            *batches_, uncommitted = (
                _behind(it, reader) for it in (*state.batches, state.uncommitted)
            )
            return replace(state, batches=tuple(batches_), uncommitted=uncommitted)
        running = frozenset().union(*state.batches)
        if event.kind is Kind.RELEASE:
            verdict = _EARLY if (*self._numbered({event.stage}), event.amount) in running else None
        elif event.kind is Kind.TOUCH:
            used = self._numbered(event.subject)
            causes = (
                (state.uncommitted, _NO_BATCH),
                (running, _NO_WAIT),
                (state.unpinned, _NO_PIN),
            )
            verdict = next((message for items, message in causes if used & items), None)
            state = replace(state, written=state.written | used, unread=state.unread - used)
        else:
            verdict, state = self._issue(step, state)
        self._verdicts.setdefault(step, set()).add(verdict)
        return state

    def _issue(self, step: Step, state: _State) -> tuple[str | None, _State]:
        event = step.event
        own, adds = self._numbered({event.subject}), _decided(event.amount, step.facts)
        # A stage may also number tiles that the consumers write, which its release does not free.
        tiles = zip(reversed(event.tiles), reversed(event.operands), strict=False)
        staged = (it for it, (buffer, _) in tiles if buffer in self._loaded or not self._loaded)
        indices = map(self._kernel.resolved, staged)
        readers = {it.source for it in indices if isinstance(it, ir.TensorLoad)}
        verdict = None
        if not state.is_fenced:
            verdict = _NO_BATCH
        elif adds and not own & state.written:
            verdict = _UNSET
        elif adds is False and own & state.unread:
            verdict = _DISCARDS
        return verdict, replace(
            state,
            uncommitted=state.uncommitted | own | {(it, 0) for it in self._numbered(readers)},
            written=state.written | own,
            unread=state.unread | own,
        )

    def _numbered(self, buffers: set[Buffer]) -> frozenset[int]:
        return frozenset(self._numbers.setdefault(it, len(self._numbers)) for it in buffers)


def _behind(items: Items, reader: int) -> Items:
    """The items after a reader's advance, which leaves its stages one further behind."""
    moved = (
        (reader, it[1] + 1) if isinstance(it, tuple) and it[0] == reader else it for it in items
    )
    return frozenset(it for it in moved if it != (reader, _DEEPEST))


def _decided(condition: object, facts: ir.OpenKernel) -> bool | None:
    """A condition's value where these facts hold; None if it is not known."""
    if not isinstance(condition, ir.ExprNode):
        return None if condition is None else bool(condition)
    branch = ir.IfThenElse(condition != 0, ir.Evaluate(1), None)
    ways = facts.ways_through(branch)
    return None if len(ways) > 1 else bool(ways[0].same_as(branch.then_case))
