"""What replays of one launch, or a reading of its code, have shown."""

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Literal

from tirx_prof.support.frames import Frame

Space = Literal["global", "shared", "local"]
Operation = Literal["load", "store", "atomic"]


@dataclass(frozen=True)
class Shape:
    """A launch's grid, its block, and a block's dynamic shared memory. A copy's has no axes."""

    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    dynamic_shared_bytes: int = 0

    @property
    def blocks(self) -> int:
        """The number of blocks in the grid."""
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        """The number of threads in a block."""
        return math.prod(self.block)

    def __str__(self) -> str:
        axes = list(self.grid)
        while axes[1:] and axes[-1] == 1:
            axes.pop()
        return "x".join(map(str, axes))


@dataclass(frozen=True)
class Ceilings:
    """The best that our own small kernels reached on this GPU, timed like the replays."""

    dram_bytes_per_s: float
    l2_bytes_per_s: float
    launch_ns: float  # of an empty kernel


@dataclass(frozen=True)
class Pattern:
    """How the addresses of wasteful requests lie: contiguous runs that start a stride apart.

    Both sizes are None if the addresses are irregular, or merely misaligned. `instructions` are
    the places of the accesses in the kernel's PTX.
    """

    stride_bytes: int | None
    run_bytes: int | None
    instructions: tuple[int, ...]


@dataclass(frozen=True)
class Access:
    """The memory instructions of one source line that have the same space, operation and width.

    A request is one execution by one warp. Its cost is in 32-byte sectors for global and local
    memory, and in wavefronts for shared memory. Costs are means, and None where they are not known.
    The wasteful instructions of a line have an `Access` apart from its others.

    Attributes:
        width_bytes: What one thread moves in SASS, where neighbouring accesses may be merged.
        requests: Those of the whole launch.
        cost: For an atomic, how often the launch hits a request's most-hit address; in shared
            memory, how often the block does. Its ideal is 1.
        cause: Why this is in local memory: its `index` is not constant, or it is a `spill`. None
            for a constant index into an array that another access keeps there.
        patterns: Those of a global or shared access that costs more than its ideal, worst first.
    """

    frames: tuple[Frame, ...]
    space: Space
    operation: Operation
    width_bytes: int
    requests: float | None
    cost: float | None
    ideal_cost: float | None
    cause: Literal["index", "spill"] | None = None
    patterns: tuple[Pattern, ...] = ()


@dataclass(frozen=True)
class Branch:
    """A condition in the source, and the share of its executions in which a warp split.

    `wasted_share` is the share of all the launch's PTX instructions that warps would not execute
    if the threads behind this branch, and behind those within it, were packed into full warps.
    """

    frames: tuple[Frame, ...]
    executions: float | None
    divergent_share: float
    wasted_share: float = 0.0


@dataclass(frozen=True)
class LoadWait:
    """The PC samples in which warps wait for the global loads of one source line.

    Attributes:
        share: Their fraction of all the launch's samples.
        loads, size_bytes: How many loads a thread issues before it waits, and what they move.
    """

    frames: tuple[Frame, ...]
    share: float
    loads: int
    size_bytes: int


@dataclass(frozen=True)
class Experiment:
    """The time of a build in which one fault is made ideal, or else why there is none.

    `kind` and `frames` are those of the finding. `baseline_ns` is the unchanged build's time, taken
    in turns with it.
    """

    kind: str
    frames: tuple[Frame, ...]
    change: str
    time_ns: float | None = None
    baseline_ns: float | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class CounterTracks:
    """How busy the GPU's units were over the time of a replay, from PM sampling.

    Sample `i` lasts from `edges_ns[i]` to the next edge, counted from the launch's start, to within
    a sample. `percents` has each unit's samples, as a share of its peak.
    """

    edges_ns: tuple[int, ...]
    percents: dict[str, tuple[float, ...]]

    def mean(self, unit: str) -> float:
        """A unit's mean percentage over all samples."""
        lengths_ns = (end - start for start, end in itertools.pairwise(self.edges_ns))
        return sum(map(operator.mul, self.percents[unit], lengths_ns)) / self.edges_ns[-1]


@dataclass(frozen=True)
class SampledWait:
    """A wait's share of the PC samples of the warps that come to it, in the build without probes.

    Attributes:
        regions: The wait's; several if samples cannot tell them apart.
        groups: The lanes of a block that lie in those warps.
        samples: All that those warps have.
    """

    regions: tuple[str, ...]
    groups: tuple[int, ...]
    share: float
    samples: int


@dataclass(frozen=True)
class Examination:
    """The facts about one launch that need no timeline. All are of the build without probes.

    Attributes:
        local_bytes: A thread's local memory: arrays and spills.
        time_ns: The median of replays with a cold L2; None if the kernel was not run.
        not_judged: What could not be found out, each with the reason.
        is_pipelined: Whether it has asynchronous copies or tensor-core MMAs, with which a few warps
            can keep an SM busy.
        block_frames, shared_frames: Where the source declares the block's size, and its largest
            buffer in shared memory.
    """

    shape: Shape
    arch: str
    sm_count: int
    registers: int
    static_shared_bytes: int
    local_bytes: int
    time_ns: float | None = None
    ceilings: Ceilings | None = None
    accesses: tuple[Access, ...] = ()
    branches: tuple[Branch, ...] = ()
    experiments: tuple[Experiment, ...] = ()
    not_judged: tuple[str, ...] = ()
    load_waits: tuple[LoadWait, ...] = ()
    is_pipelined: bool = False
    block_frames: tuple[Frame, ...] = ()
    shared_frames: tuple[Frame, ...] = ()
    tracks: CounterTracks | None = None
    sampled_waits: tuple[SampledWait, ...] = ()
