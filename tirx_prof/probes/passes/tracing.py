"""The strategy of mode="trace": markers fill packets, which are stored whole."""

import dataclasses
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tirx_prof.capture.layouts import (
    CONTROL_PACKETS,
    KIND_BITS,
    LAYOUT_BITS,
    PACKET_FIELDS,
    PacketLayout,
    Payload,
    Slot,
)
from tirx_prof.capture.managed import Encoding
from tirx_prof.capture.places import SiteKind
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Stmt
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.probes.markers import RECORD_KINDS, Kind, Marker
from tirx_prof.probes.passes.flushing import FlushPoints
from tirx_prof.probes.passes.regions import flatten
from tirx_prof.probes.passes.statements import wait_kind
from tirx_prof.probes.passes.strategy import Body, Calls
from tirx_prof.probes.recorders.staging import Staging, find_staging
from tirx_prof.support.errors import MarkerError
from tirx_prof.support.gpu import capability

_VALUE_FIELDS = {Payload.INT32: 1, Payload.UINT32: 1, Payload.INT64: 2}
_BARRIERS = (Payload.MBARRIER, Payload.NAMED_BARRIER)
_OPEN_ENDED = (SiteKind.MBARRIER, SiteKind.POLL, SiteKind.GRID)
_INLINE_LOOP = re.compile(r"\b(for|while)\s*\(")
_MOST_SHORT_TRIPS = 1 << 16
_FIRST_WITH_BULK_COPIES = 90
_MOST_A_DRAIN = 56  # packets
# The packets between two flushes: many where shared memory has room, since each flush is code.
_STRETCHES = (256, 48, 4)


@dataclass
class _Packet:
    """The records that wait in registers. Field 0 is the head."""

    slots: list[Slot] = field(default_factory=list)
    used_fields: int = 1
    last: Stmt | None = None  # the marker of its last record
    syncs: bool = False

    def fields_for(self, payload: Payload) -> int:
        """The fields that a payload takes. A barrier goes into the head, if its place is free."""
        if payload in _BARRIERS:
            return int(any(it.payload == payload for it in self.slots))
        return _VALUE_FIELDS.get(payload, 0)


class Tracing:
    """Packs neighbouring markers into packets, and chooses where those are stored and flushed.

    A clock read has 32 bits. The host tells its wraps from the syncs at flushes, and from one that
    follows whatever else may work for seconds.

    Args:
        regions: The module's, in the order of their numbers.
        at_named_barriers: The regions whose markers give a named barrier, and not an mbarrier.
        groups: The recording threads of a block, if that is known.
        idle_warp: One that can start the lanes' bulk copies, if there is one.
    """

    source_files = ("sinks.cuh", "trace.cuh")

    def __init__(
        self,
        body: Body,
        call: Calls,
        plain: KernelResources,
        regions: Sequence[str],
        at_named_barriers: Collection[str],
        groups: int | None,
        idle_warp: int | None = None,
    ) -> None:
        self._body, self._call, self._regions = body, call, regions
        self._at_named_barriers = at_named_barriers
        self._layouts: dict[PacketLayout, int] = {(): 0}  # the sync's comes first
        self._before: dict[Stmt, list[Stmt]] = {}
        self._after: dict[Stmt, list[Stmt]] = {}
        self._instead: dict[Stmt, list[Stmt]] = {}
        self._flushes = FlushPoints(self._is_brief)
        self._plan(body.statement, in_loop=False)
        if len(self._layouts) >> LAYOUT_BITS:
            raise MarkerError(f"{plain.name} has too many markers; use include= or exclude=")
        statement = self._rewrite(body.statement)
        staging, slack = self._find_staging(statement, plain, groups)
        if isinstance(staging, Staging):
            halves = 2 if self._flushes.chosen else 1
            idle = "tirx_prof::kNoIdleWarp" if idle_warp is None or halves == 1 else idle_warp
            sizes = f"{halves}, {(staging.packets - CONTROL_PACKETS) // halves}, {slack}"
            sink = f"SharedSink<{staging.offset_bytes}, {sizes}, {groups}, {idle}>"
            encoding = Encoding("shared", shared_end_bytes=staging.end_bytes)
        else:
            self._flushes.choose(statement, math.inf)
            sink, encoding = "GlobalSink", Encoding("global", staging)
        self.recorder = f"tirx_prof::TraceRecorder<tirx_prof::{sink}>"
        self.statement = self._flushes.apply(statement)
        self.encoding = dataclasses.replace(encoding, packets=tuple(self._layouts))

    def _find_staging(
        self, statement: Stmt, plain: KernelResources, groups: int | None
    ) -> tuple[Staging | str, int]:
        """Shared memory or why there is none, and the most packets between the chosen flushes."""
        if capability(plain.arch) < _FIRST_WITH_BULK_COPIES:
            return f"{plain.arch} has no bulk copies", 0
        for stretch in _STRETCHES:
            slack = self._flushes.choose(statement, stretch) + 1  # and a sync
            sizes = [CONTROL_PACKETS + 2 * (slack + it) for it in (stretch, _MOST_A_DRAIN)]
            if not self._flushes.chosen:  # all of a lane's packets wait until its end
                sizes = [CONTROL_PACKETS + slack] * 2
            elif stretch > _MOST_A_DRAIN:
                continue
            if isinstance(staging := find_staging(plain, groups, *sizes), Staging):
                break
        return staging, slack

    def _plan(self, block: Stmt, in_loop: bool) -> None:
        """Fill packets with the markers that a block passes in a row."""
        steps, packet, may_be_late = list(flatten(block)), _Packet(), False
        long_steps = [it for it in steps if self._is_long(it)]
        if len(long_steps) == 1 and in_loop:  # the loop's own flush will do
            long_steps = []
        for step in steps:
            if step in self._body.markers:
                packet = self._add(packet, step, in_loop)
                packet.syncs, may_be_late = packet.syncs or may_be_late, False
            elif step in self._body.holders:
                packet = self._put(packet, self._before, step, in_loop)
                self._before.setdefault(step, []).append(self._flush())
                for inner in ir.blocks_of(step):
                    self._plan(inner, in_loop or ir.is_loop(step))
            may_be_late |= any(map(step.same_as, long_steps))
        if self._instead.keys() & steps or self._body.holders.intersection(steps):
            self._before.setdefault(steps[0], []).insert(0, self._flush())
        self._put(packet, self._after, steps[-1], in_loop)

    def _is_long(self, step: Stmt) -> bool:
        """Whether a step can work for seconds without a flush. A loop with markers has one."""
        if step not in self._body.holders:
            return _may_take_long(step)
        inner = (it for block in ir.blocks_of(step) for it in flatten(block))
        return not ir.is_loop(step) and any(map(self._is_long, inner))

    def _is_brief(self, loop: Stmt) -> bool:
        """Whether a loop needs no sync: it has no long step, and waits only within its block."""
        steps = (it for it in ir.walk(loop) if it not in self._body.holders)
        return not any(_may_take_long(it) or wait_kind(it) in _OPEN_ENDED for it in steps)

    def _add(self, packet: _Packet, statement: Stmt, in_loop: bool) -> _Packet:
        """Add a marker's record to the packet, or else to a new one, which is returned."""
        marker, region = self._body.markers[statement]
        payload, shares = self._payload(marker), statement in self._body.adjacent
        # A begin leaves room for its end, so that no store falls into an innermost region. One that
        # needs no room itself is not worth a new packet.
        ends = marker.kind is Kind.BEGIN and bool(region and region.innermost)
        ends &= not shares or payload is not Payload.NONE
        is_inside = marker.kind is Kind.END and bool(region and region.innermost)
        is_due = packet.syncs and not is_inside
        needed = packet.fields_for(payload) + (not shares) + ends
        if is_due or packet.used_fields + needed > PACKET_FIELDS:
            shares &= not is_due
            packet = self._put(packet, self._before, statement, in_loop, may_flush=not shares)
        calls, fields = [], packet.fields_for(payload)
        first, packet.used_fields = packet.used_fields * bool(fields), packet.used_fields + fields
        if payload in _BARRIERS:
            is_named = payload is Payload.NAMED_BARRIER
            calls.append(self._call("barrier", first, marker.barrier, is_named))
        elif fields:
            # C++ widens the value: TVM would fold a cast of ours into the author's, and lose that.
            calls.append(self._call("value", first, marker.operands[0], fields > 1))
        if shares and packet.slots:
            clock_field = packet.slots[-1].clock_field
        else:
            clock_field, packet.used_fields = packet.used_fields, packet.used_fields + 1
            calls.append(self._call("time", clock_field, not shares, span=statement.span))
        tag = self._regions.index(marker.name) << KIND_BITS | RECORD_KINDS[marker.kind]
        packet.slots.append(Slot(tag, clock_field, payload, first))
        packet.last, self._instead[statement] = statement, calls
        return packet

    def _put(
        self,
        packet: _Packet,
        side: dict[Stmt, list[Stmt]],
        latest: Stmt,
        in_loop: bool,
        may_flush: bool = True,
    ) -> _Packet:
        """Store a packet, and return an empty one.

        In a loop that is done at the `latest`, on that `side`: what follows a wait is urgent.
        """
        if packet.last is not None:
            layout = self._layouts.setdefault(tuple(packet.slots), len(self._layouts))
            calls = [self._call("put", layout, packet.used_fields, len(packet.slots))]
            calls += [self._call("sync_if_due")] if packet.syncs else []
            self._flushes.puts.update(calls)
            calls += [self._flush()] if may_flush else []
            if not in_loop:
                side, latest = self._after, packet.last
            side.setdefault(latest, []).extend(calls)
        return _Packet()

    def _flush(self) -> Stmt:
        return self._flushes.option(self._call("flush"))

    def _payload(self, marker: Marker) -> Payload:
        if marker.barrier is not None:
            is_named = marker.name in self._at_named_barriers
            return Payload.NAMED_BARRIER if is_named else Payload.MBARRIER
        if not marker.operands:
            return Payload.NONE
        dtype = ir.dtype_of(marker.operands[0])
        if dtype.endswith("64"):
            return Payload.INT64
        return Payload.UINT32 if dtype == "uint32" else Payload.INT32

    def _rewrite(self, statement: Stmt) -> Stmt:
        blocks = [self._rewrite(it) for it in ir.blocks_of(statement)]
        own = self._instead.get(statement, [ir.with_blocks(statement, blocks)])
        return ir.sequence(*self._before.get(statement, ()), *own, *self._after.get(statement, ()))


def _may_take_long(statement: Stmt) -> bool:
    """Whether a statement holds a loop that can work for seconds; waits are not counted."""
    if wait_kind(statement):
        return False
    if isinstance(statement, ir.While):
        return True
    if ir.is_loop(statement):
        # A loop that starts at the thread's index has no constant extent, but a constant end.
        bounds = map(ir.constant, (statement.extent, statement.min + statement.extent))
        if all(it is None or it > _MOST_SHORT_TRIPS for it in bounds):
            return True
    inline = (it for it in ir.calls_in(statement) if it.op.name == "tirx.cuda.func_call")
    has_loop = any(_INLINE_LOOP.search(str(it.args[-1].value)) for it in inline)
    return has_loop or any(map(_may_take_long, ir.blocks_of(statement)))
