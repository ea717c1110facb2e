import numpy as np
from tvm import tirx
from tvm.script import tirx as T

from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import device_entries
from tirx_prof.probes.passes.reach import Reach


def test_conditions_on_every_kind_of_index():
    @T.prim_func
    def kernel(out: T.Buffer((9,), "int32"), n: T.int32):
        T.device_entry()
        block = T.cta_id([4])
        x, y = T.thread_id([64, 4])
        group = T.warpgroup_id([2])
        warp = T.warp_id_in_wg([4])
        lane = T.lane_id([32])
        own: T.int32 = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), (y * 64 + x) >> 5, 0, 32, 32)
        changed: T.int32 = lane
        changed = changed + 1
        if y == 3 and x < 2:
            out[0] = 1
        if (group == 1) & (warp == 2) & (lane == 31):
            out[1] = 1
        if own == 5:
            if T.cuda.elect_sync():
                out[2] = 1
        elif T.Cast("uint32", own - 6) < 1 and block == n:
            out[3] = 1
        if changed == 3:
            out[4] = 1
        if not (lane > 0 or block > 0):
            out[5] = 1

    (entry,) = device_entries("kernel", kernel)
    reach = Reach(entry.statement, 256)
    stores = [s for s in ir.walk(entry.statement) if isinstance(s, tirx.BufferStore)][-6:]
    assert [np.flatnonzero(reach.of[store]).tolist() for store in stores] == [
        [192, 193],
        [223],
        [160],
        list(range(192, 224)),
        list(range(256)),
        list(range(0, 256, 32)),
    ]
    assert [store in reach.unsure for store in stores] == [False] * 4 + [True, False]


def test_whole_warpgroups_that_part_are_told_from_warps():
    @T.prim_func
    def kernel(out: T.Buffer((3,), "int32"), n: T.int32):
        T.device_entry()
        T.cta_id([4])
        thread = T.thread_id([256])
        for step in range(n):
            if thread // 128 * 64 + step < n:
                out[0] = 1
            if thread // 32 * 16 + step < n:
                out[1] = 1
        if thread // 128 < n:
            out[2] = 1

    (entry,) = device_entries("kernel", kernel)
    reach = Reach(entry.statement, 256)
    stores = [s for s in ir.walk(entry.statement) if isinstance(s, tirx.BufferStore)][-3:]
    assert [reach.unsure.get(store) for store in stores] == [False, False, True]
    assert [store in reach.by_warpgroup for store in stores] == [True, False, True]
