"""The `prologue`, `drain` and `barrier` findings.

Apart from one stored capture, the timelines here are made up, so that each gain is known exactly.
"""

import dataclasses

import pytest

import tirx_prof as tp
from tests.support.buffers import managed_capture, managed_lane, region, steady_timer
from tests.support.packed import load_fault
from tirx_prof.capture.arrows import PASSING_CYCLES
from tirx_prof.capture.model import Slowdown
from tirx_prof.capture.places import Group, Place, SiteKind, Work
from tirx_prof.support.frames import Frame

SITES = {
    "ring.wait()": (SiteKind.MBARRIER, False),
    "wgmma_wait()": (SiteKind.WGMMA, True),
    "wgmma_wait(pending=1)": (SiteKind.WGMMA, False),
    "cta_sync()": (SiteKind.BARRIER, False),
    "cluster_sync()": (SiteKind.CLUSTER, False),
    "wait_until()": (SiteKind.POLL, False),
}
DATA, DRAIN, PIPELINED, BLOCK, CLUSTER, SPIN = SITES
WORK = None
CYCLES_PER_NS = 2


def made_up_lane(stretches):
    """A lane that spends so many nanoseconds at each site, or in its own `WORK`."""
    markers, cycles = [], 0
    for site, duration_ns in stretches:
        start, cycles = cycles, cycles + duration_ns * CYCLES_PER_NS
        markers += region(start, cycles, list(SITES).index(site)) if site else []
    return managed_lane(markers, 0, cycles, steady_timer)


def findings(*lanes, work=(Work.MMA,), slowdown=None):
    """The findings for one block with these lanes, by kind."""
    trace = managed_capture(list(map(made_up_lane, lanes)), len(lanes), list(SITES)).trace
    groups = tuple(Group(128 * index, work) for index in range(len(lanes)))
    places = tuple(
        Place(text, kind, (Frame("made_up.py", line, text),), automatic=True, drains=drains)
        for line, (text, (kind, drains)) in enumerate(SITES.items(), 1)
    )
    launch = dataclasses.replace(trace.launches[0], groups=groups)
    trace = dataclasses.replace(trace, launches=(launch,), places=places, slowdown=slowdown)
    return {finding.kind: finding for finding in tp.Capture(trace).diagnose()}


def k_tiles(count):
    """A healthy main loop: the data are there, and an MMA is always running."""
    return [(DATA, 20), (PIPELINED, 480)] * count


def test_a_recorded_gemm_waits_for_its_first_tiles():
    (finding,) = (it for it in load_fault("133-tiles").diagnose() if it.kind == "prologue")
    assert finding.frames[-1].text == "ring.wait()"
    assert "sets up for 830 ns, and then waits 1.39 us" in finding.evidence[0]
    assert finding.gain_ns == pytest.approx(830 + 1390, rel=0.1)


def test_the_prologue_is_the_set_up_and_the_first_wait_of_the_later_lane():
    early, late = ([(WORK, 1000), (DATA, wait_ns), *k_tiles(12)] for wait_ns in (2900, 3000))
    found = findings(early, late)
    assert list(found) == ["prologue"]
    assert found["prologue"].gain_ns == pytest.approx(4000)
    assert found["prologue"].share == pytest.approx(0.4)
    assert found["prologue"].frames[-1].text == DATA


def test_a_spin_without_asynchronous_loads_is_a_barrier_and_no_wait_for_data():
    assert list(findings([(WORK, 1000), (SPIN, 1000)] * 4, work=())) == ["barrier"]


def test_a_short_prologue_is_no_finding():
    assert findings([(WORK, 50), *k_tiles(20)]) == {}


def test_without_a_main_loop_a_wait_for_data_is_no_prologue():
    assert list(findings([(DATA, 3000), *k_tiles(1)])) == ["starved"]


def test_waiting_for_every_wgmma_drains_the_tensor_cores():
    k_tile = [(DATA, 20), (DRAIN, 680), (WORK, 280)]
    found = findings(k_tile * 10, k_tile * 10)
    assert next(iter(found)) == "drain"
    assert found["drain"].frames[-1].text == DRAIN
    # Nine gaps last until the next data have come. The tenth is the epilogue.
    assert found["drain"].gain_ns == pytest.approx(9 * 300)
    assert found["epilogue"].gain_ns == pytest.approx(280)
    assert "no MMA for 300 ns, 9.0 time(s)" in found["drain"].evidence[0]


def test_the_time_that_probes_add_is_not_blamed_on_the_drain():
    lane = [(DATA, 20), (DRAIN, 780), (WORK, 200)] * 20
    assert findings(lane)["drain"].share > 0.15
    assert findings(lane, slowdown=Slowdown(18, 20))["drain"].gain_ns == pytest.approx(
        findings(lane)["drain"].gain_ns - 2000, rel=0.01
    )
    assert "drain" not in findings(lane, slowdown=Slowdown(15, 20))


def test_consumers_in_ping_pong_fill_each_others_gaps():
    first = [(DATA, 20), (DRAIN, 680), (WORK, 280)] * 10
    second = [(DATA, 20), (DRAIN, 190), (WORK, 280), *first[:-3], (DATA, 20), (DRAIN, 470)]
    assert "drain" not in findings(first, second)


def test_the_wait_for_data_within_a_gap_is_not_blamed_on_the_drain():
    starved = [(DATA, 20), *[(DRAIN, 600), (WORK, 100), (DATA, 1075)] * 10, (DRAIN, 600)]
    found = findings(starved)
    assert found["starved"].gain_ns == pytest.approx(10 * 1000)
    assert found["drain"].gain_ns == pytest.approx(10 * (100 + PASSING_CYCLES / CYCLES_PER_NS))


def test_one_drain_for_each_tile_is_an_epilogue():
    tile = [*k_tiles(8), (DRAIN, 200), (WORK, 800)]
    assert list(findings(tile * 3)) == ["epilogue"]


@pytest.mark.parametrize("site", [BLOCK, CLUSTER])
def test_the_time_in_which_all_lanes_are_at_a_barrier_is_a_finding(site):
    early, late = ([(WORK, 1000 - wait_ns), (site, wait_ns)] * 5 for wait_ns in (500, 400))
    barrier = findings(early, late, work=())["barrier"]
    assert barrier.gain_ns == pytest.approx(5 * (400 - PASSING_CYCLES / CYCLES_PER_NS))
    assert barrier.frames[-1].text == site
    assert 'lanes="warp"' in barrier.advice


def test_a_barrier_at_which_a_recorded_lane_comes_late_blames_that_lane():
    early, late = ([(WORK, 1000 - wait_ns), (BLOCK, wait_ns)] * 5 for wait_ns in (500, 20))
    found = findings(early, late, work=())
    assert list(found) == ["slow-role"]
    assert "warpgroup 1" in found["slow-role"].title


def test_a_barrier_before_the_first_data_counts_as_prologue():
    lane = [(BLOCK, 2000), (DATA, 1000), *k_tiles(10)]
    assert list(findings(lane, lane)) == ["prologue"]
