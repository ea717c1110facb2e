"""What the source tells of a kernel's regions: which close where they open, and how many run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import IRModule, Stmt
from tirx_prof.codegen.lines import Tagged, tag_statements
from tirx_prof.probes.markers import Kind, Marker, erase_markers, marker_of, markers_in
from tirx_prof.probes.passes.statements import predicate_of

RECORDED = (Kind.BEGIN, Kind.END, Kind.INSTANT)
# A region's name after those of the regions around it.
Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Region:
    """A region whose begin and end stand in the same block, as those of a `with` do."""

    path: Path
    loop_depth: int
    innermost: bool  # no marker lies within it


# Called for each marker with its statement, and its region if that is paired.
LowerMarker = Callable[[Marker, Stmt, Region | None], Stmt]


class RegionWalker:
    """Rewrites markers, and ends paired regions before a `break`, `continue` or `return`.

    Others, such as one that ends in the next iteration, are recorded just as they are marked.
    """

    def __init__(self, lower: LowerMarker, before_return: Stmt) -> None:
        self._lower, self._before_return = lower, before_return
        self.properly_nested = True

    def rewrite(self, body: Stmt) -> Stmt:
        """The body with each marker lowered."""
        return self._block(body, [], 0)

    def _block(self, block: Stmt, outer: list[Region], loop_depth: int) -> Stmt:
        markers_within = iter(_markers_within_begins(block))
        opened = list(outer)

        def visit(statement: Stmt) -> Stmt:
            inner = ir.blocks_of(statement)
            if _is_transparent(statement):
                return ir.with_blocks(statement, [visit(s) for s in inner])
            if inner:
                depth = loop_depth + ir.is_loop(statement)
                blocks = [self._block(b, opened, depth) for b in inner]
                return ir.with_blocks(statement, blocks)
            marker = marker_of(statement)
            if marker is None:
                return self._jump(statement, opened, loop_depth)
            region = None
            if marker.kind is Kind.BEGIN and (within := next(markers_within)) is not None:
                path = (*(r.path[-1] for r in opened), marker.name)
                opened.append(region := Region(path, loop_depth, innermost=not within))
            elif marker.kind is Kind.END:
                region = self._close(opened, marker.name)
            self.properly_nested &= bool(region) or marker.kind not in (Kind.BEGIN, Kind.END)
            return self._lower(marker, statement, region)

        rewritten = visit(block)
        if opened != outer and not _ends_in_jump(block):
            self.properly_nested = False  # a region of the enclosing block ends on this path too
        return rewritten

    def _close(self, opened: list[Region], name: str) -> Region | None:
        region = next((r for r in reversed(opened) if r.path[-1] == name), None)
        if region:
            self.properly_nested &= region is opened[-1]
            opened.remove(region)
        return region

    def _jump(self, statement: Stmt, opened: list[Region], loop_depth: int) -> Stmt:
        if _returns(statement):
            left, last = opened, [self._before_return]
        elif _leaves_iteration(statement):
            left, last = [region for region in opened if region.loop_depth == loop_depth], []
        else:
            return statement
        ends = [self._lower(Marker(Kind.END, r.path[-1]), statement, r) for r in reversed(left)]
        return ir.sequence(*ends, *last, statement)


def tag_with_regions(module: IRModule) -> Tagged:
    """The module without markers; each statement's origin names the regions that were around it."""
    around: dict[Stmt, Path] = {}

    def visit(statement: Stmt, opened: Path) -> Path:
        around[statement] = opened
        marker, blocks = marker_of(statement), ir.blocks_of(statement)
        if marker and marker.kind is Kind.BEGIN:
            return (*opened, marker.name)
        if marker and marker.kind is Kind.END and marker.name in opened:
            last = len(opened) - 1 - opened[::-1].index(marker.name)
            return opened[:last] + opened[last + 1 :]
        if isinstance(statement, ir.IfThenElse):
            ends = [(visit(block, opened), _ends_in_jump(block)) for block in blocks]
            return next((path for path, jumps in ends if not jumps), opened)
        for block in blocks:
            opened = visit(block, opened)
        return opened

    for function in ir.functions(module).values():
        visit(function.body, ())
    tagged = tag_statements(module, lambda s: None if marker_of(s) else around[s])
    return Tagged(erase_markers(tagged.module), tagged.origins)


def most_records(statement: Stmt) -> float:
    """How many records a thread writes at the most; infinity if a loop's length is not constant."""
    if marker := marker_of(statement):
        return float(marker.kind in RECORDED)
    inner = [most_records(block) for block in ir.blocks_of(statement)]
    if not any(inner):
        return 0
    if isinstance(statement, ir.IfThenElse):
        return max(inner)
    if isinstance(statement, ir.While):
        return math.inf
    if ir.is_loop(statement):
        trips = ir.constant(statement.extent)
        return math.inf if trips is None else max(trips, 1) * inner[0]
    return sum(inner)


def _is_transparent(statement: Stmt) -> bool:
    return isinstance(statement, ir.SeqStmt) or ir.is_scope(statement)


def flatten(block: Stmt, until: Callable[[Stmt], bool] = lambda _: False) -> Iterator[Stmt]:
    """The statements of a block that run one after the other. `until` keeps a scope whole."""
    if _is_transparent(block) and not until(block):
        for inner in ir.blocks_of(block):
            yield from flatten(inner, until)
    else:
        yield block


def _markers_within_begins(block: Stmt) -> list[int | None]:
    """For each begin in the block itself: the markers up to its end there, or None without one."""
    within: list[int | None] = []
    waiting: dict[str, list[tuple[int, int]]] = {}
    passed = 0
    for statement in flatten(block):
        marker = marker_of(statement)
        if marker and marker.kind is Kind.BEGIN:
            waiting.setdefault(marker.name, []).append((len(within), passed + 1))
            within.append(None)
        elif marker and marker.kind is Kind.END and waiting.get(marker.name):
            index, passed_at_begin = waiting[marker.name].pop()
            within[index] = passed - passed_at_begin
        passed += len(markers_in(statement))
    return within


def _returns(statement: Stmt) -> bool:
    exits = ("tirx.thread_return", "tirx.ptx.exit")
    is_exit = ir.op_name(statement) in exits and predicate_of(statement) is None
    return is_exit or isinstance(statement, ir.Return)


def _leaves_iteration(statement: Stmt) -> bool:
    jumps = ("tirx.break_loop", "tirx.continue_loop")
    return isinstance(statement, ir.Break | ir.Continue) or ir.op_name(statement) in jumps


@ir.per_statement
def is_jump(statement: Stmt) -> bool:
    """Whether a statement is a `break`, a `continue` or a `return`."""
    return _returns(statement) or _leaves_iteration(statement)


def has_jump(block: Stmt) -> bool:
    """Whether a `break`, `continue` or `return` lies anywhere within."""
    return any(map(is_jump, ir.walk(block)))


def _ends_in_jump(block: Stmt) -> bool:
    *_, last = flatten(block)
    return is_jump(last)
