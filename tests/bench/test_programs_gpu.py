import json
import shutil

import pytest

import tirx_prof as tp
from tests.support.commands import ROOT, python
from tests.support.perfetto_packets import read_slices
from tirx_prof.kernels import gemm

pytestmark = pytest.mark.gpu


@pytest.mark.smoke
def test_the_main_job(tmp_path):
    flags = "--dump-ptx out.ptx --trace gemm.pftrace --json --shapes 2048 --rounds 2 --csv out.csv"
    done = python("-m", "bench.gemm", *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (workload,) = json.loads(done.stdout)["workloads"]
    assert list(workload["impls"]) == list(workload["largest_error"]) == ["tirx", "cublas"]
    assert "speed against cublas" in done.stderr
    built = gemm.build_kernel(gemm.choose_config(gemm.Problem(2048, 2048, 2048)))
    assert (tmp_path / "out.ptx").read_text() == built.ptx
    assert sum(s.name == "mma" for s in read_slices(tmp_path / "gemm.pftrace")) == 128 * 2 * 32


@pytest.mark.parametrize(
    ("name", "trace"), [("managed", "row_sums"), ("explicit", "square"), ("hopper_gemm",) * 2]
)
def test_the_examples_run(tmp_path, name, trace):
    done = python(ROOT / "examples" / f"{name}.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(read_slices(tmp_path / f"{trace}.pftrace")) >= 16


def test_a_kernel_for_another_gpu_is_refused():
    from tests.support import subjects

    with pytest.raises(tp.DeviceError, match=r"needs sm_100a, but GPU 0 .* is sm_90"):
        tp.build(subjects.scale(), "sm_100a")(None, None)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("subject", ["probes", "products", "attention"])
def test_the_sanitizer_is_clean(tool, subject):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    # cuda-bindings asks the driver for functions that it may not have.
    sanitizer += ["--report-api-errors", "no"]
    ours = "gemm|counter|instants|prefill|decode|merge|list_pages|row_terms|key_gradients"
    sanitizer += ["--kernel-name", f"regex=^({ours}|query_gradients)_kernel"]
    done = python(
        "-m",
        "tests.support.sanitized",
        subject,
        prefix=sanitizer,
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "all ran" in done.stdout


@pytest.mark.alone
def test_counters_and_stalls_stand_beside_the_reference(tmp_path):
    flags = "--shapes 2048 --rounds 2 --counters tensor --stalls --json --capture c.tirxprof"
    done = python("-m", "bench.gemm", *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (workload,) = json.loads(done.stdout)["workloads"]
    for name in ("tirx", "cublas"):
        roofline = workload["readings"]["roofline"][name]
        assert roofline["bound"] == "compute"
        assert roofline["tflop_per_s"] == workload["flops"] / workload["impls"][name] / 1e6
        assert workload["readings"]["stalls"][name]
    for shown in ("tirx: gemm_kernel", "cublas: ", "of roof", "wgmma_wait(pending=1)", "SASS"):
        assert shown in done.stderr
    capture = tp.load(tmp_path / "c.tirxprof")
    assert capture.counters[0].name == capture.samples[0].name == "gemm_kernel"


def test_the_model_can_be_fitted_to_this_card(tmp_path):
    program = ("-m", "bench.calibrate")
    done = python(*program, "time", "t.json", "--shapes", "256", "--configs", "2", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    done = python(*program, "fit", "t.json", cwd=tmp_path)
    assert "launch_us: float = " in done.stdout, done.stderr
    assert done.stdout.endswith("on 1 problems\n")
