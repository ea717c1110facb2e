"""The choice of a GEMM config, by a model of the time that each would take."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from tirx_prof.kernels.gemm.config import H100_SM_COUNT, LARGEST_EXTENT, Config, Problem
from tirx_prof.kernels.gemm.space import space_for
from tirx_prof.kernels.hopper.shared import SLAB_BYTES
from tirx_prof.kernels.hopper.wgmma import WGMMA_ROWS
from tirx_prof.support.integers import ceil_div, round_up

GAP_US = 1.0  # between two kernels; a caller waits for it, though CUPTI does not count it
_CYCLES_PER_US = 1980
_SECTOR_BYTES = 32
_KEPT_BYTES = 20e6  # of an operand, by L2, while the other streams through
_STEP_SHARPNESS = 10
_RAGGED_SIZES = (0.3, 0.9, 1.8)  # of typical groups, relative to the mean


@dataclass(frozen=True)
class Constants:
    """The model's coefficients, fitted to an H200's times by `bench.calibrate`.

    They serve to rank configs; each also takes up what the model leaves out, so none is a
    measurement.
    """

    launch_us: float = 2.35
    cluster_launch_us: float = 0.171
    largest_cluster_us: float = 0.637
    dram_bytes_per_us: float = 5.09e6
    dram_sharpness: float = 3.15
    l2_bytes_per_cycle_and_sm: float = 126.0
    sm_bytes_per_cycle: float = 102.0
    shared_read_cycles: float = 0.374
    shared_write_cycles: float = 1.26
    split_traffic: float = 1.8
    two_pass_traffic: float = 0.57
    straddling_traffic: float = 0.309
    unaligned_row_cycles: float = 3.45
    straddling_share: float = 0.86
    latency_cycles: float = 1160.0
    busy_latency_cycles: float = 519.0
    multicast_latency_cycles: float = 154.0
    multicast_step_cycles: float = 6.81
    lone_step_cycles: float = 30.1
    promotion_cycles: float = 350.0
    promotion_cycles_per_column: float = 1.05
    tile_cycles: float = 2220.0
    store_bytes_per_cycle: float = 14.4
    exposed_store_share: float = 0.854
    deferred_store_share: float = 0.131
    split_bytes_per_cycle: float = 12.0
    scratch_bytes_per_cycle: float = 49.6
    second_pass_us: float = 0.881
    second_pass_bytes_per_us: float = 1.2e6
    power: float = 1.05
    power_of_padding: float = 0.924
    power_of_operands: float = 0.51
    power_of_row: float = 1.25
    power_of_unaligned_row: float = 3.19
    power_exponent: float = 0.263
    power_exponent_later: float = 0.146
    power_settling_us: float = 395.0


FITTED = Constants()


def choose_config(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The config that `gemm` uses for a problem on a GPU with that many SMs."""
    return candidates(problem, sm_count)[0]


def candidates(problem: Problem, sm_count: int = H100_SM_COUNT) -> list[Config]:
    """The configs that are worth considering, the most promising first; a space for `autotune`."""
    return sorted(space_for(problem), key=lambda config: estimate_us(config, problem, sm_count))


def estimate_us(
    config: Config, problem: Problem, sm_count: int = H100_SM_COUNT, fit: Constants = FITTED
) -> float:
    """The modelled microseconds of one call, under burst load and with a cold L2."""
    if config.swap:
        pitches = problem.alignments_bytes[::-1]
        problem = Problem(problem.n, problem.m, problem.k, problem.dtype, pitches_bytes=pitches)
    if not problem.form.groups:
        return _Call(config, problem, sm_count, fit).time_us()
    # Groups of one size have the tiles of one dense GEMM whose B holds all of theirs.
    used = min(problem.groups, problem.rows)
    shares = _RAGGED_SIZES if problem.form.groups == "ragged" else (1,)
    sizes = [min(math.ceil(share * problem.rows / used), problem.m) for share in shares]
    n = min(used * round_up(problem.n, config.tile_n), LARGEST_EXTENT)
    form = replace(problem.form, groups=None)
    dense = (replace(problem, m=m, n=n, form=form, groups=1) for m in sizes)
    return fmean(estimate_us(replace(config, form=form), it, sm_count, fit) for it in dense)


class _Call:
    """The model of one config on one problem. Cycles are for one k-tile, unless stated."""

    def __init__(self, config: Config, problem: Problem, sm_count: int, fit: Constants) -> None:
        self.config, self.problem, self.sm_count, self.fit = config, problem, sm_count, fit
        self.parts, self.steps = config.parts(problem, sm_count), config.steps(problem, sm_count)
        self.down, self.across = ceil_div(problem.m, config.tile_m), ceil_div(problem.n, config.tile_n)
        self.tiles = ceil_div(self.down, config.cluster) * ceil_div(self.across, config.cluster_n)
        self.tiles *= self.parts
        self.rounds = ceil_div(self.tiles, config.resident_clusters(sm_count))
        self.rows, self.columns = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
        self.loaded = self.unaligned = self.straddling = 0.0
        for rows, alignment_bytes in zip(
            (self.rows / config.cluster_n, self.columns / config.cluster),
            problem.alignments_bytes,
            strict=True,
        ):
            straddling = rows * (1 - alignment_bytes / SLAB_BYTES)  # these lie across two lines
            self.loaded += rows
            self.straddling += straddling
            within_sector = alignment_bytes < _SECTOR_BYTES
            self.unaligned += rows if within_sector else straddling * fit.straddling_share

    def time_us(self) -> float:
        config, fit, rounds = self.config, self.fit, self.rounds
        area = self.rows * self.columns
        store = 2 * area / fit.store_bytes_per_cycle
        if config.passes > 1:
            store = 4 * area / fit.scratch_bytes_per_cycle
        between = fit.tile_cycles + store * fit.exposed_store_share
        if config.defers_stores:
            between = fit.tile_cycles + store * fit.deferred_store_share
        dram_us = self._dram_bytes() / fit.dram_bytes_per_us
        cycles = rounds * self.steps * self._step_cycles(dram_us) + (rounds - 1) * between
        cycles *= self._clock_loss(cycles)
        busy_us = _smooth_max(fit.dram_sharpness, cycles / _CYCLES_PER_US, dram_us)
        sum_bytes = rounds * 4 * self.rows * config.tile_n * (1 - 1 / config.split)
        end_us = (sum_bytes / fit.split_bytes_per_cycle + store) / _CYCLES_PER_US
        return self._launches_us() + busy_us + end_us

    def _launches_us(self) -> float:
        config, fit = self.config, self.fit
        time_us = fit.launch_us + fit.cluster_launch_us * (config.blocks_per_cluster > 1)
        time_us += fit.largest_cluster_us * (config.blocks_per_cluster > 4)
        if config.passes > 1:
            scratch_bytes = 4 * self.parts * self.problem.m * self.problem.n
            time_us += GAP_US + fit.second_pass_us + scratch_bytes / fit.second_pass_bytes_per_us
        return time_us

    def _step_cycles(self, dram_us: float) -> float:
        config, fit = self.config, self.fit
        rows, both = self._padded(self.rows), self.rows + self.columns
        mma = self._mma_cycles(rows)
        multicast = config.cluster * config.cluster_n > 1
        dram_share = min(dram_us * _CYCLES_PER_US / (self.rounds * self.steps * mma), 1)
        latency = fit.latency_cycles + fit.busy_latency_cycles * dram_share**2
        shared = fit.shared_read_cycles * rows * (1 + config.tile_n / WGMMA_ROWS)
        shared += fit.shared_write_cycles * (both + fit.straddling_traffic * self.straddling)
        return fit.multicast_step_cycles * multicast + _smooth_max(
            _STEP_SHARPNESS,
            mma + fit.lone_step_cycles * (config.consumers == 1),
            self._promotion_cycles(),
            self._l2_cycles(),
            config.slabs * shared,
            config.slabs * both * SLAB_BYTES / fit.sm_bytes_per_cycle,
            config.slabs * self.unaligned * fit.unaligned_row_cycles,
            (latency + fit.multicast_latency_cycles * multicast) / (config.stages - 1),
        )

    def _padded(self, rows: int) -> int:
        """The rows that are multiplied: a consumer takes all of its rows, or none."""
        each = WGMMA_ROWS * self.config.accumulators
        return round_up(rows, each)

    def _mma_cycles(self, rows: float) -> float:
        """The tensor cores' cycles. A narrow wgmma is bound by reading its operands."""
        each = max(self.config.tile_n / 2, 16 + self.config.tile_n / 4)
        return rows / WGMMA_ROWS * 4 * self.config.slabs * each

    def _promotion_cycles(self) -> float:
        """The cycles of a consumer that waits for each FP8 MMA, and then adds its result."""
        config, fit = self.config, self.fit
        each = self._mma_cycles(WGMMA_ROWS) + config.tile_n * fit.promotion_cycles_per_column
        return config.promotes * (config.accumulators * each + fit.promotion_cycles)

    def _l2_cycles(self) -> float:
        """The cycles for loads from L2. Blocks that split K share fewer of them."""
        config, fit = self.config, self.fit
        apart = fit.split_traffic * math.sqrt(math.log2(config.split))
        apart += fit.two_pass_traffic * (config.passes > 1)
        rows = self.loaded * (1 + apart) + self.straddling * fit.straddling_traffic
        active_share = self.tiles * config.blocks_per_cluster / self.rounds / self.sm_count
        return active_share * rows * config.slabs * SLAB_BYTES / fit.l2_bytes_per_cycle_and_sm

    def _dram_bytes(self) -> float:
        """The DRAM traffic: each raster group rereads B, and each wave A, less what L2 keeps."""
        config, problem = self.config, self.problem
        a, b = (rows * problem.k * problem.element_bytes for rows in (problem.m, problem.n))
        bands = min(ceil_div(problem.m, config.band * config.tile_m * config.cluster), self.rounds)
        again = (bands - 1) * max(b - _KEPT_BYTES, 0)
        return problem.bytes + again + (self.rounds - bands) * max(a / bands - _KEPT_BYTES, 0)

    def _clock_loss(self, cycles: float) -> float:
        """The factor by which the power limit lengthens the call; idle SMs lessen it."""
        fit = self.fit
        energy = self.parts * self.config.split * self.steps * self._step_energy()
        settled = 1 - math.exp(-cycles / _CYCLES_PER_US / fit.power_settling_us)
        exponent = fit.power_exponent + fit.power_exponent_later * settled
        return math.pow(max(fit.power * energy / self.sm_count / cycles, 1), exponent)

    def _step_energy(self) -> float:
        """The energy of one k-tile on every tile, in cycles of a tensor core."""
        config, fit, m = self.config, self.fit, self.problem.m
        padded = max(self._padded(m), self.down * WGMMA_ROWS)
        mma = self._mma_cycles(m + fit.power_of_padding * (padded - m))
        mma *= 1 + fit.power_of_operands * WGMMA_ROWS / config.tile_n
        loads = fit.power_of_row * (self.rows + self.columns)
        loads += fit.power_of_unaligned_row * self.unaligned
        return self.across * (mma + self.down * loads * config.slabs)


def _smooth_max(sharpness: float, *limits: float) -> float:
    """The largest limit, and more where others are close, since those do not overlap fully."""
    return math.pow(sum(limit**sharpness for limit in limits), 1 / sharpness)
