import collections
import re

import numpy as np
import pytest
import torch

import tirx_prof as tp
from bench.workloads.attention import Decode, Prefill
from tests.probes.test_automatic import WAYS
from tests.probes.test_hangs import DEADLOCKS
from tests.support import faults, foreign, subjects
from tests.support.commands import python
from tirx_prof.kernels import gemm
from tirx_prof.kernels.attention import decode_kernel, prefill_kernel

pytestmark = pytest.mark.gpu
SPILLS = "ignore:.*spills registers"
NO_ARRIVAL = """
import torch
import tirx_prof as tp
from tests.support import foreign
tp.build(foreign.without_arrival())(torch.zeros(1, dtype=torch.int32, device="cuda"))
"""


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("mode", ["trace", "summary"])
@pytest.mark.parametrize("how", WAYS)
def test_a_known_wait_lands_in_its_own_region(how, mode):
    profiled = tp.profile(foreign.late_warpgroup(how), mode, auto=True, hang_timeout=20)
    profiled(zeros(2))
    capture = profiled(zeros(2))
    name = capture.regions[-1]
    if mode == "trace":
        events = capture.events()
        own = (events["region"] == name) & (events["block"] == 0)
        early, late = events["duration_cycles"][own]
    else:
        sums = capture.trace.sums
        early, late = sums.cycles[(sums.site == sums.site.max()) & (sums.lane < 2)]
    assert early - late == pytest.approx(foreign.DELAY_CYCLES, rel=0.15)
    assert late < 0.2 * foreign.DELAY_CYCLES


@pytest.mark.smoke
def test_an_elected_thread_and_a_last_one_record_and_are_matched():
    out = zeros(8)
    capture = tp.profile(foreign.warp_roles(), auto=True)(out)
    assert out.tolist() == list(range(8))
    counts = {row.region.split()[1][:16]: row.count for row in capture.summary()}
    assert counts["ring.full.wait(g"] == counts["ring.empty.wait("] == 8
    events = capture.events()
    waits, arrivals = (
        np.array([text in name for name in events["region"]]) for text in ("full.wait", "full.arr")
    )
    assert events["value"][waits].tolist() == events["value"][arrivals].tolist()
    assert len(set(events["value"][waits])) == 2
    ends = events["start_ns"][waits] + events["duration_ns"][waits]
    assert (
        (ends - events["start_ns"][arrivals] >= 0) & (ends - events["start_ns"][arrivals] < 900)
    ).all()


def test_tile_primitives_iket_and_thread_axes_keep_their_results():
    a = torch.randn(32, 32, device="cuda")
    b = torch.empty_like(a)
    assert [row.count for row in tp.profile(foreign.tiles(), auto=True)(a, b).summary()] == [1] * 5
    assert torch.equal(b, 2 * a)
    events = tp.profile(foreign.annotated(), auto=True)(zeros(1)).events()
    assert events["region"].tolist() == ["all", "step", "step", "step", "bar.sync"]
    assert events["value"][1:4].tolist() == [0, 1, 2]
    for style in ("launched", "bound"):
        rows = torch.arange(128, dtype=torch.int32, device="cuda").view(2, 64)
        expected = rows.flip(1)
        assert (
            next(iter(tp.profile(foreign.thread_axes(style), auto=True)(rows).summary())).count == 2
        )
        assert torch.equal(rows, expected)


@pytest.mark.filterwarnings(SPILLS)
@pytest.mark.parametrize("mode", ["trace", "summary"])
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.smoke(mode="summary", marked=False, cluster=1)
def test_the_gemm_misses_no_step_and_changes_no_bit(mode, marked, cluster):
    fault = faults.Fault((2048, 4096, 1024), config=gemm.Config(cluster=cluster))
    kernel = gemm.make_kernel(fault.config) if marked else fault.kernel()
    a, b, c, blocks = fault.arguments()
    capture = tp.profile(kernel, mode, auto=True)(a, b, c, blocks)
    assert torch.equal(c, gemm.gemm(a, b, config=fault.config))
    counts, steps = collections.Counter(), 256 * 16
    for row in capture.summary():
        counts[row.region.partition(" ")[2] or row.region] += row.count
    assert counts["ring.acquire()"] == steps
    assert counts["ring.wait()"] == 2 * steps
    assert counts["wgmma_wait(pending=1)"] == 2 * (steps - 256)
    assert counts["wgmma_wait()"] == 2 * 256
    assert counts["block.pipeline.publish()"] == 3 * blocks * cluster  # once in each lane
    assert counts.get("mma") == (2 * steps if marked else None)


@pytest.mark.filterwarnings(SPILLS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_both_modes_count_attention_alike(phase):
    sizes = (2, 1000, 8, 2, 128, "bfloat16")
    call = (Prefill(*sizes, 1000, True) if phase == "prefill" else Decode(*sizes, 16)).prepare()
    source = prefill_kernel if phase == "prefill" else decode_kernel
    kernel, counts = source.make_kernel(call.config, faults.unmarked), []
    for mode in ("trace", "summary"):
        profiled = tp.profile(kernel, mode, auto=True, exclude="arrival")[phase]
        counts.append(
            {(r.role, r.region): r.count for r in profiled(*call.launches[phase]).summary()}
        )
    assert counts[0] == counts[1] != {}


@pytest.mark.smoke
def test_a_wait_for_nobody_is_ended_and_named(tmp_path):
    (tmp_path / "job.py").write_text(NO_ARRIVAL)
    run = ["-m", "tirx_prof.cli", "run", "--hang-timeout", "0.5", "job.py"]
    done = python(*run, cwd=tmp_path, prefix=["timeout", "-s", "KILL", "120"])
    assert done.returncode == 1
    assert re.search(r"stuck_kernel hung.*\n.*for phase 0.*\n.*ring\.full\.wait", done.stderr)


@pytest.mark.alone  # a switch to another process would write the barriers' cache back
@pytest.mark.parametrize("fault", faults.HANGING)
def test_a_deadlock_ends_by_itself_and_says_who_waits_for_what(tmp_path, fault):
    producer, consumer = DEADLOCKS[fault]
    run = ["-m", "tirx_prof.cli", "run", "--hang-timeout", "0.5", "-m", faults.__name__, fault]
    done = python(*run, cwd=tmp_path, prefix=["timeout", "-s", "KILL", "60"])
    print(done.stderr)
    assert done.returncode == 1
    for who, barrier, state, line in (
        ("producer (warp 0)", "empty", producer, "ring.acquire()"),
        ("consumer (warps 4-11)", "at shared byte", consumer, "ring.wait()"),
    ):
        parts = (f"blocks 0-131, {who}: waits on ", barrier, f" for {state}\n", "gemm.py:", line)
        assert re.search(".*".join(map(re.escape, parts)), done.stderr)


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_a_region_of_the_first_warp_alone_stays_in_its_warpgroups_lane(mode):
    capture = tp.profile(subjects.wgmma_wait_and_one_threads_region(), mode)(zeros(256))
    assert {(it.role, it.region): it.count for it in capture.summary()} == {
        ("warpgroup 0", "all"): 200,
        ("warpgroup 0", "alone"): 200,
        ("warpgroup 1", "all"): 200,
    }
    if mode == "trace":
        events = capture.events()
        assert set(events["value"][events["region"] == "all"]) == {32, 160}
        assert events["value"][events["region"] == "alone"].tolist() == [*range(100)] * 2


@pytest.mark.alone
@pytest.mark.parametrize("marked", [False, True])
def test_the_wgmma_wait_reads_as_in_most_warps(marked):
    a, b, c = (torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in "abc")
    config, arguments = gemm.prepare(a, b, c)

    def shares(region, kernel, **options):
        trace = tp.profile(kernel, "summary", **options)(*arguments).trace
        own = np.array([bool(re.search(region, it.name)) for it in trace.sites])[trace.sums.site]
        return trace.sums.cycles[own] / trace.lanes.cycles[trace.sums.lane[own]]

    kernel = gemm.make_kernel(config, lambda: tp.CudaProfiler(profiler_enabled=marked))
    region = "^mma$" if marked else "pending=1"
    usual = shares(region, kernel, auto=not marked)
    each = shares(region, kernel, auto=True, lanes="warp")
    assert usual.mean() == pytest.approx(np.median(each), abs=0.03)
    assert usual.mean() > 0.3
