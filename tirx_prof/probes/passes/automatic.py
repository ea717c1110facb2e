"""The pass that puts markers into a kernel that has none, or has only some."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tirx_prof.capture import layouts, places
from tirx_prof.capture.places import Place, SiteKind
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import DeviceEntry, Expr, IRModule, Stmt, device_entries, map_entries
from tirx_prof.probes.markers import Kind, Marker, marker_of, markers_in
from tirx_prof.probes.passes import statements
from tirx_prof.probes.passes.iket import IketRanges
from tirx_prof.probes.passes.reach import Reach, Unknown
from tirx_prof.probes.passes.regions import RECORDED
from tirx_prof.probes.passes.roles import Roles
from tirx_prof.probes.passes.sites import FoundSite, find_sites, name_sites, sites_of
from tirx_prof.probes.recorders.device_code import device_code
from tirx_prof.support.errors import CompileWarning

_NO_CALLERS = (
    "this TIRx-lite kernel has not recorded who calls its helpers, so sites that share a line are "
    "numbered; import tirx_prof before the kernel is defined to have them named by their callers"
)


@dataclass(frozen=True)
class Marked:
    """A module with automatic markers, and the recording threads chosen for each kernel."""

    module: IRModule
    places: tuple[Place, ...]
    leaders: Mapping[str, Sequence[int]]


def add_markers(
    module: IRModule, wanted: Callable[[Place], bool], *, arrivals: bool, each_warp: bool
) -> Marked:
    """Mark the waits and tile primitives that are `wanted`, and turn IKET's ranges into regions."""
    listed: list[Place] = []

    def take_iket(entry: DeviceEntry) -> Stmt:
        ranges = IketRanges(wanted)
        rewritten = ranges.rewrite(entry.statement)
        listed.extend(ranges.places)
        return rewritten

    module = map_entries(module, take_iket)
    found = [site for site in _sites_of(module) if arrivals or site.kind not in places.ARRIVALS]
    named = zip(found, name_sites(found), strict=True)
    chosen = {site.statement: place for site, place in named if wanted(place)}
    _limit(chosen, module)
    if any(site.after and site.statement in chosen for site in found):
        warnings.warn(_NO_CALLERS, CompileWarning, stacklevel=2)
    leaders: dict[str, Sequence[int]] = {}

    def mark(entry: DeviceEntry) -> Stmt:
        marking = _Marking(entry, chosen, each_warp)
        if marking.leaders:
            leaders[entry.name] = marking.leaders
        return marking.rewrite()

    module = map_entries(module, mark)
    return Marked(module, tuple(dict.fromkeys([*listed, *chosen.values()])), leaders)


def _sites_of(module: IRModule) -> list[FoundSite]:
    found: list[FoundSite] = []
    for name, function in sorted(ir.functions(module).items()):
        entries = device_entries(name, function)
        for entry in entries:
            found += sites_of(function, entry)
        if not entries:
            found += find_sites(function.body, False, "it is in a function that a kernel calls")
    return found


def _limit(chosen: dict[Stmt, Place], module: IRModule) -> None:
    bodies = (function.body for function in ir.functions(module).values())
    names = {marker.name for body in bodies for marker in markers_in(body)}
    for statement, place in chosen.items():
        if not place.skipped and len(names | {place.region}) >= layouts.MAX_EVENTS:
            reason = f"a capture has at most {layouts.MAX_EVENTS} regions; use include= or exclude="
            chosen[statement] = dataclasses.replace(place, skipped=reason)
        elif not place.skipped:
            names.add(place.region)


class _Marking:
    """Marks one kernel. If it has no site, a region around all of it is added to `chosen`."""

    def __init__(self, entry: DeviceEntry, chosen: dict[Stmt, Place], each_warp: bool) -> None:
        self._entry, self._chosen = entry, chosen
        self._reach: Reach | None = None
        self.leaders: list[int] = []
        self._sites = [
            statement
            for statement in ir.walk(entry.statement)
            if self._is_region(statement) or ((m := marker_of(statement)) and m.kind in RECORDED)
        ]
        threads = ir.constant(entry.threads)
        if threads and not any(m.kind is Kind.LANES for m in markers_in(entry.statement)):
            self._reach = Reach(entry.statement, threads)
            self._roles = Roles(self._reach, self._sites or [entry.statement])
            self.leaders = self._roles.leaders(each_warp)

    def rewrite(self) -> Stmt:
        """The kernel with its markers."""
        entry = self._entry.statement
        body = self._visit(ir.blocks_of(entry)[0])
        if not self._sites:
            frames = ir.frames(entry) or self._entry.decorator
            self._chosen[entry] = Place(self._entry.name, SiteKind.KERNEL, frames, automatic=True)
            body = ir.inside_scopes(body, lambda s: _around(s, self._chosen[entry]))
        return ir.with_blocks(entry, [body])

    def _is_region(self, statement: Stmt) -> bool:
        place = self._chosen.get(statement)
        return bool(place and not place.skipped and place.kind not in places.ARRIVALS)

    def _is_arrival(self, statement: Stmt) -> bool:
        place = self._chosen.get(statement)
        return bool(place and not place.skipped and place.kind in places.ARRIVALS)

    def _visit(self, statement: Stmt) -> Stmt:
        if self._is_region(statement):
            marked = self._if_predicate(statement, _around(statement, self._chosen[statement]))
            return statement if marked is None else marked
        if self._is_arrival(statement):
            return self._after_instant(statement, statement)
        if self._only_picks_a_thread(statement):
            inner = ir.blocks_of(statement)[0]
            if self._is_arrival(inner):
                return self._after_instant(inner, statement)
            return _around(statement, self._chosen[inner], inner)
        blocks = [self._visit(block) for block in ir.blocks_of(statement)]
        return ir.with_blocks(statement, blocks)

    def _only_picks_a_thread(self, statement: Stmt) -> bool:
        """Whether this `if` only elects a thread for one site, so that markers can go around it.

        The `if` then stays a predicate, and the whole warp passes the markers.
        """
        if not (self._reach and isinstance(statement, ir.IfThenElse)):
            return False
        inner = ir.blocks_of(statement)[0]
        if statement.else_case is not None or not (
            self._is_arrival(inner) or self._is_region(inner)
        ):
            return False
        if isinstance(self._reach.value(statement.condition), Unknown):
            return False
        # What the marker evaluates, the other threads evaluate too.
        operands = (statements.barrier_of(inner), statements.multicast_mask(inner))
        if statements.predicate_of(inner) is not None or not all(
            it is None or self._is_alike_in_all(it, statement) for it in operands
        ):
            return False
        # A thread that skips a wait need not wait for the one that takes it.
        comes = (
            self._roles.warp_comes_to(inner) if self._is_arrival(inner) else self._reach.of[inner]
        )
        return not (self._reach.of[statement] & ~comes)[self.leaders].any()

    def _is_alike_in_all(self, barrier: Expr, statement: Stmt) -> bool:
        assert self._reach
        value = self._reach.value_at(statement, barrier)
        if isinstance(value, Unknown):
            return value is Unknown.UNIFORM and len(statements.memory_loads(barrier)) <= 1
        return len(set(value[self._reach.of[statement]].tolist())) <= 1

    def _after_instant(self, arrival: Stmt, statement: Stmt) -> Stmt:
        name, barrier = self._chosen[arrival].region, statements.barrier_of(arrival)
        marker = Marker(Kind.INSTANT, name, barrier=barrier)
        if self._chosen[arrival].kind is SiteKind.PAIR_ARRIVAL:
            marker = Marker(Kind.INSTANT, name, (_with_targets(barrier, arrival),))
        marked = self._if_predicate(arrival, marker.statement(arrival.span))
        return statement if marked is None else ir.sequence(marked, statement)

    def _if_predicate(self, site: Stmt, marked: Stmt) -> Stmt | None:
        """`marked` under the `pred=` of the site's instruction; None if the site is skipped."""
        predicate = statements.predicate_of(site)
        if predicate is None or ir.constant(predicate):
            return marked
        calls = ir.nodes_in(predicate, ir.Call)
        if any(getattr(call.op, "name", "") != "tirx.cuda.elect_sync" for call in calls):
            reason = "its predicate cannot be evaluated twice"
            self._chosen[site] = dataclasses.replace(self._chosen[site], skipped=reason)
            return None
        return ir.IfThenElse(ir.as_integer(predicate, "bool"), marked, None)


def _with_targets(barrier: Expr, arrival: Stmt) -> Expr:
    """The value of a PAIR_ARRIVAL: its barrier's number, and which blocks of the pair it is in."""
    mask = statements.multicast_mask(arrival)
    name = f"tirx_prof::pair_arrival<{places.AT_OWN}, {places.AT_PEER}>"
    operands = [barrier] if mask is None else [barrier, mask]
    return ir.device_call(name, *operands, source=device_code("pairs.cuh"), returns="uint32")


def _around(statement: Stmt, place: Place, wait: Stmt | None = None) -> Stmt:
    has_barrier = place.kind in (SiteKind.MBARRIER, SiteKind.BARRIER)
    barrier = statements.barrier_of(statement if wait is None else wait) if has_barrier else None
    return ir.sequence(
        Marker(Kind.BEGIN, place.region, barrier=barrier).statement(statement.span),
        statement,
        Marker(Kind.END, place.region).statement(statement.span),
    )
