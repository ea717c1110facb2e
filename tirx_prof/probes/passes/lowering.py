"""The pass that turns markers into probes: it numbers the regions, and picks lanes and a strategy.

The kernel keeps its signature. Before each launch its host code calls `LAUNCH_HOOK` with the size
of the grid, and gets back where the records go. A build for replays is launched without host code,
with the parameters of the plain kernel, and reads the same from constant memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tirx_prof.capture import layouts
from tirx_prof.capture.model import Array, Mode
from tirx_prof.capture.places import ARRIVALS, SiteKind
from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.codegen.ir import DeviceEntry, Expr, IRModule, Stmt, map_entries
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.probes.markers import Kind, Marker, markers_in
from tirx_prof.probes.options import Share
from tirx_prof.probes.passes.automatic import Marked
from tirx_prof.probes.passes.early_reads import settle_barriers
from tirx_prof.probes.passes.lanes import Lanes
from tirx_prof.probes.passes.reach import Reach
from tirx_prof.probes.passes.refusal import locate_kernels
from tirx_prof.probes.passes.regions import RECORDED, Region, RegionWalker, most_records
from tirx_prof.probes.passes.strategy import Body, Calls, Strategy
from tirx_prof.probes.passes.summing import MOST_IN_REGISTERS, Summing
from tirx_prof.probes.passes.tracing import Tracing
from tirx_prof.probes.passes.watchdog import Watchdog
from tirx_prof.probes.recorders.device_code import device_code
from tirx_prof.probes.recorders.plan import (
    LANE_FIELDS,
    LANE_THREADS,
    LAUNCH_CONSTANTS,
    LAUNCH_FIELDS,
    LAUNCH_HOOK,
    KernelPlan,
)
from tirx_prof.support.errors import MarkerError
from tirx_prof.support.integers import ceil_div

_FIXED_STATE_WORDS, _STATE_WORDS_PER_SITE = 24, 4


@dataclass(frozen=True)
class Instrumented:
    """A module with probes, and the meaning of the numbers that they write."""

    module: IRModule
    regions: tuple[str, ...]
    roles: tuple[str, ...]
    kernels: tuple[KernelPlan, ...]
    reaches: Mapping[str, Reach]  # by kernel, where the block's size is known


@dataclass(frozen=True)
class _Shared:
    """The mode, names and watchdog that all kernels of a module share."""

    mode: Mode
    regions: tuple[str, ...]
    roles: list[str]
    marked: Marked | None
    watchdog: Watchdog | None
    for_replay: bool
    share: Share


def instrument(
    module: IRModule,
    mode: Mode,
    plain: Mapping[str, KernelResources],
    marked: Marked | None = None,
    watchdog: Watchdog | None = None,
    *,
    for_replay: bool = False,
    share: Share = Share(),  # noqa: B008
) -> Instrumented:
    """Lower the markers of every kernel; `plain` describes their build without markers.

    `marked` is given if the module is the result of `add_markers`.
    """
    functions = ir.functions(module)
    markers = [m for name in sorted(functions) for m in markers_in(functions[name].body)]
    regions = _names(markers, RECORDED)
    if not regions:
        raise MarkerError(
            f"{locate_kernels(module)}: the kernel has no markers: add `prof = CudaProfiler()` and "
            "`with prof.region(...)`, or pass auto=True. One that passes its own profiler_buffer "
            "is built with tirx_prof.build."
        )
    if len(regions) > layouts.MAX_EVENTS:
        raise MarkerError(
            f"{locate_kernels(module)}: {len(regions)} region names; "
            f"at most {layouts.MAX_EVENTS} are possible"
        )
    roles = list(_names(markers, (Kind.ROLE,)))
    shared = _Shared(mode, regions, roles, marked, watchdog, for_replay, share)
    plans: list[KernelPlan] = []
    reaches: dict[str, Reach] = {}

    def lower_entry(entry: DeviceEntry) -> Stmt:
        if not markers_in(entry.statement):
            return entry.statement
        if entry.name not in plain:
            raise MarkerError(
                f"{entry.place}: TVM built no kernel named {entry.name} for this code; remove any "
                "kernel that can never run, and rename any function that is named like a kernel"
            )
        kernel = _Kernel(entry, len(plans), plain[entry.name], shared)
        plans.append(kernel.plan)
        reaches.update({entry.name: kernel.reach} if kernel.reach else {})
        return kernel.launch()

    lowered = map_entries(module, lower_entry)
    return Instrumented(lowered, regions, tuple(shared.roles), tuple(plans), reaches)


class _Kernel:
    """Starts and ends the lanes of one kernel, and leaves its markers to the mode's strategy."""

    def __init__(
        self, entry: DeviceEntry, index: int, plain: KernelResources, shared: _Shared
    ) -> None:
        self._entry, self._index, self._shared, marked = entry, index, shared, shared.marked
        self._places = {it.region: it for it in marked.places} if marked else {}
        self._fields = {
            name: _constant_field(at) if shared.for_replay else ir.Var(f"prof_{name}", "int64")
            for at, name in enumerate(LAUNCH_FIELDS)
        }
        leaders = marked.leaders.get(entry.name) if marked else None
        self._lanes = lanes = Lanes(entry, leaders, self._places)
        self.reach = lanes.reach
        markers = [it for it in markers_in(entry.statement) if it.kind in RECORDED]
        sums = min(len(markers), MOST_IN_REGISTERS) if shared.mode == "summary" else 0
        self._state_words = _FIXED_STATE_WORDS + _STATE_WORDS_PER_SITE * sums
        self._call = Calls(index, self._state_words)
        self._strategy = self._choose_strategy(self._body(), plain)
        roles = [lanes.warp_roles[it.thread // WARP_THREADS] for it in lanes.groups if marked]
        shared.roles.extend(role for role in dict.fromkeys(roles) if role not in shared.roles)
        self.plan = KernelPlan(
            name=entry.name,
            lane_unit=lanes.unit,
            own_groups=lanes.count,
            most_records=most_records(entry.statement),
            regions=self._expected_regions(markers) if shared.share.of == 1 else (),
            encoding=self._strategy.encoding,
            lanes=lanes.groups,
            roles=tuple(map(shared.roles.index, roles)),
            stand_ins=lanes.stand_ins,
            frames=entry.grid_frames,
        )

    def launch(self) -> Stmt:
        """The host's call of the launch hook, followed by the kernel with its probes."""
        strategy, call = self._strategy, self._call
        source = "".join(map(device_code, ("managed.cuh", *strategy.source_files)))
        source += f"using {call.type} = {strategy.recorder};\n"
        reset = f"{call.type}::reset<{self._state_words}>"
        prologue = (
            ir.AllocBuffer(call.state),
            ir.Evaluate(ir.device_call(reset, call.state.data, source=source)),
        )
        body = ir.inside_scopes(strategy.statement, lambda it: ir.sequence(*prologue, it))
        kernel = ir.with_blocks(self._entry.statement, [body])
        if size_bytes := strategy.encoding.shared_end_bytes:
            kernel = ir.with_shared_bytes(kernel, size_bytes)
        if self._shared.for_replay:
            return kernel
        answer, allocation, words = ir.host_words("prof_launch", len(LAUNCH_FIELDS))
        sizes = (self._entry.blocks, self._entry.threads)
        return ir.sequence(
            allocation,
            ir.Evaluate(ir.call_packed(LAUNCH_HOOK, self._index, *sizes, answer)),
            *map(ir.Bind, self._fields.values(), words),
            kernel,
        )

    def _body(self) -> Body:
        """The kernel with all that does not depend on the mode."""
        call, lanes, finish = self._call, self._lanes, self._call("finish")
        markers: dict[Stmt, tuple[Marker, Region | None]] = {}
        origins: dict[Stmt, Stmt] = {}
        opens: list[Stmt] = []
        finishes: list[Stmt] = []

        def open_lane(marker: Marker) -> Stmt:
            fields = (self._fields[name] for name in LANE_FIELDS)
            opens.append(call("open", *fields, *lanes.group_and_leader(marker)))
            return opens[-1]

        def lower(marker: Marker, statement: Stmt, region: Region | None) -> Stmt:
            if marker.kind is Kind.LANES:
                opening = (open_lane(marker), call("store_start", True)) if marker.operands else ()
                return ir.sequence(*opening)
            if marker.kind is Kind.ROLE:
                return call("role", self._shared.roles.index(marker.name))
            own = marker.statement(statement.span)
            markers[own], origins[own] = (marker, region), statement
            return own

        body = settle_barriers(ir.blocks_of(self._entry.statement)[0])
        if watchdog := self._shared.watchdog:
            watch = (self._fields["hang_log"], self._fields["hang_timeout_ns"])
            body = watchdog.guard(body, *watch, self._entry.name, lanes.warp_roles)
        walker = RegionWalker(lower, finish)
        body = walker.rewrite(_around_roles(body, call("store_start", False), finish))
        if not lanes.marker.operands:
            body = ir.inside_scopes(body, lambda it: ir.sequence(open_lane(lanes.marker), it))

        def threads_at(marker: Stmt) -> Array:
            return lanes.reach.of[origins[marker]] if lanes.reach else np.ones(1, bool)

        def own_finish(statement: Stmt) -> Stmt:  # a strategy tells statements apart by identity
            if not statement.same_as(finish):
                return statement
            finishes.append(call("finish"))
            return finishes[-1]

        body = ir.transform(body, own_finish)
        is_nested = walker.properly_nested
        return Body(body, markers, opens, finishes, is_nested, threads_at)

    def _choose_strategy(self, body: Body, plain: KernelResources) -> Strategy:
        groups = self._lanes.count
        if groups is None and plain.threads:
            groups = ceil_div(plain.threads, LANE_THREADS[self._lanes.unit])
        if self._shared.mode == "summary":
            return Summing(body, self._call, plain, self._places, groups, self._shared.share)
        named = (SiteKind.BARRIER, SiteKind.BARRIER_ARRIVAL)
        at_named = {name for name, place in self._places.items() if place.kind in named}
        regions, idle_warp = self._shared.regions, self._lanes.idle_warp(self._entry.statement)
        return Tracing(body, self._call, plain, regions, at_named, groups, idle_warp)

    def _expected_regions(self, markers: list[Marker]) -> tuple[str, ...]:
        """The regions whose absence from a capture deserves a warning.

        An automatic region may never run, so it counts only if threads that do not record may run
        it.
        """
        doubtful = self._lanes.doubtful_regions()
        automatic = {name: it for name, it in self._places.items() if it.automatic}
        return tuple(
            name
            for name in _names(markers, RECORDED)
            if name not in automatic or (name in doubtful and automatic[name].kind not in ARRIVALS)
        )


def _constant_field(index: int) -> Expr:
    source = (
        f"\n__constant__ long long {LAUNCH_CONSTANTS}[{len(LAUNCH_FIELDS)}];\n"
        "__forceinline__ __device__ long long tirx_prof_field(int index) "
        f"{{ return {LAUNCH_CONSTANTS}[index]; }}\n"
    )
    return ir.device_call("tirx_prof_field", index, source=source, returns="int64")


def _names(markers: list[Marker], kinds: tuple[Kind, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(marker.name for marker in markers if marker.kind in kinds))


def _around_roles(body: Stmt, first: Stmt, last: Stmt) -> Stmt:
    """Put `first` before a final if/else and `last` in its branches, or both around the body.

    After the roles' branches, all threads would have only as many registers as the poorest role.
    """

    def inside(statement: Stmt) -> Stmt | None:
        blocks = ir.blocks_of(statement)
        if isinstance(statement, ir.SeqStmt) or ir.is_scope(statement):
            tail = inside(blocks[-1])
            return None if tail is None else ir.with_blocks(statement, [*blocks[:-1], tail])
        if isinstance(statement, ir.IfThenElse) and len(blocks) == 2 and markers_in(statement):
            branches = [_around_roles(block, ir.Evaluate(0), last) for block in blocks]
            return ir.sequence(first, ir.with_blocks(statement, branches))
        return None

    if (rewritten := inside(body)) is not None:
        return rewritten
    return ir.inside_scopes(body, lambda s: ir.sequence(first, s, last))
