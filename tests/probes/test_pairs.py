"""Arrivals at the other block of a pair. Hopper's clusters have them too, so a GPU can try them."""

import pytest
import torch
from tvm.backend.cuda.lang.pipeline import MBarrier
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.capture.arrows import match_arrivals

pytestmark = pytest.mark.compiler
STEPS = 8


def ping_pong(cluster=2):
    """Two blocks wake each other in turn: one by a shared address, the other by a generic one."""

    @T.prim_func
    def ping_pong(out: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([2 * cluster])
        rank = T.cta_id_in_cluster([cluster])
        thread = T.thread_id([32])
        pool = T.SMEMPool()
        turn = MBarrier(pool, 1)
        pool.commit()
        turn.init(1)
        T.cuda.cluster_sync()
        mapped = T.local_scalar("uint64")
        T.ptx.mapa.u64(mapped, turn.ptr_to([0]), T.uint32(0))
        if thread == 0:
            for step in range(STEPS):
                if rank == 0:
                    T.cuda.nano_sleep(2000)
                    turn.arrive(0, remote=1)
                    turn.wait(0, step % 2)
                elif rank == 1:
                    turn.wait(0, step % 2)
                    T.cuda.nano_sleep(2000)
                    T.ptx.mbarrier.arrive.b64(mapped, T.uint32(1))
        T.cuda.cluster_sync()
        out[0] = 1

    return ping_pong


@pytest.mark.parametrize(("cluster", "arrivals"), [(2, 2), (3, 0)])
def test_remote_arrivals_are_sites_where_blocks_come_in_pairs(cluster, arrivals):
    profiled = tp.profile(ping_pong(cluster), auto=True, arch="sm_90a")
    assert [it.kind for it in profiled.places].count("pair-arrival") == arrivals
    assert ("getctarank" in profiled.artifact.ptx) == bool(arrivals)


@pytest.mark.gpu
def test_arrows_lead_from_one_block_to_its_peer():
    capture = tp.profile(ping_pong(), auto=True)(torch.zeros(1, dtype=torch.int32, device="cuda"))
    trace, arrows = capture.trace, match_arrivals(capture.trace, capture.pairing)
    source, target = (
        trace.lanes.block[trace.lanes_of(it)] for it in (arrows.source, arrows.target)
    )
    assert (source == target ^ 1).all()
    assert sorted(set(target.tolist())) == [0, 1, 2, 3]
    assert len(target) > 3 * STEPS  # a wait that happens not to block has none
