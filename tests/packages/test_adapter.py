"""What the adapters serve. test_packages.py runs this file again, with TIRX_PACKAGE=tvm_tirx."""

import pickle

import pytest

import tirx_prof as tp
from tests.packages import subjects
from tests.support.commands import python
from tirx_prof.capture.places import WAITS
from tirx_prof.cli import main
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.session.builds import Builds

pytestmark = pytest.mark.compiler
only_new = pytest.mark.skipif(not subjects.IS_NEW, reason="for tvm_tirx")
STORE = "B[block % 8 * 256 + thread, block // 8] = "
PROGRAM = """
import torch
from tests.packages import subjects as s
transpose, handover = s.plain_compile(s.transpose()), s.plain_compile(s.handover())
a, b = torch.randn(2, s.SIZE, s.SIZE, device="cuda")
rows, sums = torch.ones(s.STEPS, 32, device="cuda"), torch.zeros(s.BLOCKS, 32, device="cuda")
transpose(a, b, s.SIZE)
handover(rows, sums)
print(torch.equal(a.T, b), sums.mean().item())
"""


def auto(kernel, mode="trace", **options):
    return tp.profile(kernel, mode, auto=True, arch="sm_90a", **options)


def test_a_build_has_dumps_a_report_python_lines_and_the_cache(tmp_path):
    built = tp.build(subjects.handover(), "sm_90a", dump_ptx=tmp_path / "a.ptx")
    assert (tmp_path / "a.ptx").read_text() == built.ptx
    resources = built.resources["handover_kernel"]
    assert (resources.threads, resources.dynamic_shared_bytes) == (256, 128)
    lines = {n: line for n, line in enumerate(built.cuda.split("\n"), 1) if n in built.origins}
    waits = [built.origins[n].frames for n, line in lines.items() if "mbarrier_wait(" in line]
    assert [[frame.text for frame in frames] for frames in waits] == [
        [f"wait(barriers.ptr_to({which})", "T.cuda.mbarrier_wait(barrier, step % 2)"]
        for which in ("[1]), step + 1", "[0]), step")
    ]
    with tp.NvccCallback() as callback:
        subjects.plain_compile(subjects.handover())
    assert [(it.cached, it.cubin) for it in callback.compilations] == [(True, built.cubin)]


def test_markers_compile_to_nothing_under_a_plain_compile():
    with tp.NvccCallback() as callback:
        subjects.plain_compile(subjects.marked())
    unmarked = tp.build(subjects.marked(enabled=False), "sm_90a")
    assert kernel_code(callback.compilations[0].cubin) == kernel_code(unmarked.cubin)
    assert tp.profile(subjects.marked(), arch="sm_90a").regions == ["step"]
    assert "globaltimer" in tp.build(subjects.explicit(), "sm_90a").ptx


def test_a_misused_marker_is_named_by_its_line():
    with pytest.raises(tp.MarkerError, match=r"subjects\.py:\d+: a name is a non-empty string"):
        subjects.misused()


@pytest.mark.parametrize(("mode", "hang_timeout"), [("trace", None), ("summary", 1)])
def test_automatic_regions_and_the_threads_that_record_them(mode, hang_timeout):
    profiled = auto(subjects.handover(), mode, hang_timeout=hang_timeout)
    waits = [(it.kind, it.frames[0].text[:25]) for it in profiled.places if it.kind in WAITS]
    assert waits == [
        ("barrier", "T.cuda.cta_sync()"),
        ("mbarrier", "wait(barriers.ptr_to([1])"),
        ("mbarrier", "wait(barriers.ptr_to([0])"),
    ]
    (plan,) = profiled._probed.instrumented.kernels
    assert [(lane.thread, lane.work) for lane in plan.lanes] == [(0, ("stores",)), (128, ())]
    shared_bytes = profiled.artifact.resources[plan.name].dynamic_shared_bytes
    assert shared_bytes == plan.encoding.shared_end_bytes > 128


def test_check_finds_the_line_and_takes_sizes():
    (finding,) = tp.check(subjects.transpose(), "sm_90a", sizes={"n": subjects.SIZE})
    assert (finding.kind, finding.frames[-1].text[: len(STORE)]) == ("uncoalesced", STORE)
    with pytest.raises(tp.Error, match="there are: n"):
        tp.check(subjects.transpose(), "sm_90a", sizes={"m": 1})


def test_a_session_sees_the_programs_own_builds():
    builds = Builds()
    with builds.recording(), tp.NvccCallback():
        subjects.plain_compile(subjects.bound_axes())
    (build,) = builds.seen
    shape = build.shape("bound_kernel")
    assert (shape.grid, shape.block) == ((2, 1, 1), (64, 1, 1))
    assert "T.cuda.cta_sync()" in {it.frames[-1].text for it in build.origins.values()}


def test_probes_get_shared_memory_beside_that_of_a_kernel_with_thread_axes():
    profiled = auto(subjects.bound_axes())
    plain, probed = (it.resources["bound_kernel"] for it in (profiled.plain, profiled.artifact))
    assert probed.dynamic_shared_bytes > plain.dynamic_shared_bytes == 256
    assert profiled.artifact.cuda.count("extern __shared__ __align__(64)") == 1


@only_new
def test_a_backend_config_reaches_the_compiler():
    config = {"cuda": {"nvrtc": ["-DOWN=1"], "ptxas": ["-O2"], "arch": "sm_100a"}}
    built = tp.build(subjects.transpose(backend_config=config), "sm_90a")
    assert built.arch == "sm_100a"
    assert "-DOWN=1" in built.flags
    assert "--use_fast_math" not in built.flags
    assert built.ptxas_flags[-2:] == ("--register-usage-level=5", "-O2")
    assert built.cuda_lines("transpose_kernel")  # a rebuild has the same instructions


@only_new
def test_tile_instructions_and_iket_ranges_become_regions():
    profiled = auto(subjects.tiles_and_ranges())
    assert [it.kind for it in profiled.places] == ["iket", "tile"]
    (plan,) = profiled._probed.instrumented.kernels
    assert [(lane.thread, lane.work) for lane in plan.lanes] == [(64, ("stores",))]


@only_new
def test_doctor_names_the_package_and_what_was_tested(capsys):
    main(["doctor", "--package", "tvm_tirx"])
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert lines["TVM"].split()[1:3] == ["ok", "tvm_tirx"]
    assert "tested with apache-tvm-tirx 0.1.0a4" in lines["TVM"]
    assert "built a kernel with probes" in lines["compiler"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_automatic_regions_on_the_gpu(torch, mode):
    rows, sums = torch.ones(16, 32, device="cuda"), torch.zeros(4, 32, device="cuda")
    profiled = auto(subjects.handover(), mode)
    summary = profiled(rows, sums).summary()
    assert (sums == subjects.STEPS).all()
    full = next(it.region for it in profiled.places if "[0]), step)" in it.frames[0].text)
    (row,) = (it for it in summary.rows if it.region == full)
    assert row.count == subjects.BLOCKS * subjects.STEPS
    assert row.total_ns / row.count > 300  # the other warp sleeps before each row


@pytest.mark.gpu
def test_thread_axes_and_a_library_on_the_gpu(torch):
    rows = torch.arange(128.0, device="cuda").view(2, 64)
    assert len(auto(subjects.bound_axes())(rows).events()["region"]) == 2
    assert rows[1, 0] == 127
    pickle.loads(pickle.dumps(tp.build(subjects.bound_axes())))(rows)
    assert rows[1, 0] == 64


@pytest.mark.gpu
@pytest.mark.smoke
def test_both_forms_of_the_profiler_on_the_gpu(torch):
    counts = torch.zeros(128, dtype=torch.int32, device="cuda")
    assert tp.profile(subjects.marked())(counts).events()["value"].tolist() == [0, 1, 2]
    assert (counts == 3).all()
    records = torch.zeros(64, dtype=torch.int64, device="cuda").view(torch.uint64)
    kernel = subjects.plain_compile(subjects.explicit())
    kernel(records, 0)
    assert not records.view(torch.int64).any()
    kernel(records, 1)
    assert tp.Capture.from_buffer(records, subjects.Event).summary().row("Work").count == 5


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.filterwarnings("ignore::tirx_prof.DataWarning")
def test_run_gives_lines_probes_and_a_measured_gain(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = python("-m", "tirx_prof.cli", "run", "-o", "a.tirxprof", "program.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True 16.0\n"), done.stderr
    capture = tp.load(tmp_path / "a.tirxprof")
    (finding,) = (it for it in capture.diagnose() if it.kind == "uncoalesced")
    assert finding.frames[-1].text.startswith(STORE)
    assert finding.basis == "measured"
    assert any("mbarrier_wait" in it for trace in capture.recording.traces for it in trace.regions)
