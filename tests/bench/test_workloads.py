"""The benchmarks' own inputs, peers and checks, at tiny sizes."""

import argparse

import pytest

from bench.gemm import ours
from bench.workloads import gemm as gemm_workload
from bench.workloads.model import Model
from tests.support.commands import python
from tirx_prof.kernels.gemm import Config
from tirx_prof.timing.check import WrongOutputError, verify


def problems(flags):
    parser = argparse.ArgumentParser()
    gemm_workload.add_arguments(parser, forms=True)
    return gemm_workload.problems(parser.parse_args(flags.split()))


def test_the_experts_are_skewed_and_have_all_rows():
    suite = problems("--moe")
    assert len(suite) == 16
    for problem in suite:
        sizes = gemm_workload.group_sizes(problem)
        assert sum(sizes) == problem.m
        assert max(sizes) > 2 * problem.m / problem.groups


@pytest.mark.parametrize("flags", ["--experts 5", "--experts 5 --dtype fp8 --scales block"])
def test_grouped_problems_pass_their_check(device, flags):
    (problem,) = problems(f"--shapes 100x144x272 {flags}")
    case, check = (
        gemm_workload.make_case(problem, device),
        gemm_workload.workload(problem, {}, {}).check,
    )
    config = (
        Config(problem.dtype, 192)
        if problem.element_bytes == 2
        else Config(problem.dtype, 128, tile_m=64)
    )
    results = [peer()(case) for peer in gemm_workload.references(problem).values()]
    for result in (*results, ours(case, problem, config)):
        assert verify(flags, check.written(case, result), [check.expected(case)], check.tolerance)


@pytest.mark.parametrize("phase", ["prefill", "decode", "train"])
def test_the_model_passes_its_check_and_one_with_a_wrong_rotation_fails(device, short_menu, phase):
    model = Model(phase, 2, 19, layers=1, heads=2, kv_heads=1, inner=64)
    case, check = model.make_case(device), model.workload().check
    expected = check.expected(case)
    assert len(expected) == (8 if phase == "train" else 1)
    for is_ours in (True, False):
        assert verify(phase, model.step(case, ours=is_ours), expected, check.tolerance) > 0
    with pytest.raises(WrongOutputError):
        verify(
            phase, model.step(case._replace(sin=-case.sin), ours=False), expected, check.tolerance
        )


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    "words",
    ["model --layers 1 --shapes 2x256", "gemm --experts 8", "gemm --dtype fp8 --scales block"],
)
def test_the_programs_time_us_and_the_peer(words):
    done = python("-m", *f"bench.{words} --rounds 2".split())
    assert done.returncode == 0, done.stderr
    assert "BASELINE_ERROR" not in done.stderr
