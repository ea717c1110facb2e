"""Where a traced lane flushes: it syncs its clock, and empties full staging."""

from collections.abc import Iterator

from tirx_prof.capture.places import Work
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Stmt
from tirx_prof.probes.passes.regions import flatten, has_jump
from tirx_prof.probes.passes.statements import work_of

_MOST_IN_A_LOOP = 12  # the packets of an innermost loop that never call for a second flush


class FlushPoints:
    """Chooses among the `option`s to flush. `puts` are the statements that store a packet.

    Each loop flushes once. If it issues MMAs, it does so at the next option: the tensor cores have
    work then, so the time is not missed.
    """

    def __init__(self) -> None:
        self.puts: set[Stmt] = set()
        self.chosen: set[Stmt] = set()
        self._options: dict[Stmt, bool] = {}

    def option(self, flush: Stmt, is_needed: bool) -> Stmt:
        """Note and return a flush for a place at which no clock read waits in a register."""
        self._options[flush] = is_needed
        return flush

    def choose(self, body: Stmt, stretch: float) -> int:
        """Choose anew, for about `stretch` packets between two flushes; returns the most."""
        self.chosen = {flush for flush, is_needed in self._options.items() if is_needed}
        in_a_loop = min(max(self._innermost_puts(body), default=0), _MOST_IN_A_LOOP)
        self._limit, self._most = max(stretch, in_a_loop + 1), 0
        self._visit(body, 0)
        return self._most

    def apply(self, body: Stmt) -> Stmt:
        """The body without the options that were not chosen."""
        unused = self._options.keys() - self.chosen
        return ir.transform(body, lambda it: ir.Evaluate(0) if it in unused else it)

    def _count_puts(self, statement: Stmt) -> int:
        return sum(it in self.puts for it in ir.walk(statement))

    def _innermost_puts(self, body: Stmt) -> Iterator[int]:
        for loop in filter(ir.is_loop, ir.walk(body)):
            if not any(ir.is_loop(it) and self._count_puts(it) for it in ir.walk(loop.body)):
                yield self._count_puts(loop)

    def _visit(self, statement: Stmt, packets: int) -> int:
        """Given the packets since the last flush, return those after a statement."""
        blocks = ir.blocks_of(statement)
        if statement in self._options:
            if packets >= self._limit:
                self.chosen.add(statement)
            return 0 if statement in self.chosen else packets
        if statement in self.puts:
            self._most = max(self._most, packets + 1)
            return packets + 1
        if isinstance(statement, ir.IfThenElse):
            ends = [self._visit(block, packets) for block in blocks]
            return max(ends) if len(ends) == 2 else max(*ends, packets)
        if trips := self._unrolled_trips(statement):
            blocks *= trips
        elif ir.is_loop(statement):
            return self._loop(statement.body, packets) if self._count_puts(statement) else packets
        for block in blocks:
            packets = self._visit(block, packets)
        return packets

    def _unrolled_trips(self, statement: Stmt) -> int:
        """The trips of an unrolled loop that can do without a flush of its own; else 0."""
        if getattr(statement, "kind", None) != ir.ForKind.UNROLLED or has_jump(statement):
            return 0
        trips = max(ir.constant(statement.extent) or 0, 0)
        return trips if 0 < trips * self._count_puts(statement) < min(self._limit, 64) else 0

    def _loop(self, body: Stmt, packets: int) -> int:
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
            after = self._visit(body, packets)
            after = max(after, self._most) if jumps else after  # it can leave from anywhere
            if after <= packets:
                break
            packets = after
        self._most = max(self._most, outer_most)
        return packets


def _issues_mma(statement: Stmt) -> bool:
    return any(Work.MMA in work_of(inner) for inner in ir.walk(statement))
