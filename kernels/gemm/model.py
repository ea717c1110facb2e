"""The choice of a config, by a model of the time that each would take."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tirx_prof.kernels.gemm.config import Config, Form, Problem
from tirx_prof.kernels.hopper.shared import SLAB_BYTES
from tirx_prof.kernels.hopper.wgmma import WGMMA_ROWS

H100_SM_COUNT = 132
_CYCLES_PER_US = 1980
_MOST_STAGES = 12
_BAND_ROWS = 2048

# FIT
_LAUNCH_US = 2.18
_DRAM_BYTES_PER_US = 4650000.0
_L2_BYTES_PER_CYCLE_AND_SM = 70.0
_UNALIGNED_ROW_CYCLES = 3.41
_LATENCY_CYCLES = 2060.0
_PROMOTION_CYCLES_PER_COLUMN = 2.25
_TILE_CYCLES = 2900.0
_STORE_BYTES_PER_CYCLE = 13.4
_EXPOSED_STORE_SHARE = 0.323
_CLUSTER_US = 0.864
_SPLIT_CYCLES = 227.0
_SPLIT_BYTES_PER_CYCLE = 5.96
_POWER = 1.33
_POWER_OF_TRAFFIC = 0.881
_POWER_OF_OPERANDS = 0.264
_POWER_EXPONENT = 0.274
_POWER_EXPONENT_LATER = 0.535
_POWER_SETTLING_US = 809.0
_LONE_STEP_CYCLES = 74.2
_UNALIGNED_POWER = 0.652
_MULTICAST_SAVING = 0.329
_DRAM_SHARPNESS = 3.66
# END


def choose_config(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The candidate that `estimate_us` finds fastest."""
    return candidates(problem, sm_count)[0]


def candidates(problem: Problem, sm_count: int = H100_SM_COUNT) -> list[Config]:
    """The configs that are worth considering, the most promising first; a space for `autotune`."""
    space = _space(problem.dtype, problem.form)
    return sorted(space, key=lambda config: estimate_us(config, problem, sm_count))


def estimate_us(config: Config, problem: Problem, sm_count: int = H100_SM_COUNT) -> float:
    """A call's time in a burst, with a cold L2."""
    tiles, steps = config.tiles(problem), config.steps(problem)
    rounds = -(-tiles // config.resident_clusters(sm_count))
    rows, columns = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
    products = _product_cycles(config, rows)
    own_rows = (rows / config.cluster_n, columns / config.cluster)
    unaligned = sum(own for own, fits in zip(own_rows, problem.aligned, strict=True) if not fits)
    active = tiles * config.blocks_per_cluster / rounds / sm_count
    step = max(
        products + _LONE_STEP_CYCLES * (config.consumers == 1),
        _promotion_cycles(config),
        unaligned * config.slabs * _UNALIGNED_ROW_CYCLES,
        active * sum(own_rows) * config.slabs * SLAB_BYTES / _L2_BYTES_PER_CYCLE_AND_SM,
        _LATENCY_CYCLES / (config.stages - 1),
    )
    store = 2 * rows * columns / _STORE_BYTES_PER_CYCLE
    between = _TILE_CYCLES + (0 if config.defers_stores else store * _EXPOSED_STORE_SHARE)
    cycles = rounds * steps * step + (rounds - 1) * between
    if config.split > 1:
        sent_bytes = 4 * rows * config.tile_n * (1 - 1 / config.split)
        cycles += rounds * (_SPLIT_CYCLES + sent_bytes / _SPLIT_BYTES_PER_CYCLE)

    # The clock falls as the card's power rises, so idle SMs give part of their time back.
    inside = min(problem.m / (-(-problem.m // config.tile_m) * rows), 1)
    blocks = -(-problem.m // config.tile_m) * -(-problem.n // config.tile_n) * config.split
    traffic = (
        (rows + columns)
        * config.slabs
        * (1 - _MULTICAST_SAVING * (1 - sum(own_rows) / (rows + columns)))
    )
    traffic *= 1 + _UNALIGNED_POWER * unaligned / (rows + columns)
    multiplied = products * inside * (1 + _POWER_OF_OPERANDS * WGMMA_ROWS / config.tile_n)
    work = blocks * steps * (multiplied + _POWER_OF_TRAFFIC * traffic) / sm_count
    settled = 1 - math.exp(-cycles / _CYCLES_PER_US / _POWER_SETTLING_US)
    cycles *= max(_POWER * work / cycles, 1) ** (_POWER_EXPONENT + _POWER_EXPONENT_LATER * settled)
    dram_us = problem.bytes / _DRAM_BYTES_PER_US
    busy_us = _soft_maximum(_DRAM_SHARPNESS, cycles / _CYCLES_PER_US, dram_us)
    ends_us = _LAUNCH_US + _CLUSTER_US * (config.blocks_per_cluster > 1) + store / _CYCLES_PER_US
    return ends_us + busy_us


def _product_cycles(config: Config, rows: int) -> float:
    """A step's. A narrow wgmma takes as long as reading its operands from shared memory."""
    each = max(config.tile_n / 2, 16 + config.tile_n / 4)
    return -(-rows // WGMMA_ROWS) * 4 * config.slabs * each


def _promotion_cycles(config: Config) -> float:
    """A step of one consumer, if it waits for each product and then adds it."""
    added = config.tile_n * _PROMOTION_CYCLES_PER_COLUMN
    return config.promotes * config.accumulators * (_product_cycles(config, WGMMA_ROWS) + added)


def _soft_maximum(sharpness: float, *limits: float) -> float:
    """Limits that lie close together do not hide each other fully."""
    return math.pow(sum(limit**sharpness for limit in limits), 1 / sharpness)


@functools.cache
def _space(dtype: str, form: Form) -> list[Config]:
    narrow = (32, 48, 64, 96, 128)
    tiles = [
        *itertools.product((16, 32), (16, *narrow)),
        *itertools.product((64,), (*narrow, 80, 112, 192, 256)),
        *itertools.product((128,), range(48, 257, 16)),
        *itertools.product((192,), (128, 192)),
        *itertools.product((256,), range(128, 193, 16)),
    ]
    configs = (
        _filled(config)
        for tile_m, tile_n in tiles
        for config in _clustered(Config(dtype, tile_n, tile_m=tile_m, form=form))
    )
    return [config for config in configs if not config.flaw()]


def _clustered(config: Config) -> Iterator[Config]:
    """Alone; in pairs that share their larger operand; and with K split."""
    yield config
    if min(config.tile_m, config.tile_n) >= 48 and config.tile_m + config.tile_n >= 160:
        is_tall = config.tile_m > config.tile_n
        yield dataclasses.replace(config, cluster=2 - is_tall, cluster_n=1 + is_tall)
    if config.tile_m <= 128 and config.tile_n in (32, 64, 128):
        yield from (dataclasses.replace(config, split=split) for split in (2, 4, 8))


def _filled(config: Config) -> Config:
    """Small tiles take longer steps, and the stages take what shared memory there is."""
    rows = config.tile_m + config.tile_n
    config = dataclasses.replace(
        config,
        slabs=4 if rows <= 64 else 2 if rows <= 160 else 1,
        band=_BAND_ROWS // (max(config.tile_m, 128) * config.cluster),
    )
    config = dataclasses.replace(config, stages=min(config.most_stages, _MOST_STAGES))
    spare = config.store_buffers == 1 and config.stages > 4  # a second buffer gains more
    return dataclasses.replace(config, stages=config.stages - spare)
