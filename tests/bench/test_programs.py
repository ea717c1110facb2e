import argparse
import dataclasses
import json

import pytest

from bench.gemm import tuning_space
from bench.workloads import gemm as gemm_workload
from tests.support.commands import ROOT
from tests.support.forked import python_without_gpu
from tirx_prof.cli import main
from tirx_prof.kernels.gemm import Problem, choose_config


@pytest.mark.compiler
def test_without_a_gpu_the_main_job_builds_and_dumps(tmp_path):
    flags = "--dump-ptx out.ptx --dump-sass out.sass --dump-source out.cu"
    flags += " --trace g.pftrace --shapes 4096,512"
    done = python_without_gpu("-m", "bench.gemm", *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "168 registers" in done.stdout
    assert done.stdout.endswith("timing and tracing were skipped\n")
    assert ".target sm_90a" in (tmp_path / "out.ptx").read_text()
    assert "HGMMA.64x256x16" in (tmp_path / "out.sass").read_text()
    assert sorted(path.name for path in tmp_path.glob("*.ptx")) == [
        "out.2.gemm_kernel.ptx",
        "out.ptx",
    ]
    assert not (tmp_path / "g.pftrace").exists()


def test_without_a_gpu_and_nothing_to_dump_it_fails():
    done = python_without_gpu("-m", "bench.gemm")
    assert done.returncode == 2
    assert done.stderr.startswith("error: no GPU")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--n 100", "multiples of 8"),
        ("--dtype fp8 --k 24", "multiples of 16"),
        ("--dtype fp8 --layout nn", "only in --layout nt"),
        ("--scales row", "need --dtype fp8"),
        ("--dtype fp8 --scales block --fast-accum", "rules out"),
        ("--experts 0", "--experts must be at least 1"),
        ("--m 0", "from 1 to"),
        ("--shapes 1x2", "--shapes takes MxNxK"),
        ("--k 1e3", "--k takes N"),
        ("--random 0", "--random must be from 1"),
        ("--random 1 --seed -1", "--seed cannot be negative"),
        ("--rounds 0", "rounds must be"),
        ("--trace no/folder/t", "there is no folder"),
        ("--json --dump-source", "stdout is kept for JSON"),
    ],
)
def test_bad_flags_fail_before_any_work(capsys, flags, words):
    assert main(["bench", "gemm", *flags.split()]) == 2
    assert words in capsys.readouterr().err


def test_the_export_benchmark_runs_both_exporters():
    done = python_without_gpu("-m", "bench.export", "--records", "3000", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["ratio"] == result["tvm_s"] / result["tirx_prof_s"]
    assert result["records"] >= 3000


def test_the_export_benchmark_measures_arrows_and_merges():
    from bench.export import measure_arrows, measure_merge

    result = measure_arrows(None, 7920, rounds=1)
    assert (result["records"], result["arrows"]) == (7920, 7920 // 3 - 132)
    assert measure_merge(20, rounds=1)["captures"] == 20


def test_the_report_benchmark_runs_each_command():
    from bench.report import COMMANDS, measure

    result = measure(1000)
    assert list(result) == list(COMMANDS)
    assert all(10 < it["peak_mb"] < 1000 for it in result.values())


@pytest.mark.compiler
def test_the_overhead_benchmarks_peer_is_tvms_own_profiler():
    import tirx_prof as tp
    from bench.overhead import TvmProfiler
    from tirx_prof.kernels import gemm

    built = tp.build(gemm.make_kernel(gemm.Config(), lambda: TvmProfiler(1000, 10)), gemm.ARCH)
    assert "tvm_builtin_timer_start_cuda" in built.cuda


@pytest.mark.compiler
def test_the_explicit_example_can_switch_its_probes_off():
    import tirx_prof as tp
    from examples import explicit

    on, off = (tp.build(explicit.make_kernel(enabled)).ptx for enabled in (True, False))
    assert ("%globaltimer" in on, "%globaltimer" in off) == (True, False)


@pytest.mark.compiler
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_each_example_builds(tmp_path, example):
    done = python_without_gpu(example, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "no GPU: built" in done.stdout


def test_the_suite_and_the_forms_become_problems():
    parser = argparse.ArgumentParser()
    gemm_workload.add_arguments(parser, forms=True)
    flags = "--suite --shapes 1k 8x8x8 --layout nn --bias --activation relu"
    problems = gemm_workload.problems(parser.parse_args(flags.split()))
    assert len(problems) == 13
    name = gemm_workload.workload(problems[11], {}, {}).name
    assert name == "3000x5000x2504 bfloat16 nn bias relu"
    assert list(gemm_workload.references(problems[0])) == ["cublas", "cublas fused"]


@pytest.mark.parametrize("flags", ["", "--dtype fp8", "--layout tn"])
def test_random_shapes_follow_their_seed(flags):
    parser = argparse.ArgumentParser()
    gemm_workload.add_arguments(parser, forms=True)

    def drawn(more):
        return gemm_workload.problems(parser.parse_args(f"{flags} {more}".split()))

    problems = drawn("--random 200")
    assert len(problems) == 200
    assert drawn("--random 20") == problems[:20]
    assert not set(drawn("--random 20 --seed 1")) & set(problems)


@pytest.mark.parametrize(("m", "bands"), [(16, []), (512, [1, 2]), (2048, [1, 2, 4, 32])])
def test_tuning_tries_each_order_of_the_first_config_once(m, bands):
    problem = Problem(m, 4096, 4096)
    space = tuning_space(problem, 132)
    first = choose_config(problem, 132)
    assert space[0] == first
    alike = [it for it in space[1:] if dataclasses.replace(it, band=first.band) == first]
    assert [it.band for it in alike] == bands
