"""The GEMM configs that the model chooses among."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from tirx_prof.kernels.gemm.config import Config, Form, Problem

_MOST_STAGES = 12
_NARROW_COLUMNS = 4096
# For split-K through a workspace: the tile widths of each height.
_WORKSPACE_TILES = {32: (32, 64), 64: (64, 128), 128: (64, 96, 128, 160, 256)}
# For groups: few tiles, since a model's batch size changes from call to call.
_GROUP_TILES = {64: (64, 128, 256), 128: (128, 192, 256), 256: (128,)}


def space_for(problem: Problem) -> list[Config]:
    """The configs that can be built for a problem's type and form."""
    return _space(problem.dtype, problem.form, is_wide=problem.n > _NARROW_COLUMNS)


@functools.cache
def _space(dtype: str, form: Form, *, is_wide: bool) -> list[Config]:
    narrow = (32, 48, 64, 96, 128)
    tiles = [
        *itertools.product((32,), (16, *narrow)),
        *itertools.product((64,), (*narrow, 80, 112, 192, 256)),
        *itertools.product((128,), range(48, 257, 16)),
        *itertools.product((192,), (128, 192)),
        *itertools.product((256,), range(128, 193, 16)),
    ]
    if form.bias_dtype:  # beside a float32 bias, the largest tiles would spill
        tiles = [(height, width) for height, width in tiles if height < 256 or width <= 160]
    if form.groups:
        tiles = [(height, width) for height, widths in _GROUP_TILES.items() for width in widths]
    configs = (
        _filled(config, is_wide)
        for tile_m, tile_n in tiles
        for config in _clustered(Config(dtype, tile_n, tile_m=tile_m, form=form))
    )
    return [config for config in configs if not config.flaw()]


def _clustered(config: Config) -> Iterator[Config]:
    """A tile's variants: alone, in pairs that multicast the larger operand, and with split-K."""
    yield config
    if min(config.tile_m, config.tile_n) >= 48 and config.tile_m + config.tile_n >= 160:
        is_tall = config.tile_m > config.tile_n
        yield dataclasses.replace(config, cluster=2 - is_tall, cluster_n=1 + is_tall)
    if config.tile_m <= 128 and config.tile_n in (32, 64, 128):
        yield from (dataclasses.replace(config, split=split) for split in (2, 4, 8))
    if config.tile_n in _WORKSPACE_TILES.get(config.tile_m, ()):
        yield dataclasses.replace(config, passes=2)
    if config.tile_m == config.tile_n == 128:
        yield dataclasses.replace(config, passes=2, cluster=2)


def _raster_group(config: Config, is_wide: bool) -> int:
    """The `band` that makes a wave's tiles a square, which reads least; lower if N is short."""
    if config.tile_m < 128:
        return 4
    rows = 2048 if is_wide or config.blocks_per_cluster > config.split else 1024
    return rows // (config.tile_m * config.cluster)


def _filled(config: Config, is_wide: bool) -> Config:
    """A config with its k-tile, raster group and stages chosen. Small tiles get deeper k-tiles."""
    rows = config.tile_m + config.tile_n
    slabs = 4 if rows <= 64 else 2 if rows <= 160 else 1
    slabs = 1 if config.form.block_scales else slabs
    config = dataclasses.replace(config, slabs=slabs, band=_raster_group(config, is_wide))
    config = dataclasses.replace(config, stages=min(config.most_stages, _MOST_STAGES))
    spare = config.store_buffers == 1 and config.stages > 4  # a second buffer gains more
    return dataclasses.replace(config, stages=config.stages - spare)
