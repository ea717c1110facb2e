"""The rules for tcgen05 kernels, on made-up timelines: no Blackwell GPU has run them."""

from dataclasses import replace

import numpy as np
import pytest

import tirx_prof as tp
from tests.support.blackwell import ISSUER, READER, Gemm
from tirx_prof.capture.arrows import match_arrivals

# The fault, its finding's kind, a part of its title, its line, and what mends it.
MADE_UP_FAULTS = [
    ({"stages": 2}, "starved", "too few stages", "full.wait", {"stages": 6}),
    ({"loader_ns": 900}, "slow-role", "the loader", "empty.wait", {"loader_ns": 50}),
    (
        {"accumulators": 1, "epilogue_ns": 6000},
        *("epilogue", "The epilogue is not", "acc_empty.wait", {"accumulators": 2}),
    ),
    (
        {"accumulators": 1, "epilogue_ns": 9000, "reader": "softmax"},
        *("drain", "wait for the softmax", "acc_empty.wait", {"accumulators": 2}),
    ),
    (
        {"epilogue_ns": 30_000, "reader": "softmax", "tiles": (24, 24)},
        *("slow-role", "the softmax", "acc_full.wait", {"epilogue_ns": 2000}),
    ),
    (
        {"tiles": (1, 1), "epilogue_ns": 9000},
        *("epilogue", "The last epilogue", "acc_full.commit", {"epilogue_ns": 500}),
    ),
]


@pytest.mark.parametrize("in_pairs", [False, True])
@pytest.mark.parametrize("options", [{}, {"stages": 4}, {"mma_ns": 2000, "stages": 2}])
def test_a_made_up_healthy_gemm_has_no_finding_although_its_issuer_mostly_waits(options, in_pairs):
    capture = Gemm(in_pairs=in_pairs, **options).capture()
    assert capture.summary().row("full.wait").total_ns > Gemm(**options).time_ns  # of two issuers
    diagnosis = capture.diagnose()
    assert not diagnosis.findings, diagnosis
    (kernel,) = diagnosis.kernels
    assert kernel.dependencies
    assert all(it.is_healthy for it in kernel.dependencies)
    assert "have not been tried on a Blackwell GPU" in " ".join(kernel.notes)


@pytest.mark.parametrize("in_pairs", [False, True])
@pytest.mark.parametrize(("fault", "kind", "title", "line", "remedy"), MADE_UP_FAULTS)
def test_a_made_up_fault_is_named_with_its_gain(fault, kind, title, line, remedy, in_pairs):
    gemm = Gemm(in_pairs=in_pairs, **fault)
    first, *others = diagnosis = gemm.capture().diagnose()
    assert (first.kind, title in first.title, first.frames[0].text) == (kind, True, line), diagnosis
    gain = 1 - replace(gemm, **remedy).time_ns / gemm.time_ns
    assert gain - 0.2 < first.share < gain + 0.05
    assert all(it.share < 0.1 for it in others), diagnosis


def test_made_up_blocks_with_a_tile_more_are_a_tail_and_not_slow():
    (finding,) = (it for it in Gemm(tiles=(2, 1, 1, 1)).capture().diagnose() if it.share > 0.15)
    assert (finding.kind, "2 tile(s)" in finding.evidence[1]) == ("tail", True)


def test_without_commits_the_waits_are_not_judged():
    diagnosis = Gemm(stages=2).capture(arrivals=False).diagnose()
    assert not diagnosis.findings
    assert "waits are not judged" in " ".join(diagnosis.kernels[0].notes)


def test_made_up_arrows_cross_a_pair_and_no_further(tmp_path):
    Gemm(in_pairs=True, accumulators=1).capture().save(tmp_path / "a.tirxprof")
    capture = tp.load(tmp_path / "a.tirxprof")
    trace, arrows = capture.trace, match_arrivals(capture.trace, capture.pairing)
    source, target = (trace.lanes_of(it) for it in (arrows.source, arrows.target))
    block, group = trace.lanes.block, trace.lanes.group
    assert (block[source] // 2 == block[target] // 2).all()
    assert (block[source[group[source] == ISSUER]] % 2 == 0).all()
    assert np.bincount(block[target[group[target] == READER]]).tolist() == [8] * 4
    # The odd block's epilogue is the last to free the accumulator.
    assert block[source[group[source] == READER]].tolist() == [1] * 7 + [3] * 7
    capture.to_perfetto(tmp_path / "t")
    assert b"woken by MMA issuer" in (tmp_path / "t").read_bytes()
