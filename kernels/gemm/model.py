"""The choice of a config, by a model of the time that each would take."""

import math
from dataclasses import dataclass

from tirx_prof.kernels.gemm.config import H100_SM_COUNT, Config, Problem
from tirx_prof.kernels.gemm.space import space_for
from tirx_prof.kernels.hopper.shared import SLAB_BYTES
from tirx_prof.kernels.hopper.wgmma import WGMMA_ROWS

_CYCLES_PER_US = 1980
_SECTOR_BYTES = 32
GAP_US = 1.0  # between two kernels; a caller waits for it, though CUPTI does not count it


@dataclass(frozen=True)
class Constants:
    """Fitted to an H200's times by `bench.calibrate`.

    They serve to rank configs; each also takes up what the model leaves out, so none is a
    measurement.
    """

    launch_us: float = 2.3
    cluster_launch_us: float = 0.14
    dram_bytes_per_us: float = 4.7e6
    dram_sharpness: float = 3.3
    l2_bytes_per_cycle_and_sm: float = 104.0
    sm_bytes_per_cycle: float = 84.0
    split_traffic: float = 2.5
    unaligned_row_cycles: float = 2.8
    straddling_share: float = 0.16
    latency_cycles: float = 2160.0
    multicast_latency_cycles: float = 200.0
    lone_step_cycles: float = 50.0
    promotion_cycles: float = 350.0
    promotion_cycles_per_column: float = 1.05
    tile_cycles: float = 2500.0
    store_bytes_per_cycle: float = 14.0
    exposed_store_share: float = 0.39
    split_bytes_per_cycle: float = 7.3
    scratch_bytes_per_cycle: float = 25.0
    second_pass_us: float = 1.25
    second_pass_bytes_per_us: float = 3.5e6
    power: float = 1.07
    power_of_operands: float = 0.3
    power_of_row: float = 0.77
    power_of_unaligned_row: float = 2.1
    power_exponent: float = 0.38
    power_exponent_later: float = 0.19
    power_settling_us: float = 260.0


FITTED = Constants()


def choose_config(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The candidate that `estimate_us` finds fastest."""
    return candidates(problem, sm_count)[0]


def candidates(problem: Problem, sm_count: int = H100_SM_COUNT) -> list[Config]:
    """The configs that are worth considering, the most promising first; a space for `autotune`."""
    return sorted(space_for(problem), key=lambda config: estimate_us(config, problem, sm_count))


def estimate_us(
    config: Config, problem: Problem, sm_count: int = H100_SM_COUNT, fit: Constants = FITTED
) -> float:
    """A call's time in a burst, with a cold L2."""
    parts, steps = config.parts(problem, sm_count), config.steps(problem, sm_count)
    tiles = config.tiles(problem) * parts
    rounds = -(-tiles // config.resident_clusters(sm_count))
    rows, columns = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
    loaded = (rows / config.cluster_n, columns / config.cluster)
    unaligned = sum(map(_unaligned_rows, (fit, fit), loaded, problem.alignments_bytes))
    active_share = tiles * config.blocks_per_cluster / rounds / sm_count
    step = max(
        _product_cycles(config, rows) + fit.lone_step_cycles * (config.consumers == 1),
        _promotion_cycles(fit, config),
        _load_cycles(fit, config, active_share * sum(loaded), unaligned),
        (rows + columns) * config.slabs * SLAB_BYTES / fit.sm_bytes_per_cycle,
    )
    store = 2 * rows * columns / fit.store_bytes_per_cycle
    if config.passes > 1:
        store = 4 * rows * columns / fit.scratch_bytes_per_cycle
    between = fit.tile_cycles + (0 if config.defers_stores else store * fit.exposed_store_share)
    cycles = rounds * steps * step + (rounds - 1) * between
    energy = parts * config.split * steps * _step_energy(fit, config, problem, unaligned)
    cycles *= _clock_loss(fit, energy / sm_count, cycles)

    # Limits that lie close together do not hide each other fully.
    limits_us = (cycles / _CYCLES_PER_US, problem.bytes / fit.dram_bytes_per_us)
    busy_us = math.pow(sum(us**fit.dram_sharpness for us in limits_us), 1 / fit.dram_sharpness)
    sum_up = rounds * 4 * rows * config.tile_n * (1 - 1 / config.split) / fit.split_bytes_per_cycle
    launch_us = fit.launch_us + fit.cluster_launch_us * (config.blocks_per_cluster > 1)
    if config.passes > 1:
        scratch_bytes = 4 * parts * problem.m * problem.n
        launch_us += GAP_US + fit.second_pass_us + scratch_bytes / fit.second_pass_bytes_per_us
    return launch_us + busy_us + (sum_up + store) / _CYCLES_PER_US


def _product_cycles(config: Config, rows: int) -> float:
    """A step's. A narrow wgmma takes as long as reading its operands from shared memory."""
    each = max(config.tile_n / 2, 16 + config.tile_n / 4)
    return -(-rows // WGMMA_ROWS) * 4 * config.slabs * each


def _promotion_cycles(fit: Constants, config: Config) -> float:
    """A step of one consumer, if it waits for each product and then adds it."""
    each = _product_cycles(config, WGMMA_ROWS) + config.tile_n * fit.promotion_cycles_per_column
    return config.promotes * (config.accumulators * each + fit.promotion_cycles)


def _unaligned_rows(fit: Constants, rows: float, alignment_bytes: int) -> float:
    """A row that starts within a sector counts whole, and one across two lines in part."""
    if alignment_bytes < _SECTOR_BYTES:
        return rows
    return rows * fit.straddling_share * (alignment_bytes < SLAB_BYTES)


def _load_cycles(fit: Constants, config: Config, rows_per_sm: float, unaligned: float) -> float:
    """A step's, by L2's rate, by TMA's on unaligned rows, and by what the stages keep in flight."""
    # The neighbours in a split read nothing in common, as others do.
    size_bytes = (
        rows_per_sm * config.slabs * SLAB_BYTES * (fit.split_traffic if config.split > 1 else 1)
    )
    latency = fit.latency_cycles + fit.multicast_latency_cycles * (
        config.cluster * config.cluster_n > 1
    )
    return max(
        size_bytes / fit.l2_bytes_per_cycle_and_sm,
        unaligned * config.slabs * fit.unaligned_row_cycles,
        latency / (config.stages - 1),
    )


def _step_energy(fit: Constants, config: Config, problem: Problem, unaligned: float) -> float:
    """Of a step on every tile, in cycles of a tensor core."""
    rows, columns = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
    down, across = -(-problem.m // config.tile_m), -(-problem.n // config.tile_n)
    products = _product_cycles(config, rows) * problem.m / (down * rows)
    products *= 1 + fit.power_of_operands * WGMMA_ROWS / config.tile_n
    loads = (
        fit.power_of_row * (rows + columns) + fit.power_of_unaligned_row * unaligned
    ) * config.slabs
    return down * across * (products + loads)


def _clock_loss(fit: Constants, energy_per_sm: float, cycles: float) -> float:
    """The clock falls as power rises, more so in a long call; so idle SMs give some time back."""
    settled = 1 - math.exp(-cycles / _CYCLES_PER_US / fit.power_settling_us)
    exponent = fit.power_exponent + fit.power_exponent_later * settled
    return math.pow(max(fit.power * energy_per_sm / cycles, 1), exponent)
