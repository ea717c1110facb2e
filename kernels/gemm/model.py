"""The choice of a config, by a model of the time that each would take."""

import dataclasses
import functools
import itertools

from tirx_prof.kernels.gemm.config import Config, Form, Problem

H100_SM_COUNT = 132
P = dict(
    clock=1980,
    power=0.45,
    energy=1.27,
    traffic=0.15,
    port=64,
    odd=4.1,
    dram=4400,
    lat=1500,
    issue=150,
    slab=0.02,
    start=2.6,
    store=30,
    dsmem=14,
    splitc=600,
    clus=0.2,
    tile=200,
    exposed=0.5,
    p=6,
    flight=0.02,
    three=0.02,
    cltraffic=1.0,
    promote=1.1,
)


def choose_config(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The candidate that `estimate_us` finds fastest."""
    return candidates(problem, sm_count)[0]


def candidates(problem: Problem, sm_count: int = H100_SM_COUNT) -> list[Config]:
    """The configs that are worth considering, the most promising first; a space for `autotune`."""
    space = _space(problem.dtype, problem.form)
    return sorted(space, key=lambda config: estimate_us(config, problem, sm_count))


@functools.cache
def _space(dtype: str, form: Form) -> list[Config]:
    narrow, wide = (32, 48, 64, 96, 128), range(144, 257, 16)
    tiles = [
        *itertools.product((16, 32), (16, *narrow)),
        *itertools.product((64,), (*narrow, 192, 256)),
        *itertools.product((128,), (64, 96, 128, *wide)),
        *itertools.product((192,), (128, 192)),
        *itertools.product((256,), (128, 144, 160, 176, 192)),
    ]
    found = []
    for tile_m, tile_n in tiles:
        clusters = [{}]
        if (tile_m >= 128 and tile_n >= 128) or (tile_m, tile_n) == (64, 128):
            clusters.append({"cluster_n" if tile_m == 256 else "cluster": 2})
        if tile_m <= 128 and tile_n in (32, 64, 128):
            clusters += [{"split": split} for split in (2, 4, 8)]
        for cluster in clusters:
            rows = tile_m + tile_n
            slabs = 4 if rows <= 64 else 2 if rows <= 160 else 1
            band = max(2048 // (max(tile_m, 128) * cluster.get("cluster", 1)), 1)
            config = Config(
                dtype, tile_n, tile_m=tile_m, slabs=slabs, band=band, form=form, **cluster
            )
            config = dataclasses.replace(config, stages=min(config.most_stages, 12))
            if config.store_buffers == 1 and config.stages > 4:
                config = dataclasses.replace(config, stages=config.stages - 1)
            if not config.flaw():
                found.append(config)
    return found


def estimate_us(config: Config, problem: Problem, sm_count: int = H100_SM_COUNT) -> float:
    c, m, n = config, problem.m, problem.n
    tiles = c.tiles(problem)
    rounds = -(-tiles // c.resident_clusters(sm_count))
    steps = -(-problem.k // (c.tile_k * c.split))
    rows, columns = min(c.tile_m, m), min(c.tile_n, n)
    groups = -(-rows // 64)
    mma = groups * 4 * c.slabs * max(c.tile_n / 2, 16 + c.tile_n / 4)
    load = (rows + columns) * c.slabs * 128 / P["port"]
    if problem.k * problem.element_bytes % 128:
        load = max(load, (rows / c.cluster_n + columns / c.cluster) * c.slabs * P["odd"])
    step = max(mma, load, P["issue"], P["lat"] / c.stages)
    out = rows * columns * 2 / P["store"]
    tile = steps * step + P["tile"] + (0 if c.defers_stores else out * P["exposed"])
    if c.split > 1:
        tile += P["splitc"] + rows * c.tile_n * 4 * (c.split - 1) / c.split / P["dsmem"]
    cycles = rounds * tile
    energy = tiles * c.blocks_per_cluster * steps * (mma + P["traffic"] * load) / sm_count * 1.47
    cycles = max(cycles, cycles ** (1 - P["power"]) * energy ** P["power"])
    busy = cycles / P["clock"]
    dram = problem.bytes / P["dram"] / 1e3
    return (
        P["start"]
        + (busy ** P["p"] + dram ** P["p"]) ** (1 / P["p"])
        + P["clus"] * (c.blocks_per_cluster > 1)
    )
