"""The GEMM configs that the model chooses among."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tirx_prof.kernels.gemm.config import Config, Form, Problem
from tirx_prof.kernels.hopper.shared import FP8

_MOST_STAGES = 12
_NARROW_COLUMNS = 4096
Tiles = Mapping[int, Sequence[int]]  # the widths of each height
_TILES: Tiles = {
    32: (16, 32, 48, 64, 96, 128),
    64: (32, 48, 64, 80, 96, 112, 128, 160, 192, 256),
    128: range(48, 257, 16),
    192: (96, 128, 160, 192),
    256: range(128, 193, 16),
}
_SPLIT_TILES: Tiles = {32: (32, 64, 128), 64: (32, 64, 128), 128: (64, 128)}
_THIN_TILES: Tiles = {64: (16, 32, 48, 80), 128: (80, 144, 160)}
# Other fields of a config, each with the tiles for which `bench.calibrate` found them useful.
_VARIANTS: list[tuple[dict[str, Any], Tiles]] = [
    *(({"split": split}, _SPLIT_TILES) for split in (2, 4, 8)),
    ({"passes": 2}, {32: (32, 64), 64: (64, 128), 128: (64, 96, 128, 160, 256)}),
    ({"passes": 2, "cluster": 2}, {128: (128,)}),
]
# These were timed only with 16-bit operands.
_VARIANTS_OF_16_BITS: list[tuple[dict[str, Any], Tiles]] = [
    ({"cluster_n": 2}, {64: (32, 48, 64, 96, 128), 128: (128, 160, 192)}),
    ({"cluster": 2, "cluster_n": 2}, {64: (32, 48, 64, 96), 128: (96, 128, 160, 192, 256)}),
    ({"cluster_n": 4}, {64: (64,), 128: (64,)}),
    ({"cluster": 4}, {64: (64, 128)}),
    ({"split": 3}, {64: (64,), 128: (128,)}),
    *(({"split": split}, {64: (96,), 128: (80, 96, 160), 192: (128,)}) for split in (2, 4)),
    ({"passes": 2, "cluster": 2}, {128: (192, 256), 192: (192,)}),
    ({"passes": 2, "cluster_n": 2}, {128: (64, 96)}),
    *(({"swap": True, "split": split}, _THIN_TILES) for split in (1, 2, 4)),
    ({"swap": True}, {64: (112, 144), 128: (176, 208), 192: (80, 144, 160)}),
    ({"swap": True, "cluster": 2}, {128: (80, 144, 160)}),
]
# For groups: few tiles, since a model's batch size changes from call to call.
_GROUP_TILES: Tiles = {64: (64, 128, 256), 128: (128, 192, 256), 256: (128,)}


def space_for(problem: Problem) -> list[Config]:
    """The configs that can be built for a problem's type and form."""
    return _space(problem.dtype, problem.form, is_wide=problem.n > _NARROW_COLUMNS)


@functools.cache
def _space(dtype: str, form: Form, *, is_wide: bool) -> list[Config]:
    plain = Config(dtype, form=form)
    configs = list(_tiled(plain, _GROUP_TILES if form.groups else _TILES))
    configs += [_paired(it) for it in configs if _is_worth_a_pair(it)]
    for fields, tiles in _VARIANTS + _VARIANTS_OF_16_BITS * (dtype != FP8):
        configs += _tiled(dataclasses.replace(plain, **fields), tiles)
    if form.bias_dtype:  # beside a float32 bias, the largest tiles would spill
        configs = [it for it in configs if it.tile_m < 256 or it.tile_n <= 160]
    return [it for config in configs if not (it := _filled(config, is_wide)).flaw()]


def _tiled(config: Config, tiles: Tiles) -> Iterator[Config]:
    for height, widths in tiles.items():
        yield from (dataclasses.replace(config, tile_m=height, tile_n=width) for width in widths)


def _is_worth_a_pair(config: Config) -> bool:
    return min(config.tile_m, config.tile_n) >= 48 and config.tile_m + config.tile_n >= 160


def _paired(config: Config) -> Config:
    """A config in clusters of two blocks, which multicast the larger operand."""
    is_tall = config.tile_m > config.tile_n
    return dataclasses.replace(config, cluster=2 - is_tall, cluster_n=1 + is_tall)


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
