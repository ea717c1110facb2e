"""What a GEMM computes (`Problem`, `Form`), and how a build tiles it (`Config`)."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal

from tirx_prof.kernels import operands
from tirx_prof.kernels.hopper import ACTIVATIONS, ClusterSum, persistent_blocks
from tirx_prof.kernels.hopper.shared import FP8, SLAB_BYTES, SLAB_COLUMNS, element_bytes
from tirx_prof.kernels.operands import OperandError
from tirx_prof.support.choices import require_choice
from tirx_prof.support.integers import ceil_div, round_up

TILE_M, TILE_K, CONSUMERS = 128, 64, 2  # those of the default config
THREADS = 128 * (1 + CONSUMERS)
H100_SM_COUNT = 132
TILE_HEIGHTS = (32, 64, 128, 192, 256)
SCALE_BLOCK = 128  # the elements along K, and the rows of B, that share a block scale
RESULT_DTYPES = (*operands.DTYPES, "float32")
LARGEST_EXTENT = (1 << 31) - 1024  # TMA's coordinates are 32-bit, and tiles reach past the edge
_LARGEST_CLUSTER, _GPC_SMS = 8, 16
_MOST_K_SLICES = 32
_SHARED_BYTES = 227 * 1024
_SPARE_BYTES = 3 * 1024  # for barriers, and for a trace's records
_STAGING_BYTES = 8 * 1024  # one buffer of one consumer
_require = functools.partial(require_choice, error=OperandError)


@dataclass(frozen=True)
class Form:
    """A GEMM's operand layouts and fused epilogue: scales, a bias and an activation.

    A transposed operand is contiguous along M or N. The scales and `fast_accum` are for FP8. The
    result of 16-bit operands has their type, unless `out_dtype` is float32.

    With `groups`, B is a stack of matrices. Each multiplies its own matrix of A if they are
    "batched", and its own range of A's rows if they are "ragged".
    """

    a_transposed: bool = False
    b_transposed: bool = False
    bias: Literal["columns", "rows"] | None = None  # one value for each of them
    activation: str | None = None
    out_dtype: str = "bfloat16"
    column_scales: bool = False  # B has a scale for each row, and not just one
    fast_accum: bool = False
    block_scales: bool = False  # a scale for each 1 x 128 of A and each 128 x 128 of B
    bias_dtype: str | None = None  # None is the result's
    groups: Literal["batched", "ragged"] | None = None

    def __post_init__(self) -> None:
        _require("activation", self.activation, (None, *ACTIVATIONS))
        _require("bias", self.bias, (None, "columns", "rows"))
        _require("out_dtype", self.out_dtype, RESULT_DTYPES)
        _require("bias_dtype", self.bias_dtype, (None, *RESULT_DTYPES))
        _require("groups", self.groups, (None, "batched", "ragged"))


_PLAIN = Form()


@dataclass(frozen=True)
class Problem:
    """A GEMM to compute: A is m x k and B is n x k. `pitches_bytes` are views' row strides.

    If the form has groups, there are `groups` matrices B, and as many A if it is batched.
    """

    m: int
    n: int
    k: int
    dtype: str = "bfloat16"
    form: Form = _PLAIN
    pitches_bytes: tuple[int, int] | None = None
    groups: int = 1

    def __post_init__(self) -> None:
        _require("dtype", self.dtype, (*operands.DTYPES, FP8))
        if not all(0 < extent <= LARGEST_EXTENT for extent in (self.m, self.n, self.k)):
            raise OperandError(f"M, N and K must be from 1 to {LARGEST_EXTENT}; got {self}")
        if self.groups < 1 or (self.groups > 1 and not self.form.groups):
            raise OperandError(f"groups is 1, or more if the form has groups; got {self.groups}")

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def rows(self) -> int:
        """The rows of the result, in all groups together."""
        return self.m * self.groups if self.form.groups == "batched" else self.m

    @property
    def flops(self) -> int:
        """The number of multiplications and additions."""
        return 2 * self.rows * self.n * self.k

    @property
    def element_bytes(self) -> int:
        """The size of an element of A and B."""
        return element_bytes(self.dtype)

    @property
    def alignments_bytes(self) -> tuple[int, int]:
        """The alignment of the rows of A and of B, up to a cache line."""
        lengths = (
            self.m if self.form.a_transposed else self.k,
            self.n if self.form.b_transposed else self.k,
        )
        a, b = self.pitches_bytes or (length * self.element_bytes for length in lengths)
        return math.gcd(a, SLAB_BYTES), math.gcd(b, SLAB_BYTES)

    @property
    def bytes(self) -> int:
        """The least memory traffic: A and B read once, and C written once."""
        loaded = (self.rows + min(self.groups, self.rows) * self.n) * self.k * self.element_bytes
        return loaded + (4 if self.form.out_dtype == "float32" else 2) * self.rows * self.n


@dataclass(frozen=True)
class Config:
    """The compile-time choices of a GEMM kernel. M, N, K and strides are not among them."""

    dtype: str = "bfloat16"
    tile_n: int = 256
    stages: int = 4
    cluster: int = 1  # blocks, one above the other, that load one tile of B together
    band: int = 16  # the raster group: rows of clusters that walk the columns together
    tile_m: int = TILE_M
    slabs: int = 1  # a k-tile is this many times 128 bytes of K
    cluster_n: int = 1  # blocks, side by side, that load one tile of A together
    split: int = 1  # split-K within a cluster: the blocks that share one tile
    form: Form = _PLAIN
    passes: int = 1  # 2 is split-K through a workspace, which a second kernel reduces
    swap: bool = False  # compute the transpose, B @ A.T, so that tile_m spans N and tile_n spans M

    @classmethod
    def of_tiling(cls, dtype: str, tiling: Iterable[int]) -> "Config":
        """The config with this `tiling`, whose last numbers may be left out."""
        values: dict[str, Any] = dict(zip(TILING, tiling, strict=False))
        values["swap"] = bool(values.get("swap"))
        return cls(dtype, **values)

    @property
    def tiling(self) -> list[int]:
        """The fields other than `dtype` and `form`, in order, as integers."""
        return [int(getattr(self, name)) for name in TILING]

    @property
    def transposed(self) -> tuple[bool, bool]:
        """Whether the operand of a tile's rows is transposed, and that of its columns."""
        a, b = self.form.a_transposed, self.form.b_transposed
        return (b, a) if self.swap else (a, b)

    @property
    def is_persistent(self) -> bool:
        """Whether a block takes tile after tile, which it does unless K is split."""
        return self.split == self.passes == 1

    @property
    def tile_k(self) -> int:
        """The elements of K in one k-tile of the main loop."""
        return self.slabs * (SLAB_BYTES if self.dtype == FP8 else SLAB_COLUMNS)

    @property
    def out_dtype(self) -> str:
        """The type of C."""
        is_chosen = self.dtype == FP8 or self.form.out_dtype == "float32"
        return self.form.out_dtype if is_chosen else self.dtype

    @property
    def promotes(self) -> bool:
        """Whether each k-tile is added outside the tensor cores, which lose bits with FP8."""
        return self.dtype == FP8 and not self.form.fast_accum

    @property
    def has_epilogue(self) -> bool:
        """Whether scales, a bias or an activation apply before the result is rounded."""
        return self.dtype == FP8 or bool(self.form.bias or self.form.activation)

    @property
    def lead(self) -> int:
        """The k-tiles by which the first of two consumers finishes ahead of the second."""
        return min(self.stages - 1, 3) if self.consumers == 2 and self.is_persistent else 0

    @property
    def consumers(self) -> int:
        """The number of warpgroups that issue MMAs."""
        return 3 if self.tile_m == 192 else 2 if self.tile_m >= 128 else 1

    @property
    def accumulators(self) -> int:
        """The number of 64-row accumulators in each consumer."""
        return ceil_div(self.tile_m, 64 * self.consumers)

    @property
    def blocks_per_cluster(self) -> int:
        """The blocks in a cluster, which either multicast their loads or split K."""
        return self.cluster * self.cluster_n * self.split

    @property
    def split_shape(self) -> tuple[int, int, int]:
        """The `warps`, `registers` and `blocks` of the `ClusterSum` that reduces a split."""
        warps = min(self.tile_m // 16, 4 * self.consumers)
        return warps, self.accumulators * self.tile_n // 2, self.split

    @property
    def sum_registers(self) -> int:
        """The accumulator registers in each thread of a consumer."""
        return (self.accumulators + self.promotes) * self.tile_n // 2

    @property
    def most_sum_registers(self) -> int:
        """The most accumulator registers that leave a thread enough for addresses."""
        return 96 if self.consumers == 3 else 208

    @property
    def defers_stores(self) -> bool:
        """Whether there are registers to store a finished tile during the next main loop."""
        spare = 24 if self.form.groups == "ragged" and self.has_epilogue else 8
        fits = self.sum_registers + self.tile_n // 4 <= self.most_sum_registers - spare
        is_packed = self.out_dtype != "float32"
        return fits and is_packed and self.accumulators == 1 and self.is_persistent

    @property
    def stage_bytes(self) -> int:
        """The shared memory of one pipeline stage: a k-tile of A and one of B."""
        whole_slabs = round_up(self.tile_n, SLAB_COLUMNS)
        columns = whole_slabs if self.transposed[1] else self.tile_n
        return (self.tile_m + columns) * self.slabs * SLAB_BYTES

    @property
    def most_stages(self) -> int:
        """The most pipeline stages that fit in shared memory."""
        return (_SHARED_BYTES - _SPARE_BYTES - self.consumers * _STAGING_BYTES) // self.stage_bytes

    @property
    def store_buffers(self) -> int:
        """The epilogue's staging buffers for each warp: two if they fit, or else one."""
        used = self.stages * self.stage_bytes + 2 * self.consumers * _STAGING_BYTES
        return 2 if used <= _SHARED_BYTES - _SPARE_BYTES else 1

    def extents(self, problem: Problem) -> tuple[int, int]:
        """The lengths that `tile_m` and `tile_n` divide."""
        return (problem.n, problem.m) if self.swap else (problem.m, problem.n)

    def tiles(self, problem: Problem) -> int:
        """The number of output tiles, counting a cluster's as one. If ragged, it is a bound."""
        m, n = self.extents(problem)
        rows = ceil_div(m, self.tile_m * self.cluster)
        if self.form.groups == "ragged":
            rows += min(problem.groups, problem.m) - 1
        else:
            rows *= problem.groups
        return rows * ceil_div(n, self.tile_n * self.cluster_n)

    def parts(self, problem: Problem, sm_count: int = H100_SM_COUNT) -> int:
        """The K slices of split-K through a workspace: as many as fill the GPU; else 1."""
        if self.passes == 1:
            return 1
        steps = ceil_div(problem.k, self.tile_k)
        most = min(max(self.resident_clusters(sm_count) // self.tiles(problem), 1), _MOST_K_SLICES)
        return persistent_blocks(steps, most)

    def steps(self, problem: Problem, sm_count: int = H100_SM_COUNT) -> int:
        """The k-tiles in a block's main loop."""
        return ceil_div(problem.k, self.tile_k * self.split * self.parts(problem, sm_count))

    def clusters(self, problem: Problem, sm_count: int) -> int:
        """The number of clusters to launch."""
        if not self.is_persistent:
            return self.tiles(problem) * self.parts(problem, sm_count)
        if self.form.groups == "ragged":
            return min(self.tiles(problem), sm_count)
        return persistent_blocks(self.tiles(problem), self.resident_clusters(sm_count))

    def resident_clusters(self, sm_count: int) -> int:
        """How many clusters run at once. Each needs SMs of one GPC, and GPCs differ in size."""
        blocks = self.blocks_per_cluster
        if blocks <= 2:
            return max(sm_count // blocks, 1)
        gpcs, rest = divmod(sm_count * 10 // 11, _GPC_SMS)
        return max(gpcs * (_GPC_SMS // blocks) + rest // blocks, 1)

    def check(self) -> None:
        """Raise an `OperandError` if the config has a `flaw`."""
        if flaw := self.flaw():
            raise OperandError(f"{flaw}; got {self}")

    def flaw(self) -> str | None:
        """Why no kernel can be built from this config, or None."""
        form = self.form
        counts = [getattr(self, name) for name in TILING if name != "swap"]
        if not all(isinstance(n, int) and n > 0 for n in counts) or self.stages < 2:
            return "there are at least 2 stages, and the other counts are positive integers"
        a_rows = self.tile_k if self.transposed[0] else self.tile_m
        b_rows = self.tile_k if self.transposed[1] else self.tile_n
        rules = {
            f"dtype is bfloat16, float16 or {FP8}": self.dtype in (*operands.DTYPES, FP8),
            f"tile_m is one of {TILE_HEIGHTS}": self.tile_m in TILE_HEIGHTS,
            "tile_n is 16, 32, 48, or a multiple of 8 from 64 to 256": self.tile_n <= 256
            and self.tile_n % (8 if self.tile_n >= SLAB_COLUMNS else 16) == 0,
            "slabs is at most 4": self.slabs <= 4,
            "FP8 operands are contiguous along K": self.dtype != FP8
            or not (form.a_transposed or form.b_transposed),
            "a transposed A needs a tile_m of 64 or more": self.tile_m >= 64
            or not self.transposed[0],
            "swap needs 16-bit operands and results, one pass, and no groups": not self.swap
            or (self.out_dtype == self.dtype and self.passes == 1 and not form.groups),
            f"a cluster has at most {_LARGEST_CLUSTER} blocks, and shares loads or splits K": (
                self.blocks_per_cluster <= _LARGEST_CLUSTER
                and self.split in (1, self.blocks_per_cluster)
            ),
            "passes is 1, or 2 without a split": self.passes <= (2 if self.split == 1 else 1),
            "groups take no cluster and no split-K": not form.groups
            or self.blocks_per_cluster == self.passes == 1,
            "ragged groups need A contiguous along K": form.groups != "ragged"
            or not form.a_transposed,
            "block scales need FP8 without fast_accum, 1 slab, and a tile_n that divides 128": (
                not form.block_scales
                or (self.promotes and self.slabs == 1 and SCALE_BLOCK % self.tile_n == 0)
            ),
            "each block of a cluster loads a multiple of 8 rows": a_rows % (8 * self.cluster_n) == 0
            and b_rows % (8 * self.cluster) == 0,
            "the accumulators must fit in registers": self.sum_registers <= self.most_sum_registers,
            "the stages must fit in shared memory": self.stages * self.stage_bytes
            + self.consumers * _STAGING_BYTES
            < _SHARED_BYTES,
            "a split needs stages that can hold the other blocks' accumulators": (
                self.stages * self.stage_bytes >= ClusterSum.room_bytes(*self.split_shape)
            ),
        }
        return next((rule for rule, holds in rules.items() if not holds), None)


# A config's whole numbers; a call's operands decide its other fields.
TILING = tuple(f.name for f in fields(Config) if f.name not in ("dtype", "form"))
