"""`Trace`: what was recorded inside some launches, whichever buffer or file it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from tirx_prof.capture.counters import Counters
from tirx_prof.capture.examination import Examination
from tirx_prof.capture.places import Group, Place
from tirx_prof.capture.samples import Samples
from tirx_prof.capture.table import Array as Array
from tirx_prof.capture.table import Table
from tirx_prof.support.frames import Frame, Source

Mode = Literal["trace", "summary"]
RawLayout = Literal["tvm", "flashinfer"]
Storage = Literal["shared", "global", "registers"]  # where a kernel's probes keep what they record
MAX_RECORDS = 1 << 28
MAX_LANES = 1 << 24
_CHUNK_RECORDS = 1 << 18


@dataclass(frozen=True)
class Lanes(Table):
    """One row for each recording thread. `sm` and `role` are -1 where unknown."""

    launch: Array
    block: Array
    group: Array
    sm: Array
    role: Array
    start_ns: Array
    end_ns: Array
    cycles: Array
    records: Array
    lost: Array


@dataclass(frozen=True)
class Records(Table):
    """Begins, ends and instants, lane after lane. `cycles` counts from the lane's start."""

    DTYPES: ClassVar[dict[str, str]] = {"tag": "<u2"}
    tag: Array
    time_ns: Array
    cycles: Array


@dataclass(frozen=True)
class Values(Table):
    """The integers that some records carry, in the order of the records."""

    record: Array
    value: Array


@dataclass(frozen=True)
class RegionTotals(Table):
    """The totals of summary mode: one row for each site that a lane reached."""

    lane: Array
    site: Array
    cycles: Array
    count: Array


@dataclass(frozen=True)
class Site:
    """A region under one chain of parents; `parents` is None if the source does not settle it."""

    name: str
    parents: tuple[str, ...] | None
    instant: bool = False


@dataclass(frozen=True)
class Footprint:
    """The registers, spills and shared memory of one build of a kernel, and its occupancy."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    blocks_per_sm: int | None


@dataclass(frozen=True)
class ProbeOverhead:
    """What probes cost a kernel: its footprint without and with them, and where records wait.

    `method` says why and how, if the sites were not all recorded in one replay as was asked.
    """

    plain: Footprint
    profiled: Footprint
    storage: Storage
    fallback_reason: str | None = None
    method: str | None = None

    @property
    def harms(self) -> list[str]:
        """The spills that the probes add and the occupancy that they take, in words."""
        before, after, found = self.plain, self.profiled, []
        if after.spill_bytes > before.spill_bytes:
            found.append(f"spill {after.spill_bytes - before.spill_bytes} bytes")
        if (after.blocks_per_sm or 0) < (before.blocks_per_sm or 0):
            found.append(f"leave {after.blocks_per_sm} of {before.blocks_per_sm} blocks an SM")
        return found

    def __str__(self) -> str:
        before, after = self.plain, self.profiled
        storage = {
            "shared": "records staged in shared memory",
            "global": f"records stored straight to global memory, as {self.fallback_reason}",
            "registers": "sums kept in registers",
        }[self.storage]
        parts = [
            f"registers {before.registers} -> {after.registers}",
            f"spills {before.spill_bytes} -> {after.spill_bytes} B",
            f"shared memory {before.shared_bytes} -> {after.shared_bytes} B",
        ]
        if before.blocks_per_sm is not None:
            parts.append(f"blocks per SM {before.blocks_per_sm} -> {after.blocks_per_sm}")
        return "; ".join(filter(None, [storage, ", ".join(parts), self.method]))


@dataclass(frozen=True)
class Slowdown:
    """The times of the plain and the profiled build, measured side by side."""

    plain_us: float
    profiled_us: float

    @property
    def fraction(self) -> float:
        """The relative slowdown: 0.01 for a kernel that takes 1% longer."""
        return self.profiled_us / self.plain_us - 1

    def __str__(self) -> str:
        return f"{self.fraction:+.2%} ({self.plain_us:.1f} -> {self.profiled_us:.1f} us)"


@dataclass(frozen=True)
class Launch:
    """One run of one kernel that was looked into.

    Attributes:
        groups: A block's lanes, if the source settles them.
        frames: The source of the line that declares the grid.
        kernel_id: The `Kernel.id` of its build without probes; empty in formats 1 and 2.
        namesake: Its build's number, from 1, if the capture has several of this name.
        row: Its row in the program's launches, if a session recorded it.
        slowdown: What its probes cost, if a session timed its replays with and without them.
    """

    kernel: str
    blocks: int
    lane_unit: str
    disturbance: ProbeOverhead | None = None
    groups: tuple[Group, ...] = ()
    rank: int | None = None
    frames: tuple[Frame, ...] = ()
    kernel_id: str = ""
    namesake: int = 0
    row: int | None = None
    slowdown: Slowdown | None = None

    @property
    def label(self) -> str:
        """The kernel's name, after the rank of the process if there were several."""
        return label_of(self.kernel, self.namesake, self.rank)


@dataclass(frozen=True)
class DeviceInfo:
    """The GPU of a capture. Its global timer plus `host_offset_ns` is about the host's clock."""

    uuid: str | None  # None once captures of several cards are merged
    sm_count: int
    host_offset_ns: int


@dataclass(frozen=True)
class Trace:
    """What was recorded inside some launches of one build; within it, a name is one kernel.

    Times count from `origin_ns`, a reading of the global timer. A launch that was examined without
    probes has no lanes. If there is an `examination`, it, the counters and the samples are of the
    first launch.
    """

    layout: Literal["managed", RawLayout]
    mode: Mode
    regions: tuple[str, ...]
    launches: tuple[Launch, ...]
    lanes: Lanes
    records: Records = field(default_factory=lambda: Records.of(0))
    values: Values = field(default_factory=lambda: Values.of(0))
    sums: RegionTotals = field(default_factory=lambda: RegionTotals.of(0))
    sites: tuple[Site, ...] = ()
    roles: tuple[str, ...] = ()
    origin_ns: int = 0
    device: str | None = None
    slowdown: Slowdown | None = None
    warnings: tuple[str, ...] = ()
    counters: Counters | None = None  # both of the build without probes
    samples: Samples | None = None
    places: tuple[Place, ...] = ()
    sources: tuple[Source, ...] = ()
    card: DeviceInfo | None = None
    examination: Examination | None = None

    @property
    def has_cycles(self) -> bool:
        """Whether records have SM cycles; those of raw buffers have only the global timer."""
        return self.layout == "managed"

    def first_records(self) -> Array:
        """The index of each lane's first record, followed by the number of all records."""
        return starts_of(self.lanes.records)

    def lanes_of(self, records: Array) -> Array:
        """The lane of each of these records."""
        return np.searchsorted(self.first_records(), records, side="right") - 1

    def summed_regions(self) -> tuple[Array, Array]:
        """The region of each row of `sums`, and its nanoseconds at its lane's mean clock."""
        lanes, sums = self.lanes, self.sums
        regions = np.array([self.regions.index(site.name) for site in self.sites], np.int64)
        ns_per_cycle = (lanes.end_ns - lanes.start_ns) / np.maximum(lanes.cycles, 1)
        return regions[sums.site], sums.cycles * ns_per_cycle[sums.lane]

    def recorded_until_ns(self) -> Array:
        """For each lane, its end; if it lost records, the time from which it is incomplete."""
        lanes = self.lanes
        until: Array = np.where(lanes.lost > 0, lanes.start_ns, lanes.end_ns)
        cut = np.flatnonzero((lanes.lost > 0) & (lanes.records > 0))
        until[cut] = self.records.time_ns[self.first_records()[cut + 1] - 1]
        return until

    def role_name(self, lane: int) -> str:
        """The author's name for a lane, or its number in the block."""
        role = int(self.lanes.role[lane])
        if role >= 0:
            return self.roles[role]
        return f"{self.launches[self.lanes.launch[lane]].lane_unit} {self.lanes.group[lane]}"

    def describe_lane(self, lane: int) -> str:
        """A lane as messages name it."""
        return f"block {self.lanes.block[lane]}, {self.role_name(lane)}"


def label_of(name: str, namesake: int, rank: int | None = None) -> str:
    """A kernel as reports name it, such as "rank 1: gemm_kernel #2"."""
    numbered = f"{name} #{namesake}" if namesake else name
    return numbered if rank is None else f"rank {rank}: {numbered}"


def starts_of(counts: Array) -> Array:
    """The offset of each run with these lengths, followed by their total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def lane_chunks(starts: Array) -> Iterator[tuple[slice, slice]]:
    """Slices of whole lanes and of their records, of a size that stays in the processor's cache."""
    first, lanes = 0, len(starts) - 1
    while first < lanes:
        last = int(np.searchsorted(starts, starts[first] + _CHUNK_RECORDS, side="right")) - 1
        last = max(last, first + 1)
        if starts[last] > starts[first]:
            yield slice(first, last), slice(int(starts[first]), int(starts[last]))
        first = last
