import json
import shutil
import warnings

import pytest

import tirx_prof as tp
from tests.support.commands import ROOT, python

pytestmark = pytest.mark.gpu
RUN = ("-m", "tirx_prof.cli", "run", "-o", "out.tirxprof")
PROGRAMS = ROOT / "tests" / "session" / "programs.py"
ONLY_TORCH = """
import sys, torch
a, x = torch.randn(2, 2048, 2048, device="cuda", dtype=torch.bfloat16), torch.zeros(1 << 22).cuda()
for _ in range(200):
    x.add_(1)
for _ in range(50):
    (a[0] @ a[1])[0, 0].item()
assert bool((x == 200).all()) and "tvm" not in sys.modules
"""


def load(path):
    with warnings.catch_warnings(action="ignore"):  # some kernels last few ticks of the timer
        return tp.load(path)


@pytest.fixture
def run(tmp_path):
    def profile(*arguments, flags=(), code=0):
        done = python(*RUN, *flags, PROGRAMS, *arguments, cwd=tmp_path)
        print(done.stderr)
        assert done.returncode == code
        assert "tirx-prof failed" not in done.stderr or "fails" in arguments
        return done, load(tmp_path / "out.tirxprof")

    return profile


def rows(capture):
    table = capture.kernels()
    return {name: {key: table[key][at] for key in table} for at, name in enumerate(table["name"])}


def assert_is_examined(capture, name, line=None):
    (trace,) = (it for it in capture.recording.traces if it.launches[0].kernel == name)
    # Tests share the GPU, which counter tracks cannot.
    assert not [it for it in trace.examination.not_judged if "counter tracks" not in it]
    assert trace.launches[0].row is not None
    assert trace.counters[0]["smsp__inst_executed.sum"] > 0
    assert trace.samples[0].samples > 0
    assert len(trace.lanes)
    assert any((line or "") in it.frames[-1].text for it in trace.examination.accesses)


@pytest.mark.smoke
def test_kernels_that_update_their_input_run_once_and_keep_their_identity(run):
    done, capture = run("updates", code=7)
    assert done.stdout == "done\n"
    table, program = rows(capture), capture.recording.program
    assert [table[f"add_kernel #{n}"]["launches"] for n in (1, 2)] == [3, 1]
    assert table["memcpy DtoH"]["launches"] == 1
    assert len(table) == 4
    own = [program.kernels[it].by_tvm for it in program.launches.kernel]
    paths = [program.scope_path(it) for it in program.launches.scope[own]]
    assert paths == [("outer", "step")] * 3 + [("outer",)]
    first = capture.diagnose()[0]
    assert (first.kind, first.basis, first.kernel) == ("uncoalesced", "measured", "add_kernel #1")
    assert first.frames[-1].text.endswith("+= amount")


def test_a_kernel_of_a_graph_is_replayed_on_what_its_ancestors_left(run):
    _, capture = run("only_in_a_graph")
    assert rows(capture)["gather_kernel"]["launches"] == 4
    assert_is_examined(capture, "gather_kernel", "A[places[")


def test_dlight_a_loaded_module_the_time_evaluator_and_relax(run, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("exporting a module needs a host compiler")
    _, capture = run("other_routes", tmp_path)
    for name, line in (("scheduled", "_ptr["), ("saved", "+="), ("timed", "+="), ("softmax", "")):
        assert_is_examined(capture, f"{name}_kernel", line)
    assert rows(capture)["timed_kernel"]["launches"] == 6


def test_a_script_without_tvm_gets_its_table_and_can_name_a_librarys_kernel(tmp_path):
    (tmp_path / "job.py").write_text(ONLY_TORCH)
    flags = ("--kernel", "*Functor*_add*", "--kernel", "nvjet*", "--json")
    done = python(*RUN, *flags, "job.py", cwd=tmp_path)
    print(done.stderr, done.stdout)
    assert done.returncode == 0
    assert {200, 50} <= {it["launches"] for it in json.loads(done.stdout)["kernels"]}
    diagnosis = load(tmp_path / "out.tirxprof").diagnose()
    assert len(diagnosis.kernels) == 2
    assert all(it.verdict for it in diagnosis.kernels)
    assert any(it.frames[-1].text.endswith(".item()") for it in diagnosis.program)


def test_state_that_no_parameter_shows_is_restored_or_the_kernel_is_left_alone(run):
    done, capture = run("hidden_state")
    reasons = {name: it["not_examined"] for name, it in rows(capture).items()}
    assert done.stdout == "once\n"
    assert reasons["indirect_kernel"] is reasons["counted_kernel"] is None
    assert "printf" in reasons["prints_kernel"]
    assert "the host's memory" in reasons["to_host_kernel"]


def test_another_threads_launches_are_held(run):
    assert rows(run("two_threads")[1])["add_kernel"]["not_examined"] is None


@pytest.mark.parametrize(("how", "reason"), [("fails", "planted"), ("is_interrupted", "Ctrl-C")])
def test_a_failure_or_an_interrupt_restores_memory(run, how, reason):
    table = rows(run("goes_wrong", how)[1])
    assert all(reason in table[f"{it}_kernel"]["not_examined"] for it in ("add", "later"))


def test_an_interrupt_in_a_wait_still_reaches_the_script(run):
    assert run("is_interrupted_while_waiting")[0].stdout == "interrupted\n"


@pytest.mark.alone
def test_a_snapshot_that_does_not_fit_leaves_the_table(run):
    assert "does not fit" in rows(run("nearly_full")[1])["add_kernel"]["not_examined"]


@pytest.mark.alone
def test_without_the_counters_the_rest_is_still_collected(run):
    with tp.CounterSession(), warnings.catch_warnings(action="ignore"):
        import torch

        torch.zeros(1, device="cuda")
        _, capture = run("updates", flags=("--max-kernels", "1"), code=7)
    (kernel,) = capture.diagnose().kernels
    assert any(it.startswith("counters: ") for it in kernel.not_judged)
    assert kernel.findings[0].kind == "uncoalesced"
    assert "--max-kernels" in rows(capture)["add_kernel #2"]["not_examined"]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_kernels_that_talk_to_another_rank_are_not_replayed(tmp_path, backend):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    flags = ("--kernel", "*_kernel", "--kernel", "nccl*") * (backend == "nccl")
    done = python(
        *(*torchrun, "--nproc-per-node", "2", *RUN, *flags, PROGRAMS, "two_ranks", backend),
        cwd=tmp_path,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    print(done.stderr)
    assert done.returncode == 0
    for rank in (0, 1):
        table = rows(load(tmp_path / f"out.rank{rank}.tirxprof"))
        assert table["add_kernel"]["not_examined"] is None
        talking = [it for name, it in table.items() if name.startswith(("nccl", "to_", "exp"))]
        assert len(talking) == (1 if backend == "nccl" else 2)
        assert all("--force-replay" in it["not_examined"] for it in talking)


def test_no_replay_only_records(run):
    _, capture = run("updates", flags=("--no-replay",), code=7)
    assert not capture.recording.traces
    assert rows(capture)["add_kernel #1"]["not_examined"] == "replay is switched off"


def test_the_scripts_own_profilers_work(run):
    _, capture = run("own_profilers")
    assert rows(capture)["add_kernel"]["launches"] == 1
    assert sum("are not recorded" in it for it in capture.warnings) == 2


def test_sessions_in_code_find_a_kernel_that_was_built_before(tmp_path):
    done = python(PROGRAMS, "sessions_in_code", cwd=tmp_path)
    print(done.stderr)
    assert done.returncode == 0
    for number in (1, 2):
        capture = load(tmp_path / f"session{number}.tirxprof")
        assert list(capture.kernels()["launches"]) == [2]
        assert_is_examined(capture, "early_kernel", "+= 1")


def test_a_script_that_is_killed_leaves_what_it_had(run):
    _, capture = run("is_killed", code=-9)
    assert 1000 in capture.kernels()["launches"]
    assert not capture.recording.program.processes[0].is_complete


def test_cuda_is_as_uninitialised_as_without_us(tmp_path):
    outputs = [
        python(*first, PROGRAMS, "has_not_initialised_cuda", cwd=tmp_path) for first in ((), RUN)
    ]
    assert outputs[0].stdout == outputs[1].stdout != ""
