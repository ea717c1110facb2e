"""What the passes tell the host of an instrumented kernel."""

from dataclasses import dataclass

from tirx_prof.capture.managed import Encoding
from tirx_prof.capture.places import Group, Place
from tirx_prof.capture.stand_ins import StandIn
from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.support.frames import Frame
from tirx_prof.support.integers import ceil_div

LANE_THREADS = {"warpgroup": WARPGROUP_THREADS, "warp": WARP_THREADS, "block": 1024}
LAUNCH_HOOK = "tirx_prof.before_launch"
# What the hook fills in: the arguments of Lane::open in managed.cuh, and those of the watchdog.
LANE_FIELDS = ("buffer", "capacity", "groups", "table", "first_block", "block_span")
LAUNCH_FIELDS = (*LANE_FIELDS, "hang_log", "hang_timeout_ns")
# The `__constant__` array that holds those fields in a build for replays.
LAUNCH_CONSTANTS = "tirx_prof_launch"


@dataclass(frozen=True)
class KernelPlan:
    """What the host must know of one instrumented kernel; `LaunchBuffer` explains the last ones."""

    name: str
    lane_unit: str
    own_groups: int | None
    most_records: float
    regions: tuple[str, ...]
    encoding: Encoding
    lanes: tuple[Group, ...] = ()
    roles: tuple[int, ...] = ()
    stand_ins: tuple[StandIn, ...] = ()
    frames: tuple[Frame, ...] = ()

    def groups(self, threads: int) -> int:
        """The number of recording threads in a block of that many threads."""
        return self.own_groups or ceil_div(threads, LANE_THREADS[self.lane_unit])


@dataclass(frozen=True)
class Watched:
    """A wait that gives up, and the name of its barrier's buffer if the source has one."""

    place: Place
    barrier: str | None
    has_parity: bool
    roles: tuple[str, ...]  # of each warp of its kernel, where they are known
    kernel: str
