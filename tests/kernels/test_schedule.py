"""The tile scheduler, compiled for the CPU, gives each tile of each group to one block."""

import itertools

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.kernels.hopper import TileOrder

TILE = 16
SIZES = [0, 1, 16, 0, 0, 17, 100, 5, 0]


def walker(band, grouping):
    pairs = band is None

    @T.prim_func
    def walk(out: T.handle, table: T.handle, sizes: T.Buffer((6,), "int32")):
        tiles = T.match_buffer(out, (T.int32(), 6), "int32")
        bounds = T.match_buffer(table, (T.int32(),), "int32")
        groups = T.meta_var({grouping: sizes[4] if grouping == "groups" else bounds})
        tile = TileOrder(
            *(sizes[0], sizes[1], sizes[2], sizes[3], band),
            tile_rows=TILE,
            unit_tiles=sizes[5] if pairs else None,
            **groups,
        )
        count: T.int32 = 0
        while tile.valid():
            tiles[count, 0] = tile.group
            tiles[count, 1] = tile.first_row
            tiles[count, 2] = tile.column
            tiles[count, 3] = tile.start_row
            tiles[count, 4] = tile.end_row
            tiles[count, 5] = tile.row
            count = count + 1
            tile.advance()

    compiled = tvm.compile(walk, target="llvm")

    def run(rows, columns, blocks, bounds=(0,), groups=1, unit_tiles=1):
        """Each block's tiles."""
        for block in range(blocks):
            out = tvm.runtime.tensor(np.full((500, 6), -1, "int32"))
            sizes = (rows, columns, block, blocks, groups, unit_tiles)
            compiled(out, *(tvm.runtime.tensor(np.array(it, "int32")) for it in (bounds, sizes)))
            yield [tuple(it) for it in out.numpy().tolist() if it[0] >= 0]

    return run


def tiles_of(spans, columns):
    return [
        (group, first, column, start, end, (first - start) // TILE)
        for group, (start, end) in enumerate(spans)
        for first in range(start, end, TILE)
        for column in range(columns)
    ]


@pytest.mark.parametrize("band", [3, None])
@pytest.mark.parametrize("grouping", ["groups", "ends", "offsets"])
def test_each_tile_is_visited_once(band, grouping):
    run, first = walker(band, grouping), 7 * (grouping == "offsets")
    bounds = list(itertools.accumulate(SIZES, initial=first))
    for columns, blocks, unit_tiles in itertools.product((1, 3, 4), (1, 5, 64), (1, 2)):
        if grouping == "groups":
            found, spans = run(70, columns, blocks, groups=3, unit_tiles=unit_tiles), [(0, 70)] * 3
        else:
            found = run(200, columns, blocks, bounds[grouping == "ends" :], unit_tiles=unit_tiles)
            spans = itertools.pairwise(bounds)
        assert sorted(itertools.chain(*found)) == tiles_of(spans, columns)


def test_a_bad_table_never_leads_outside_the_tensor():
    found = walker(2, "ends")(50, 1, 2, [-4, 20, 10, 2**31 - 1, 60])
    spans = [(0, 0), (0, 20), (20, 20), (20, 50)]
    assert sorted(itertools.chain(*found)) == tiles_of(spans, 1)


def test_pairs_give_blocks_equal_causal_work():
    found = walker(None, "offsets")(600, 4, 4, [0, 320, 320, 480], unit_tiles=2)
    assert len({sum(row + 1 for *_, row in block) for block in found}) == 1


def test_arguments_that_contradict_each_other_are_refused():
    with pytest.raises(tp.CompileError, match="only one of groups, ends and offsets"):
        TileOrder(1, 1, 0, 1, 1, groups=2, ends=object())
    with pytest.raises(tp.CompileError, match="band=None"):
        TileOrder(1, 1, 0, 1, 1, unit_tiles=2)
