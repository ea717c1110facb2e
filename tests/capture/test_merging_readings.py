import dataclasses

import pytest

import tirx_prof as tp
from tests.support.packed import load_fault as load
from tirx_prof.capture.counters import CounterRange, Counters

TENSOR_BUSY = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"


def test_a_namesakes_counters_are_not_taken_for_a_launchs_own():
    busy = Counters((), (CounterRange(("gemm_kernel",), {TENSOR_BUSY: 93.0}),), "H200", "user", 1)
    starved, tuned = load("few-stages"), dataclasses.replace(load("tuned").trace, counters=busy)
    both = tp.merge([starved, tp.Capture(tuned)])
    assert both.diagnose()[0].share == starved.diagnose()[0].share
    counted = [it.kernel for it in both.diagnose().kernels if "93% of peak" in str(it)]
    assert counted == ["gemm_kernel #2"]
    first, second = both.counters.arguments_of(["gemm_kernel"] * 2)
    assert (first, second[TENSOR_BUSY]) == ({}, 93.0)


def test_a_capture_that_is_already_part_of_a_merge_is_refused():
    with pytest.raises(tp.TraceError, match="given twice"):
        tp.merge([tp.merge([load("tuned"), load("few-stages")]), load("few-stages")])
