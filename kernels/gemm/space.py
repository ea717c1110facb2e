"""The GEMM configs that the model chooses among."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tirx_prof.kernels.gemm.config import H100_SM_COUNT, Config, Form, Problem
from tirx_prof.kernels.hopper.shared import FP8
from tirx_prof.support.integers import ceil_div

_MOST_STAGES = 12
_NARROW_COLUMNS, _SHORT_K = 4096, 1024
_FEW_COLUMNS = 5  # of tiles
_LEAST_FILL = 0.7  # of the SMs, relative to the width of a family that fills them best
Families = list[tuple[dict[str, Any], Sequence[int]]]
# A family of configs differs only in tile_n. These are the other fields, each with the heights
# that timings showed to be useful.
_FAMILIES: Families = [
    ({}, (32, 64, 128, 192, 256)),
    ({"cluster": 2}, (64, 128, 192)),
    ({"cluster_n": 2}, (192, 256)),
    *(({"split": split}, (32, 64, 128)) for split in (2, 4, 8)),
    ({"passes": 2}, (64, 128)),
    ({"passes": 2, "cluster": 2}, (128,)),
]
# These were timed only with 16-bit operands.
_FAMILIES_OF_16_BITS: Families = [
    ({"cluster_n": 2}, (128,)),
    ({"cluster_n": 4}, (64,)),
    ({"cluster": 4}, (64, 128, 192)),
    ({"cluster": 2, "cluster_n": 4}, (64, 128)),
    ({"passes": 2, "cluster_n": 2}, (128, 192)),
    ({"swap": True}, (64, 128, 192, 256)),
    *(({"swap": True, "split": split}, (64, 128)) for split in (2, 3, 4, 8)),
    ({"swap": True, "cluster": 2}, (128, 256)),
    ({"swap": True, "cluster": 4}, (64, 128)),
    ({"swap": True, "cluster_n": 2}, (192, 256)),
    *(({"swap": True, "cluster": it, "cluster_n": 8 // it}, (128,)) for it in (2, 4)),
]
# For groups: few tiles, since a model's batch size changes from call to call.
_GROUP_TILES = ((64, 64), (64, 128), (64, 256), (128, 128), (128, 192), (128, 256), (256, 128))


def space_for(problem: Problem, sm_count: int = H100_SM_COUNT) -> list[Config]:
    """The configs that suit a problem's type and form, and whose tiles fit its sizes."""
    sizes = problem.n > _NARROW_COLUMNS, problem.k > _SHORT_K
    families = _families(problem.dtype, problem.form, *sizes)
    if problem.form.groups:
        return list(itertools.chain(*families))
    return [config for family in families for config in _fitting(family, problem, sm_count)]


def _fitting(family: list[Config], problem: Problem, sm_count: int) -> list[Config]:
    """The narrowest config for each number of tiles, unless it leaves many more SMs idle."""
    first = family[0]
    resident = first.resident_clusters(sm_count)
    by_tiles = {it.tiles(problem): it for it in reversed(family)}
    if not first.is_persistent:
        return [it for tiles, it in by_tiles.items() if tiles <= resident]
    fills = {tiles: tiles / ceil_div(tiles, resident) for tiles in by_tiles}
    least = _LEAST_FILL * max(fills.values())
    # With few columns, neighbouring blocks should share A, the operand that streams from DRAM.
    down = ceil_div(first.extents(problem)[0], first.tile_m)
    few = range(2, min(down, _FEW_COLUMNS) + 1) if first.cluster == 1 and first.tile_m > 64 else ()
    return [
        replace(it, band=1) if tiles // down in few else it
        for tiles, it in by_tiles.items()
        if fills[tiles] >= least
    ]


@functools.cache
def _families(dtype: str, form: Form, is_wide: bool, is_deep: bool) -> list[list[Config]]:
    if form.groups:
        families = [[Config(dtype, n, tile_m=m, form=form) for m, n in _GROUP_TILES]]
    else:
        rows = _FAMILIES + _FAMILIES_OF_16_BITS * (dtype != FP8)
        plain = (Config(dtype, tile_m=m, form=form, **it) for it, heights in rows for m in heights)
        families = [[replace(it, tile_n=n) for n in _widths(it, is_deep)] for it in plain]
    return [own for family in families if (own := buildable(family, is_wide, is_deep))]


def buildable(configs: Iterable[Config], is_wide: bool, is_deep: bool) -> list[Config]:
    """These configs, filled in for a large N or not and a long K or not, less the flawed ones."""
    return [it for config in configs if not (it := _filled(config, is_wide, is_deep)).flaw()]


def _widths(config: Config, is_deep: bool) -> range:
    """A family's widths. Odd multiples of 8 straddle sectors of C, which only a long K hides."""
    step = 8 if config.dtype != FP8 and (is_deep or config.swap) else 16
    widest = 256 if config.tile_m < 256 else 192
    if config.form.bias and (config.tile_m == 256 or config.split > 1):
        widest -= 32  # or it spills
    return range(16, widest + 1, step)


def _raster_group(config: Config, is_wide: bool) -> int:
    """The `band` that makes a wave's tiles a square, which reads least; lower if N is short."""
    if config.tile_m < 128:
        return 4
    rows = 2048 if is_wide or config.blocks_per_cluster > config.split else 1024
    return rows // (config.tile_m * config.cluster)


def _filled(config: Config, is_wide: bool, is_deep: bool) -> Config:
    """A config with its k-tile, raster group and stages chosen. Small tiles get deeper k-tiles."""
    rows = config.tile_m + config.tile_n
    slabs = 4 if rows <= 64 else 2 if rows <= 160 else 1
    slabs = 1 if config.form.block_scales else slabs
    config = replace(config, slabs=slabs, band=_raster_group(config, is_wide))
    config = replace(config, stages=min(config.most_stages, _MOST_STAGES))
    # A second buffer for the stores gains more than the last of many stages.
    spare = config.store_buffers == 1 and config.stages > (6 if is_deep else 4)
    return replace(config, stages=config.stages - spare)
