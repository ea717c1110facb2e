"""The choice of a GEMM config, by a model of the time that each would take."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from tirx_prof.kernels.gemm.config import H100_SM_COUNT, LARGEST_EXTENT, Config, Problem
from tirx_prof.kernels.gemm.space import space_for
from tirx_prof.kernels.hopper.shared import SLAB_BYTES, SLAB_COLUMNS
from tirx_prof.kernels.hopper.wgmma import WGMMA_ROWS
from tirx_prof.support.integers import ceil_div, round_up

GAP_US = 1.0  # between two kernels; a caller waits for it, though CUPTI does not count it
_CYCLES_PER_US = 1980
_SECTOR_BYTES = 32
_KEPT_BYTES = 20e6  # of an operand, by L2, while the other streams through
_STEP_SHARPNESS = 24
_RAGGED_SIZES = (0.3, 0.9, 1.8)  # of typical groups, relative to the mean
_RAGGED_TAIL = 0.5  # the part of the last wave that is idle, on average
# Measured on Mixtral's layers: with groups this large, tiles under 256 rows take that much longer.
_LARGE_GROUP_ROWS, _LOW_TILE_LOSS = 4096, 1.13


@dataclass(frozen=True)
class Constants:
    """The model's coefficients, fitted to an H200's times by `bench.calibrate`.

    They serve to rank configs; each also takes up what the model leaves out, so none is a
    measurement.
    """

    launch_us: float = 1.77
    cluster_launch_us: float = 0.228
    largest_cluster_us: float = 0.251
    dram_bytes_per_us: float = 5.06e6
    dram_sharpness: float = 4.85
    dram_write_share: float = 0.0614
    dram_loss_of_few_sms: float = 0.0789
    dram_loss_of_one_slab: float = 0.0111
    l2_bytes_per_cycle_and_sm: float = 213.0
    column_traffic: float = 2.09
    l2_exposed_share: float = 0.235
    shared_read_cycles: float = 0.559
    shared_write_cycles: float = 1.03
    split_traffic: float = 1.51
    two_pass_traffic: float = 0.469
    straddling_traffic: float = 0.448
    unaligned_traffic: float = 0.0882
    unaligned_row_cycles: float = 1.05
    crowded_unaligned_loss: float = 2.55
    straddling_share: float = 0.532
    reader_cycles: float = 0.253
    unaligned_reader_cycles: float = 14.5
    latency_cycles: float = 1270.0
    busy_latency_cycles: float = 494.0
    multicast_step_cycles: float = 30.8
    least_step_cycles: float = 121.0
    least_slab_cycles: float = 94.9
    lone_consumer_share: float = 0.103
    last_mma_share: float = 3.32
    consumer_cycles: float = 206.0
    promotion_cycles: float = 350.0
    promotion_cycles_per_column: float = 1.05
    tile_cycles: float = 1290.0
    store_bytes_per_cycle: float = 60.4
    swapped_store_factor: float = 1.88
    unaligned_store_loss: float = 1.02
    crowded_store_loss: float = 0.578
    exposed_store_share: float = 1.69
    deferred_store_share: float = 0.979
    split_bytes_per_cycle: float = 30.5
    split_block_us: float = 0.0681
    split_wave_us: float = 0.799
    scratch_bytes_per_cycle: float = 378.0
    second_pass_us: float = 0.875
    second_pass_part_us: float = 0.0494
    second_pass_bytes_per_us: float = 2.15e6
    power: float = 1.04
    power_of_padding: float = 0.368
    power_of_operands: float = 1.05
    power_of_row: float = 0.723
    power_of_unaligned_row: float = 3.87
    power_of_multicast: float = 0.0333
    power_exponent: float = 0.154
    power_exponent_later: float = 0.159
    power_settling_us: float = 753.0


FITTED = Constants()


def choose_config(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The config that `gemm` uses for a problem on a GPU with that many SMs."""
    return candidates(problem, sm_count)[0]


def candidates(problem: Problem, sm_count: int = H100_SM_COUNT) -> list[Config]:
    """The configs that are worth considering, the most promising first; a space for `autotune`."""
    space = space_for(problem, sm_count)
    return sorted(space, key=lambda config: estimate_us(config, problem, sm_count))


def estimate_us(
    config: Config, problem: Problem, sm_count: int = H100_SM_COUNT, fit: Constants = FITTED
) -> float:
    """The modelled microseconds of one call, under burst load and with a cold L2."""
    if not problem.form.groups:
        return _Call(config, problem, sm_count, fit).time_us()
    # Groups of one size have the tiles of one dense GEMM whose B holds all of theirs.
    used, is_ragged = min(problem.groups, problem.rows), problem.form.groups == "ragged"
    shares = _RAGGED_SIZES if is_ragged else (1,)
    sizes = [min(math.ceil(share * problem.rows / used), problem.m) for share in shares]
    n = min(used * round_up(problem.n, config.tile_n), LARGEST_EXTENT)
    form = replace(problem.form, groups=None)
    dense = (replace(problem, m=m, n=n, form=form, groups=1) for m in sizes)
    time_us = fmean(estimate_us(replace(config, form=form), it, sm_count, fit) for it in dense)
    return time_us * _ragged_loss(config, problem, sm_count) if is_ragged else time_us


def _ragged_loss(config: Config, problem: Problem, sm_count: int) -> float:
    """The factor for what unknown sizes of groups cost, beside their partial tiles."""
    loss = 1 + _RAGGED_TAIL / max(config.tiles(problem) / sm_count, 1)
    is_large = problem.m >= _LARGE_GROUP_ROWS * problem.groups
    is_large &= problem.n * problem.k * problem.element_bytes > _KEPT_BYTES
    return loss * _LOW_TILE_LOSS if is_large and config.tile_m < 256 else loss


class _Call:
    """The model of one config on one problem. Cycles are for one k-tile, unless stated."""

    def __init__(self, config: Config, problem: Problem, sm_count: int, fit: Constants) -> None:
        self.config, self.problem, self.sm_count, self.fit = config, problem, sm_count, fit
        self.parts, self.steps = config.parts(problem, sm_count), config.steps(problem, sm_count)
        self.m, self.n = m, n = config.extents(problem)
        self.down, self.across = ceil_div(m, config.tile_m), ceil_div(n, config.tile_n)
        self.tiles = config.tiles(problem) * self.parts
        self.rounds = ceil_div(self.tiles, config.resident_clusters(sm_count))
        self.active_share = self.tiles * config.blocks_per_cluster / self.rounds / sm_count
        self.multicasts = config.cluster * config.cluster_n > 1
        self.rows, self.columns = min(config.tile_m, m), min(config.tile_n, n)
        self.mma_cycles = self._mma_cycles(self._padded(self.rows))
        self.loaded = self.unaligned = self.straddling = 0.0
        for rows, alignment_bytes in zip(
            (self.rows / config.cluster_n, self.columns / config.cluster),
            problem.alignments_bytes[:: -1 if config.swap else 1],
            strict=True,
        ):
            self.loaded += rows
            self.straddling += rows * (1 - alignment_bytes / SLAB_BYTES)  # they cross two lines
            if alignment_bytes < SLAB_BYTES:
                within_sector = alignment_bytes < _SECTOR_BYTES
                self.unaligned += rows if within_sector else rows * fit.straddling_share

    def time_us(self) -> float:
        config, fit, rounds = self.config, self.fit, self.rounds
        store, dram_us = self._store_cycles(), self._dram_us()
        exposed = fit.deferred_store_share if config.defers_stores else fit.exposed_store_share
        cycles = rounds * self.steps * self._step_cycles(dram_us)
        cycles += (rounds - 1) * (fit.tile_cycles + store * exposed)
        cycles *= self._clock_loss(cycles)
        busy_us = _smooth_max(fit.dram_sharpness, cycles / _CYCLES_PER_US, dram_us)
        sum_bytes = rounds * 4 * self.rows * config.tile_n * (1 - 1 / config.split)
        ends = self._start_cycles() + fit.last_mma_share * self.mma_cycles / config.slabs + store
        ends += fit.consumer_cycles * config.consumers + sum_bytes / fit.split_bytes_per_cycle
        return self._launches_us() + busy_us + ends / _CYCLES_PER_US

    def _launches_us(self) -> float:
        config, fit = self.config, self.fit
        time_us = fit.launch_us + fit.cluster_launch_us * (config.blocks_per_cluster > 1)
        time_us += fit.largest_cluster_us * (config.blocks_per_cluster > 4)
        time_us += fit.split_block_us * config.split * self.rounds
        time_us += fit.split_wave_us * (self.rounds - 1) * (config.split > 1)
        if config.passes > 1:
            time_us += GAP_US + fit.second_pass_us + fit.second_pass_part_us * self.parts
            time_us += 4 * self.parts * self.m * self.n / fit.second_pass_bytes_per_us
        return time_us

    def _start_cycles(self) -> float:
        """The cycles in which all blocks that read the same first rows queue for them at L2."""
        config, fit = self.config, self.fit
        wave = self.tiles * config.cluster * config.cluster_n / self.rounds / self.parts
        down = min(self.down, max(config.band * config.cluster, wave / self.across), wave)
        readers = wave / down / config.cluster_n + down / config.cluster
        unaligned_share = self.unaligned / self.loaded
        return readers * (fit.reader_cycles + fit.unaligned_reader_cycles * unaligned_share)

    def _store_cycles(self) -> float:
        """The cycles for storing one tile."""
        config, fit, area = self.config, self.fit, self.rows * self.columns
        if config.passes > 1:
            cycles = 4 * area / fit.scratch_bytes_per_cycle
        else:
            cycles = 2 * area / fit.store_bytes_per_cycle * fit.swapped_store_factor**config.swap
            # The last slab overlaps the one before it.
            cycles *= round_up(config.tile_n, min(config.tile_n, SLAB_COLUMNS)) / config.tile_n
        step = math.gcd(self.problem.n, 0 if config.swap or config.passes > 1 else config.tile_n)
        cycles *= 1 + fit.unaligned_store_loss * (2 * step % _SECTOR_BYTES > 0)
        return cycles * (1 + fit.crowded_store_loss * self.active_share)

    def _step_cycles(self, dram_us: float) -> float:
        config, fit, mma, l2 = self.config, self.fit, self.mma_cycles, self._l2_cycles()
        dram_share = min(dram_us * _CYCLES_PER_US / (self.rounds * self.steps * mma), 1)
        latency = fit.latency_cycles + fit.busy_latency_cycles * dram_share**2 + mma
        crowding = 1 + fit.crowded_unaligned_loss * self.active_share
        written = self.rows + self.columns + fit.straddling_traffic * self.straddling
        read = self._padded(self.rows) * (1 + config.tile_n / WGMMA_ROWS)
        slowest = _smooth_max(
            _STEP_SHARPNESS,
            mma * (1 + fit.lone_consumer_share * (config.consumers == 1)),
            self._promotion_cycles(),
            l2,
            config.slabs * (fit.shared_read_cycles * read + fit.shared_write_cycles * written),
            config.slabs * self.unaligned * fit.unaligned_row_cycles * crowding,
            config.slabs * fit.least_slab_cycles + fit.least_step_cycles,
            latency / (config.stages - 1),
        )
        return slowest + fit.l2_exposed_share * l2 + fit.multicast_step_cycles * self.multicasts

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
        rows = self.rows / config.cluster_n + fit.column_traffic * self.columns / config.cluster
        rows = rows * (1 + apart) + self.unaligned * fit.unaligned_traffic
        return self.active_share * rows * config.slabs * SLAB_BYTES / fit.l2_bytes_per_cycle_and_sm

    def _dram_us(self) -> float:
        """The time of DRAM: each raster group rereads B, and each wave A, less what L2 keeps."""
        config, problem, fit = self.config, self.problem, self.fit
        a, b = (rows * problem.k * problem.element_bytes for rows in (self.m, self.n))
        bands = min(ceil_div(self.m, config.band * config.tile_m * config.cluster), self.rounds)
        traffic = a + b + fit.dram_write_share * (problem.bytes - a - b)
        traffic += (bands - 1) * max(b - _KEPT_BYTES, 0)
        traffic += (self.rounds - bands) * max(a / bands - _KEPT_BYTES, 0)
        traffic *= 1 + fit.dram_loss_of_few_sms / self.active_share
        return traffic * (1 + fit.dram_loss_of_one_slab / config.slabs) / fit.dram_bytes_per_us

    def _clock_loss(self, cycles: float) -> float:
        """The factor by which the power limit lengthens the call; idle SMs lessen it."""
        fit = self.fit
        energy = self.parts * self.config.split * self.steps * self._step_energy()
        energy *= 1 + fit.power_of_multicast * self.multicasts
        settled = 1 - math.exp(-cycles / _CYCLES_PER_US / fit.power_settling_us)
        exponent = fit.power_exponent + fit.power_exponent_later * settled
        return math.pow(max(fit.power * energy / self.sm_count / cycles, 1), exponent)

    def _step_energy(self) -> float:
        """The energy of one k-tile on every tile, in cycles of a tensor core."""
        config, fit, m = self.config, self.fit, self.m
        padded = max(self._padded(m), self.down * WGMMA_ROWS)
        mma = self._mma_cycles(m + fit.power_of_padding * (padded - m))
        mma *= 1 + fit.power_of_operands * WGMMA_ROWS / config.tile_n
        loads = fit.power_of_row * (self.rows + self.columns)
        loads += fit.power_of_unaligned_row * self.unaligned
        return self.across * (mma + self.down * loads * config.slabs)


def _smooth_max(sharpness: float, *limits: float) -> float:
    """The largest limit, and more where others are close, since those do not overlap fully."""
    most = max(limits)
    return most * math.pow(sum((limit / most) ** sharpness for limit in limits), 1 / sharpness)
