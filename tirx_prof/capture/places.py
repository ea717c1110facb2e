"""What a kernel's source says of its regions and lanes."""

from dataclasses import dataclass
from enum import StrEnum

from tirx_prof.support.frames import Frame


class SiteKind(StrEnum):
    """What a region waits for, or else what it marks."""

    MBARRIER = "mbarrier"
    POLL = "poll"  # a loop that spins on memory
    BARRIER = "barrier"  # of the block, or a named one
    CLUSTER = "cluster"
    GRID = "grid"
    WGMMA = "wgmma"
    COPY = "cp.async"
    BULK_COPY = "cp.async.bulk"
    TCGEN05 = "tcgen05"
    # Instants just before an arrival. Like the begins of their waits, they name the barrier.
    MBARRIER_ARRIVAL = "mbarrier-arrival"
    BARRIER_ARRIVAL = "barrier-arrival"
    # At an mbarrier of either block of a pair. Its value also has AT_OWN and AT_PEER.
    PAIR_ARRIVAL = "pair-arrival"
    TILE = "tile"  # a tile primitive, such as Tx.copy
    IKET = "iket"
    KERNEL = "kernel"  # all of a kernel that has no other site


ARRIVALS = (SiteKind.MBARRIER_ARRIVAL, SiteKind.BARRIER_ARRIVAL, SiteKind.PAIR_ARRIVAL)
AT_OWN, AT_PEER = 1 << 12, 1 << 13  # below them, the barrier's address in units of 8 bytes
WAITS = set(SiteKind) - {*ARRIVALS, SiteKind.TILE, SiteKind.IKET, SiteKind.KERNEL}


class Work(StrEnum):
    """What a lane's warp does. The values are those in capture files."""

    LOADS = "loads"
    MMA = "products"
    STORES = "stores"
    ISSUES = "tcgen05.mma"  # starts MMAs that run without it
    READS_TMEM = "tcgen05.ld"


@dataclass(frozen=True)
class Place:
    """Where a region is in the source, and what it waits for.

    An author's region has a `kind` if it holds nothing but such waits. `frames` run from the kernel
    into its helpers. A wgmma wait `drains` if it leaves no MMA running; an arrival, if it is a
    `tcgen05.commit`; and a wait of an MMA issuer, if each MMA before it has been committed.
    `skipped` is the reason why a site has no probes.
    """

    region: str
    kind: SiteKind | None
    frames: tuple[Frame, ...]
    automatic: bool = False
    drains: bool = False
    skipped: str | None = None

    def __str__(self) -> str:
        return f"{self.region}: skipped, as {self.skipped}" if self.skipped else self.region


@dataclass(frozen=True)
class Group:
    """One lane of each block: its recording thread, and what that thread's warp does."""

    thread: int
    work: tuple[Work, ...]
