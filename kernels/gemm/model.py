"""The choice of a config, by a model of the time that each would take."""

import math

from tirx_prof.kernels.gemm.config import Config, Problem
from tirx_prof.kernels.gemm.space import space_for
from tirx_prof.kernels.hopper.shared import SLAB_BYTES
from tirx_prof.kernels.hopper.wgmma import WGMMA_ROWS

H100_SM_COUNT = 132
_CYCLES_PER_US = 1980
_SECTOR_BYTES = 32

# A least-squares fit to an H200's times for the likely configs of 170 problems. The figures serve
# to rank configs; each also takes up what the model leaves out, so they are no measurements.
_LAUNCH_US = 2.3
_CLUSTER_LAUNCH_US = 0.14
_DRAM_BYTES_PER_US = 4.7e6
_DRAM_SHARPNESS = 3.3
_L2_BYTES_PER_CYCLE_AND_SM = 104.0
_SPLIT_TRAFFIC = 2.5
_UNALIGNED_ROW_CYCLES = 2.8
_STRADDLING_SHARE = 0.16
_LATENCY_CYCLES = 2160.0
_MULTICAST_LATENCY_CYCLES = 200.0
_LONE_STEP_CYCLES = 50.0
_PROMOTION_CYCLES = 350.0
_PROMOTION_CYCLES_PER_COLUMN = 1.05
_TILE_CYCLES = 2500.0
_STORE_BYTES_PER_CYCLE = 14.0
_EXPOSED_STORE_SHARE = 0.39
_SPLIT_BYTES_PER_CYCLE = 7.3
_POWER = 1.07
_POWER_OF_OPERANDS = 0.3
_POWER_OF_ROW = 0.77
_POWER_OF_UNALIGNED_ROW = 2.1
_POWER_EXPONENT = 0.38
_POWER_EXPONENT_LATER = 0.19
_POWER_SETTLING_US = 260.0


def choose_config(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The candidate that `estimate_us` finds fastest."""
    return candidates(problem, sm_count)[0]


def candidates(problem: Problem, sm_count: int = H100_SM_COUNT) -> list[Config]:
    """The configs that are worth considering, the most promising first; a space for `autotune`."""
    return sorted(space_for(problem), key=lambda config: estimate_us(config, problem, sm_count))


def estimate_us(config: Config, problem: Problem, sm_count: int = H100_SM_COUNT) -> float:
    """A call's time in a burst, with a cold L2."""
    tiles = config.tiles(problem)
    rounds = -(-tiles // config.resident_clusters(sm_count))
    rows, columns = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
    loaded = (rows / config.cluster_n, columns / config.cluster)
    unaligned = sum(map(_unaligned_rows, loaded, problem.alignments_bytes))
    active_share = tiles * config.blocks_per_cluster / rounds / sm_count
    step = max(
        _product_cycles(config, rows) + _LONE_STEP_CYCLES * (config.consumers == 1),
        _promotion_cycles(config),
        _load_cycles(config, active_share * sum(loaded), unaligned),
    )
    store = 2 * rows * columns / _STORE_BYTES_PER_CYCLE
    between = _TILE_CYCLES + (0 if config.defers_stores else store * _EXPOSED_STORE_SHARE)
    cycles = rounds * config.steps(problem) * step + (rounds - 1) * between
    cycles *= _clock_loss(_energy(config, problem, unaligned) / sm_count, cycles)

    # Limits that lie close together do not hide each other fully.
    limits_us = (cycles / _CYCLES_PER_US, problem.bytes / _DRAM_BYTES_PER_US)
    busy_us = math.pow(sum(us**_DRAM_SHARPNESS for us in limits_us), 1 / _DRAM_SHARPNESS)
    sum_up = rounds * 4 * rows * config.tile_n * (1 - 1 / config.split) / _SPLIT_BYTES_PER_CYCLE
    launch_us = _LAUNCH_US + _CLUSTER_LAUNCH_US * (config.blocks_per_cluster > 1)
    return launch_us + busy_us + (sum_up + store) / _CYCLES_PER_US


def _product_cycles(config: Config, rows: int) -> float:
    """A step's. A narrow wgmma takes as long as reading its operands from shared memory."""
    each = max(config.tile_n / 2, 16 + config.tile_n / 4)
    return -(-rows // WGMMA_ROWS) * 4 * config.slabs * each


def _promotion_cycles(config: Config) -> float:
    """A step of one consumer, if it waits for each product and then adds it."""
    each = _product_cycles(config, WGMMA_ROWS) + config.tile_n * _PROMOTION_CYCLES_PER_COLUMN
    return config.promotes * (config.accumulators * each + _PROMOTION_CYCLES)


def _unaligned_rows(rows: float, alignment_bytes: int) -> float:
    """A row that starts within a sector counts whole, and one across two lines in part."""
    if alignment_bytes < _SECTOR_BYTES:
        return rows
    return rows * _STRADDLING_SHARE * (alignment_bytes < SLAB_BYTES)


def _load_cycles(config: Config, rows_per_sm: float, unaligned: float) -> float:
    """A step's, by L2's rate, by TMA's on unaligned rows, and by what the stages keep in flight."""
    # The neighbours in a split read nothing in common, as others do.
    size_bytes = (
        rows_per_sm * config.slabs * SLAB_BYTES * (_SPLIT_TRAFFIC if config.split > 1 else 1)
    )
    latency = _LATENCY_CYCLES + _MULTICAST_LATENCY_CYCLES * (config.cluster * config.cluster_n > 1)
    return max(
        size_bytes / _L2_BYTES_PER_CYCLE_AND_SM,
        unaligned * config.slabs * _UNALIGNED_ROW_CYCLES,
        latency / (config.stages - 1),
    )


def _energy(config: Config, problem: Problem, unaligned: float) -> float:
    """Of all blocks, in cycles of a tensor core."""
    rows, columns = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
    down, across = -(-problem.m // config.tile_m), -(-problem.n // config.tile_n)
    products = _product_cycles(config, rows) * problem.m / (down * rows)
    products *= 1 + _POWER_OF_OPERANDS * WGMMA_ROWS / config.tile_n
    loads = (_POWER_OF_ROW * (rows + columns) + _POWER_OF_UNALIGNED_ROW * unaligned) * config.slabs
    return down * across * config.split * config.steps(problem) * (products + loads)


def _clock_loss(energy_per_sm: float, cycles: float) -> float:
    """The clock falls as power rises, more so in a long call; so idle SMs give some time back."""
    settled = 1 - math.exp(-cycles / _CYCLES_PER_US / _POWER_SETTLING_US)
    exponent = _POWER_EXPONENT + _POWER_EXPONENT_LATER * settled
    return math.pow(max(_POWER * energy_per_sm / cycles, 1), exponent)
