"""The rules on what an H200 recorded for each case of `bench.diagnosis`."""

import dataclasses
import json

import pytest

import tirx_prof as tp
from bench.diagnosis.cases import CASES
from bench.diagnosis.score import answer_of
from tests.support.forked import python_without_gpu
from tests.support.pack_diagnoses import LEFT_OUT
from tests.support.packed import unpacked
from tirx_prof.report.capture import Capture

pytestmark = pytest.mark.filterwarnings("ignore:.*not of the whole grid")
STORED = [it for it in CASES.values() if it.name != LEFT_OUT]


@pytest.fixture(scope="module")
def folder():
    return unpacked("diagnosis.tar.xz")


@pytest.mark.parametrize("case", STORED, ids=lambda it: it.name)
def test_the_first_finding_names_the_fault_and_a_healthy_kernel_has_none(folder, case):
    answer = answer_of(tp.load(folder / f"{case.name}.tirxprof"), case)
    assert (answer.kind, answer.is_right) == (case.kind or "nothing", bool(case.kind))


def test_the_gains_are_near_those_of_the_mended_twins(folder):
    names = [it.name for it in STORED]
    done = python_without_gpu("-m", "bench.diagnosis", "--score", str(folder), "--json", *names)
    assert done.returncode == 0, done.stderr
    score = json.loads(done.stdout)["scores"]["tirx-prof"]
    assert score["near"] >= 0.8 * score["faults"]
    assert score["mean_error"] <= 5


@pytest.mark.parametrize(
    ("name", "bound"),
    [("saxpy", "DRAM"), ("cublas_gemm", "tensor cores"), ("our_gemm", "tensor cores")],
)
def test_a_kernel_at_its_roofline_is_told_so(folder, name, bound):
    kernel = tp.load(folder / f"{name}.tirxprof").diagnose().kernels[0]
    assert (kernel.verdict.bound, kernel.verdict.is_at_roofline) == (bound, True)
    assert not kernel.findings


@pytest.mark.parametrize(("threads", "is_told"), [(256, True), (1024, False)])
def test_one_large_block_on_each_sm_is_not_too_few(folder, threads, is_told):
    """The recorded kernel waits for latency; only its grid is made up."""
    recording = tp.load(folder / "few_blocks.tirxprof").recording
    (trace,) = recording.traces
    shape = dataclasses.replace(trace.examination.shape, grid=(128, 1, 1), block=(threads, 1, 1))
    examination = dataclasses.replace(trace.examination, shape=shape)
    traces = (dataclasses.replace(trace, examination=examination),)
    (kernel,) = Capture(dataclasses.replace(recording, traces=traces)).diagnose().kernels
    assert any("Too few blocks" in it.title for it in kernel.findings) == is_told
