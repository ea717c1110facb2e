"""How a kernel's threads are divided into lanes, and which thread records each."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from tirx_prof.capture.places import Group, Place, SiteKind
from tirx_prof.capture.stand_ins import StandIn
from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARPGROUP_THREADS
from tirx_prof.codegen.ir import DeviceEntry, Expr, Stmt
from tirx_prof.probes.markers import Kind, Marker, marker_of
from tirx_prof.probes.passes.first_warps import leave_first_warps
from tirx_prof.probes.passes.idle_warp import find_idle_warp
from tirx_prof.probes.passes.reach import Reach, Unknown
from tirx_prof.probes.passes.regions import RECORDED
from tirx_prof.probes.passes.roles import Roles
from tirx_prof.probes.profiler import OWN_GROUPS
from tirx_prof.probes.recorders.plan import LANE_THREADS
from tirx_prof.support.errors import MarkerError


class Lanes:
    """A kernel's lanes: as its author chose them, or else one for each thread in `leaders`.

    Attributes:
        count: The recording threads of a block, unless that follows from its size.
        groups, warp_roles: Empty where only the launch settles them.
        stand_ins: The threads that record what a lane's own thread does not come to.
    """

    def __init__(
        self, entry: DeviceEntry, leaders: Sequence[int] | None, places: Mapping[str, Place]
    ) -> None:
        self.marker, self._leaders = _lanes_of(entry), leaders
        self.unit = "lane" if leaders else self.marker.name
        self._markers = {
            statement: marker.name
            for statement in ir.walk(entry.statement)
            if (marker := marker_of(statement)) and marker.kind in RECORDED
        }
        self.reach: Reach | None = None
        self.groups: tuple[Group, ...] = ()
        self.warp_roles: tuple[str, ...] = ()
        self.stand_ins: tuple[StandIn, ...] = ()
        if threads := ir.constant(entry.threads):
            self.reach = Reach(entry.statement, threads)
            roles = Roles(self.reach, list(self._markers))
            chosen = list(leaders or self._authors_leaders(self.reach))
            if not self.marker.operands:
                sites = self._markers | _waits_of_one_thread(entry.statement, places)
                moved, self.stand_ins = leave_first_warps(self.reach, chosen, sites, places)
                if moved != chosen:
                    chosen, self._leaders = moved, [*moved, *(it.thread for it in self.stand_ins)]
            self.groups = tuple(map(roles.group, chosen))
            self.warp_roles = tuple(roles.of_warp)
        self.count = len(self._leaders) if self._leaders else None
        if self.unit == OWN_GROUPS:
            self.count = int(self.marker.operands[2])

    @property
    def _threads(self) -> list[int]:
        return [it.thread for it in self.groups] + [it.thread for it in self.stand_ins]

    def idle_warp(self, entry: Stmt) -> int | None:
        """A warp that can serve the lanes. An author's leader may never start its lane."""
        if not (self.reach and self.groups) or self.marker.operands:
            return None
        return find_idle_warp(entry, self.reach, self._threads)

    def group_and_leader(self, marker: Marker) -> tuple[Expr, Expr]:
        """A thread's row, and whether it records. `marker` is the one that opens the lane."""
        if self.unit == OWN_GROUPS:
            return marker.operands[1], marker.operands[0]
        thread = ir.device_call("tirx_prof::thread_in_block", source="", returns="uint32")
        zero = ir.const(0, "uint32")
        if self._leaders:
            leads = [ir.EQ(thread, ir.const(it, "uint32")) for it in self._leaders]
            rows = (it.astype("uint32") * ir.const(row, "uint32") for row, it in enumerate(leads))
            return sum(rows, zero), functools.reduce(ir.Or, leads)
        unit = ir.const(LANE_THREADS[self.unit], "uint32")
        return thread // unit, marker.operands[0] if marker.operands else ir.EQ(thread % unit, zero)

    def doubtful_regions(self) -> set[str]:
        """The regions that threads may pass without any recording thread doing so."""
        reach, leaders = self.reach, self._threads
        if not reach:
            return set(self._markers.values())

        def is_doubtful(statement: Stmt) -> bool:
            here = reach.of[statement]
            if statement in reach.by_warpgroup:
                recorded = {leader // WARPGROUP_THREADS for leader in leaders if here[leader]}
                return not recorded.issuperset((np.flatnonzero(here) // WARPGROUP_THREADS).tolist())
            return statement in reach.unsure or bool(here.any() and not here[leaders].any())

        return {name for statement, name in self._markers.items() if is_doubtful(statement)}

    def _authors_leaders(self, reach: Reach) -> list[int]:
        operands, unit = self.marker.operands, LANE_THREADS.get(self.unit, 1)
        leads = reach.value(operands[0]) if operands else reach.threads % unit == 0
        group = reach.value(operands[1]) if self.unit == OWN_GROUPS else reach.threads // unit
        if isinstance(leads, Unknown) or isinstance(group, Unknown):
            return []
        found = sorted((int(group[thread]), int(thread)) for thread in np.flatnonzero(leads))
        is_whole = [lane for lane, _ in found] == list(
            range(int(operands[2] if operands[2:] else group[-1] + 1))
        )
        return [thread for _, thread in found] if is_whole else []


def _waits_of_one_thread(entry: Stmt, places: Mapping[str, Place]) -> dict[Stmt, str]:
    """The sites whose automatic markers stand outside the `if` that picks their thread."""
    found = {}
    for block in ir.walk(entry):
        for first, second in itertools.pairwise(ir.blocks_of(block)):
            marker = marker_of(first) if isinstance(second, ir.IfThenElse) else None
            place = places.get(marker.name) if marker and marker.kind is Kind.BEGIN else None
            if place and place.automatic and place.kind != SiteKind.KERNEL:
                found[ir.blocks_of(second)[0]] = place.region
    return found


def _lanes_of(entry: DeviceEntry) -> Marker:
    """The marker that chooses a kernel's lanes; raises a `MarkerError` if several disagree."""
    chosen: list[Marker] = []

    def shape(marker: Marker) -> tuple[object, ...]:
        return marker.name, len(marker.operands), [int(count) for count in marker.operands[2:]]

    def visit(statement: Stmt, opened: bool) -> bool:
        """Whether a thread may have opened its lane by the end of the statement."""
        marker, blocks = marker_of(statement), ir.blocks_of(statement)
        if marker and marker.kind is Kind.LANES:
            where = ir.place(statement)
            if opened and marker.operands:
                raise MarkerError(
                    f"{where}: a CudaProfiler with a leader starts its lane, so a thread can come "
                    "here only once; create it outside loops, and pass it to helpers"
                )
            if chosen and shape(marker) != shape(chosen[0]):
                raise MarkerError(
                    f"{where}: this CudaProfiler's lanes differ from an earlier one's"
                )
            chosen.append(marker)
            return bool(marker.operands)
        if isinstance(statement, ir.IfThenElse):
            return max(visit(block, opened) for block in blocks)
        before = opened
        for block in blocks:
            opened = visit(block, opened)
        if opened and not before and ir.is_loop(statement):
            visit(statement.body, opened)  # the second iteration
        return opened

    visit(entry.statement, False)
    return chosen[0] if chosen else Marker(Kind.LANES, "warpgroup")
