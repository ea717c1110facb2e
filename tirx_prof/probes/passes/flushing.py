"""Where a traced lane flushes: it syncs its clock, and empties full staging."""

from collections.abc import Callable, Iterator

from tirx_prof.capture.places import Work
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Stmt
from tirx_prof.probes.passes.regions import flatten, has_jump
from tirx_prof.probes.passes.statements import work_of

_MOST_UNFLUSHED = 128  # the packets of all trips of a loop without a flush
_MOST_IN_A_LOOP = 12  # the packets of an innermost loop that never call for a second flush


class FlushPoints:
    """Chooses among the `option`s to flush. `puts` are the statements that store a packet.

    Each loop flushes once, unless it has few trips and `is_brief`. If it issues MMAs, it does so at
    the next option: the tensor cores have work then, so the time is not missed.
    """

    def __init__(self, is_brief: Callable[[Stmt], bool]) -> None:
        self._is_brief = is_brief
        self.puts: set[Stmt] = set()
        self.chosen: set[Stmt] = set()
        self._options: set[Stmt] = set()

    def option(self, flush: Stmt) -> Stmt:
        """Note and return a flush for a place at which no clock read waits in a register."""
        self._options.add(flush)
        return flush

    def choose(self, body: Stmt, stretch: float) -> int:
        """Choose anew, for about `stretch` packets between two flushes; returns the most."""
        self.chosen, self._most, self._limit = set(), 0, stretch
        self._fewest = min(max(self._innermost_puts(body), default=0), _MOST_IN_A_LOOP) + 1
        self._visit(body, 0, stretch / 2)
        return self._most

    def apply(self, body: Stmt) -> Stmt:
        """The body without the options that were not chosen."""
        unused = self._options - self.chosen
        return ir.transform(body, lambda it: ir.Evaluate(0) if it in unused else it)

    def _count_puts(self, statement: Stmt) -> int:
        return sum(it in self.puts for it in ir.walk(statement))

    def _innermost_puts(self, body: Stmt) -> Iterator[int]:
        for loop in filter(ir.is_loop, ir.walk(body)):
            if not any(ir.is_loop(it) and self._count_puts(it) for it in ir.walk(loop.body)):
                yield self._count_puts(loop)

    def _visit(self, statement: Stmt, packets: int, due: float) -> int:
        """Given the packets since the last flush, return those after a statement.

        An option is taken once they are `due`. That is later within a branch, as a flush there
        leaves the other paths as they were.
        """
        blocks = ir.blocks_of(statement)
        if statement in self._options:
            if packets >= max(due, self._fewest):
                self.chosen.add(statement)
            return 0 if statement in self.chosen else packets
        if statement in self.puts:
            self._most = max(self._most, packets + 1)
            return packets + 1
        if isinstance(statement, ir.IfThenElse):
            ends = [self._visit(block, packets, (due + self._limit) / 2) for block in blocks]
            return max(ends) if len(ends) == 2 else max(*ends, packets)
        if ir.is_loop(statement):
            if not (puts := self._count_puts(statement)):
                return packets
            trips = None if isinstance(statement, ir.While) else ir.constant(statement.extent)
            is_few = trips is not None and 0 < trips * puts < min(due, _MOST_UNFLUSHED)
            if not (trips and is_few and not has_jump(statement) and self._is_brief(statement)):
                return self._loop(blocks[0], packets, due)
            blocks *= trips
        for block in blocks:
            packets = self._visit(block, packets, due)
        return packets

    def _loop(self, body: Stmt, packets: int, due: float) -> int:
        steps, jumps = list(flatten(body)), has_jump(body)
        options = [it for it in steps if it in self._options]
        if jumps:  # only the first option lies on every path
            self.chosen.add(options[0])
        elif not self.chosen.intersection(options):
            last_mma = max((at for at, it in enumerate(steps) if _issues_mma(it)), default=None)
            later = () if last_mma is None else steps[last_mma:]
            self.chosen.add(next((it for it in later if it in self._options), options[-1]))
        outer_most, self._most = self._most, 0
        while True:
            after = self._visit(body, packets, due)
            after = max(after, self._most) if jumps else after  # it can leave from anywhere
            if after <= packets:
                break
            packets = after
        self._most = max(self._most, outer_most)
        return packets


def _issues_mma(statement: Stmt) -> bool:
    return any(Work.MMA in work_of(inner) for inner in ir.walk(statement))
