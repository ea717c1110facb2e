import dataclasses
import json

import pytest

import tirx_prof as tp
from tests.support.buffers import (
    NAMES,
    managed_capture,
    managed_lane,
    raw_buffer,
    region,
    steady_timer,
)
from tests.support.packed import fault_file, load_fault
from tirx_prof.capture.counters import CounterRange, Counters, Metric
from tirx_prof.capture.instructions import Instruction, KernelSamples
from tirx_prof.capture.model import DeviceInfo
from tirx_prof.capture.samples import Samples
from tirx_prof.cli import main
from tirx_prof.support.frames import Frame

# The fault, the first finding's kind, a part of its title, and its line.
PLANTED = [
    ("few-stages", "starved", "too few stages", "ring.wait()"),
    ("serial-epilogue", "epilogue", "not overlapped", "wgmma_wait()"),
    ("133-tiles", "tail", "tail wave", "index = T.cta_id("),
    ("slow-block", "slow-block", "block 7", "index = T.cta_id("),
    ("slow-consumer", "slow-role", "the consumer at warp 8", "ring.wait()"),
    ("slow-producer", "slow-role", "the producer", "ring.acquire()"),
]


def assert_names_the_fault(diagnosis, kind, title, line):
    first = diagnosis[0]
    assert (first.kind, title in first.title) == (kind, True), diagnosis
    assert first.frames[-1].text.startswith(line)
    assert 0.25 < first.share < 0.75
    assert all(other.share < 0.15 for other in diagnosis.findings[1:]), diagnosis


def assert_is_healthy(diagnosis):
    assert all(finding.share < 0.05 for finding in diagnosis), diagnosis
    (waits,) = (it for it in diagnosis.kernels[0].dependencies if it.role == "producer")
    assert (waits.waits_on, waits.share > 0.3, waits.is_healthy) == ("consumer", True, True)


@pytest.mark.parametrize(("fault", "kind", "title", "line"), PLANTED)
def test_the_first_finding_names_the_planted_fault(fault, kind, title, line):
    assert_names_the_fault(load_fault(fault).diagnose(), kind, title, line)


def test_the_tuned_gemm_is_healthy_although_its_producer_mostly_waits():
    assert_is_healthy(load_fault("tuned").diagnose())


def test_evidence_and_limits_are_told():
    shown = str(load_fault("few-stages").diagnose())
    assert "The ring has 2 stage(s)" in shown
    assert "2 of 132 blocks" in shown


def test_sums_alone_show_starving_and_idle_sms():
    assert load_fault("few-stages-summary").diagnose()[0].kind == "starved"
    found = {it.kind: it.share for it in load_fault("tuned-summary0").diagnose()}
    assert found["tail"] == pytest.approx(4 / 132, abs=0.002)
    assert max(found.values()) < 0.05


def test_counters_cap_a_gain():
    name = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"
    ranges = (CounterRange(("gemm_kernel",), {name: 80.0}),)
    counters = Counters((Metric(name, "percent"),), ranges, "H200", "user", 1)
    trace = dataclasses.replace(load_fault("few-stages").trace, counters=counters)
    first = tp.Capture(trace).diagnose()[0]
    assert first.share == pytest.approx(0.2)
    assert "DRAM would go from 80%" in first.evidence[-1]


@pytest.mark.parametrize(("l1", "gain"), [(96.0, 0.75), (70.0, None)])
def test_a_saturated_cache_is_a_finding(l1, gain):
    units = {"l1tex": l1, "sm": 24.0, "dram": 1.0}
    values = {f"{u}__throughput.avg.pct_of_peak_sustained_elapsed": v for u, v in units.items()}
    metrics = tuple(Metric(name, "percent") for name in values)
    counters = Counters(metrics, (CounterRange(("gemm_kernel",), values),), "H200", "user", 1)
    trace = dataclasses.replace(load_fault("tuned").trace, counters=counters)
    found = {it.kind: it.share for it in tp.Capture(trace).diagnose()}
    assert found.get("saturated") == pytest.approx(gain)


@pytest.mark.parametrize(
    ("sass", "is_found"),
    [
        ("MEMBAR.SC.GPU", True),
        ("@!P0 HMMA.16816.F32 R4, R8, R12, R4", True),
        ("LDG.E R2, desc[UR4][R2.64]", True),
        ("@P1 BAR.SYNC.DEFER_BLOCKING 0x0", False),
        ("HGMMA.64x256x16.F32.BF16 R24, gdesc[UR4], R24", False),
    ],
)
def test_only_instructions_that_are_meant_to_wait_may_stall(sass, is_found):
    line = Instruction(0, {"membar": 9}, {}, sass, frames=(Frame("k.py", 1, "fence()"),))
    samples = Samples((KernelSamples("gemm_kernel", (line,)),), "H200", 512, 9)
    trace = dataclasses.replace(load_fault("tuned").trace, samples=samples)
    assert ("stall" in [it.kind for it in tp.Capture(trace).diagnose()]) == is_found


def test_a_second_wave_of_one_block_gains_what_it_leaves_idle():
    spans = [(0, 0), (0, 1), (0, 2), (0, 3), (20_000, 0)]
    lanes = [
        managed_lane(region(start + 10, start + 90), start, start + 20_000, steady_timer, sm=sm)
        for start, sm in spans
    ]
    trace = dataclasses.replace(managed_capture(lanes).trace, card=DeviceInfo("a", 4, 0))
    (finding,) = tp.Capture(trace).diagnose()
    assert (finding.kind, finding.gain_ns) == ("tail", 20_000 - 5 * 10_000 / 4)


@pytest.mark.parametrize(("slow_cycles", "kinds"), [(36_000, []), (80_000, ["slow-block"])])
def test_blocks_that_share_an_sm_may_differ_by_one_blocks_time(slow_cycles, kinds):
    lengths = [slow_cycles] + [20_000] * 7
    lanes = [
        managed_lane(region(10, 90), 0, cycles, steady_timer, sm=block % 4)
        for block, cycles in enumerate(lengths)
    ]
    trace = dataclasses.replace(managed_capture(lanes).trace, card=DeviceInfo("a", 4, 0))
    assert [it.kind for it in tp.Capture(trace).diagnose()] == kinds


def test_a_raw_buffer_shows_a_slow_block():
    lanes = {block: region(100, 9000 if block == 2 else 1100) for block in range(4)}
    (finding,) = tp.Capture.from_buffer(raw_buffer(lanes, blocks=4), NAMES).diagnose()
    assert (finding.kind, "block 2" in finding.title) == ("slow-block", True)


def test_the_report_starts_with_the_findings(capsys):
    file = str(fault_file("133-tiles"))
    assert main(["report", file]) == 0
    assert capsys.readouterr().out.split("\n")[1].startswith("1. A tail wave")
    assert main(["report", file, "--json"]) == 0
    (kernel,) = json.loads(capsys.readouterr().out)["diagnosis"]["kernels"]
    assert kernel["findings"][0]["kind"] == "tail"
