"""`CudaProfiler`, the object that a kernel's author marks regions with."""

import contextlib
import numbers
from collections.abc import Iterator
from enum import Enum
from typing import Literal, Self

import numpy as np

from tirx_prof.capture import layouts
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Buffer, Expr
from tirx_prof.probes import intrinsics
from tirx_prof.probes.intrinsics import as_condition
from tirx_prof.probes.markers import RECORD_KINDS, Kind, Marker, misuse
from tirx_prof.probes.recorders.plan import LANE_THREADS

OWN_GROUPS = "group"


class CudaProfiler:
    """Marks regions of a TIRx kernel. Create it in the kernel's body.

    In the managed form, `CudaProfiler()`, markers compile to nothing, except under
    `tirx_prof.profile`. With a `profiler_buffer` it is the explicit form, which has TVM's interface
    and record layout, and records under any `tvm.compile`.

    Args:
        profiler_buffer: Explicit form: the uint64 buffer for the records.
        write_stride: Explicit form: the words between a lane's records.
        num_groups: The lanes in a block, for the explicit form or with `group`.
        default_leader: TVM's name for `leader`.
        profiler_enabled: False leaves the markers out.
        lanes: The threads behind one track of the timeline; by default a warpgroup.
        group: This thread's lane, for a division of the author's own.
        leader: True in the one thread that records each lane; by default its first.

    Raises:
        MarkerError: The arguments mix the two forms, or it is created outside a kernel.
    """

    def __new__(cls, *_: object, **__: object) -> Self:
        """Declare the class to TVMScript, which may not have been imported before now."""
        ir.script.meta_class(cls)
        return super().__new__(cls)

    def __init__(
        self,
        profiler_buffer: Buffer | None = None,
        write_stride: Expr | None = None,
        num_groups: Expr | None = None,
        default_leader: Expr | None = None,
        profiler_enabled: Expr = True,
        *,
        lanes: Literal["warpgroup", "warp", "block"] | None = None,
        group: Expr | None = None,
        leader: Expr | None = None,
    ) -> None:
        self.buffer = profiler_buffer
        self.write_stride = write_stride
        self.num_groups = num_groups
        self.default_leader = default_leader if leader is None else leader
        self.profiler_enabled = as_condition(profiler_enabled)
        if profiler_buffer is None:
            self._declare_lanes(lanes, group)
            return
        if write_stride is None or num_groups is None:
            raise misuse("with a profiler_buffer, give write_stride and num_groups too")
        if lanes is not None or group is not None:
            raise misuse("with a profiler_buffer, init(group_id) chooses the lane")
        _require_kernel()
        if not self._switched_off:
            self.profiler_tag = ir.alloc_local("uint64")
            self.profiler_write_offset = ir.alloc_local("uint32")
            # Offset 0 is the header's, so a thread that skips init records nothing.
            ir.store(self.profiler_write_offset, ir.const(0, "uint32"))

    @contextlib.contextmanager
    def region(self, event: str | Enum, *, value: Expr | None = None) -> Iterator[None]:
        """Mark the body of a `with` statement as a region, which can carry an integer `value`."""
        self.start(event, value=value)
        yield
        self.end(event)

    def start(
        self, event_type: str | Enum, leader: Expr | None = None, *, value: Expr | None = None
    ) -> None:
        """Begin a region. In the managed form it can carry an integer, such as a tile's index."""
        self._record(Kind.BEGIN, event_type, leader, value)

    def end(self, event_type: str | Enum, leader: Expr | None = None) -> None:
        """End the innermost open region of this name."""
        self._record(Kind.END, event_type, leader, None)

    def instant(
        self, event_type: str | Enum, leader: Expr | None = None, *, value: Expr | None = None
    ) -> None:
        """Mark a moment, which can carry an integer `value`."""
        self._record(Kind.INSTANT, event_type, leader, value)

    def role(self, name: str) -> None:
        """Name the lanes that come here; the summary adds up the lanes of each role."""
        if self.buffer is not None:
            raise misuse("TVM's record layout has no roles; use CudaProfiler() for them")
        self._emit(Marker(Kind.ROLE, _name_of(name)).call())

    def init(self, group_id: Expr) -> None:
        """Explicit form: join a lane of this block."""
        if self.buffer is None:
            raise misuse("CudaProfiler() needs no init; choose lanes with lanes= or group=")
        if not self._switched_off:
            self._emit(intrinsics.timer_init(*self._state, self.num_groups, group_id))

    def finalize(self, leader: Expr | None = None) -> None:
        """Explicit form: mark this lane as done. The managed form does so by itself."""
        if self.buffer is not None:
            self._write(layouts.FINALIZE, 0, leader)

    @property
    def _switched_off(self) -> bool:
        return isinstance(self.profiler_enabled, ir.IntImm) and not self.profiler_enabled.value

    @property
    def _state(self) -> tuple[Expr, Expr, Expr]:
        return self.buffer, self.profiler_tag, self.profiler_write_offset

    def _declare_lanes(self, lanes: str | None, group: Expr | None) -> None:
        leader = self.default_leader
        if self.write_stride is not None:
            raise misuse("write_stride goes with a profiler_buffer")
        if not isinstance(self.profiler_enabled, ir.IntImm):
            raise misuse("without a profiler_buffer, profiler_enabled is True or False")
        if group is not None or self.num_groups is not None:
            count = self.num_groups
            if group is None or leader is None or lanes is not None:
                raise misuse("own groups need group, num_groups and leader, and no lanes")
            if not isinstance(count, numbers.Integral) or not 0 < int(count) <= 1024:
                raise misuse(f"num_groups must be an integer from 1 to 1024, not {count!r}")
            operands = (as_condition(leader), ir.as_integer(group, "int32"), int(count))
            self._emit(Marker(Kind.LANES, OWN_GROUPS, operands).call())
        elif lanes is not None or leader is not None:
            if lanes not in (None, *LANE_THREADS):
                raise misuse(f"lanes is one of {', '.join(LANE_THREADS)}, not {lanes!r}")
            chosen = () if leader is None else (as_condition(leader),)
            self._emit(Marker(Kind.LANES, lanes or "warpgroup", chosen).call())

    def _record(self, kind: Kind, event: str | Enum, leader: Expr, value: Expr) -> None:
        if self.buffer is not None:
            if value is not None:
                raise misuse("TVM's record layout has no values; use CudaProfiler() for them")
            self._write(RECORD_KINDS[kind], event, leader)
            return
        if leader is not None:
            raise misuse("a lane has one recording thread; pass it as CudaProfiler(leader=)")
        operands = () if value is None else (_value_of(value),)
        self._emit(Marker(kind, _name_of(event), operands).call())

    def _write(self, kind: int, event: Expr, leader: Expr | None) -> None:
        if not self._switched_off:
            chosen = next(c for c in (leader, self.default_leader, True) if c is not None)
            self._emit(intrinsics.record(kind, event, *self._state, self.write_stride, chosen))

    def _emit(self, call: Expr) -> None:
        _require_kernel()
        if not isinstance(self.profiler_enabled, ir.IntImm):
            with ir.emit_if(self.profiler_enabled):
                ir.script.evaluate(call)
        elif not self._switched_off:
            ir.script.evaluate(call)


def _require_kernel() -> None:
    if not ir.in_kernel():
        raise misuse("CudaProfiler's markers belong inside a @T.prim_func")


def _name_of(event: str | Enum) -> str:
    name = event.name if isinstance(event, Enum) else event
    if not isinstance(name, str) or not name:
        raise misuse(f"a name is a non-empty string or an enum member, not {event!r}")
    return name


def _value_of(value: Expr) -> Expr:
    if isinstance(value, int | np.integer):
        if not -(1 << 63) <= int(value) < 1 << 63:
            raise misuse(f"the value {value} does not fit in 64 bits")
        return ir.const(int(value), "int32" if abs(int(value)) < 1 << 31 else "int64")
    if isinstance(value, ir.ExprNode) and ir.is_integer(value):
        return value
    raise misuse(f"a marker's value is an integer, not {value!r}")
