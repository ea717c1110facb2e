import ctypes
import dataclasses
import threading

import numpy as np
import pytest
import tvm

import tirx_prof as tp
from tests.support import foreign, subjects
from tirx_prof.capture.examination import Shape
from tirx_prof.capture.instructions import Instruction, KernelSamples
from tirx_prof.capture.program import Process
from tirx_prof.codegen.cubin import Sass, kernel_code
from tirx_prof.cupti.columns import Calls, Marks, Subject, Work
from tirx_prof.probes.options import ProbeOptions
from tirx_prof.session import reach, safety
from tirx_prof.session.assembly import assemble
from tirx_prof.session.builds import Builds, signatures_in
from tirx_prof.session.gate import Gate
from tirx_prof.session.interrupts import passing_on_exceptions
from tirx_prof.session.journal import Journal, SeenKernel
from tirx_prof.session.load_waits import find_load_waits
from tirx_prof.session.probing import ProbedKernel
from tirx_prof.session.recorder import Recorder
from tirx_prof.session.scopes import find_scopes
from tirx_prof.session.selection import Selection
from tirx_prof.session.workbench import tools_for
from tirx_prof.support.frames import Frame


def test_the_package_is_the_function_and_checks_its_arguments():
    import tirx_prof.session.api

    assert isinstance(tp.session(kernels="gemm*"), tirx_prof.session.api.Session)
    with pytest.raises(tp.Error, match="numbers from 1"):
        tp.session(launches=0)
    with pytest.raises(tp.Error, match="after its block has ended"):
        _ = tp.session().capture


def test_launches_and_kernels_are_chosen():
    chosen = Selection(kernels=("scale", "nvjet*"), launches=(range(2, 4),))
    assert chosen.patterns_for(["scale_kernel"]) == {"scale"}
    assert not chosen.patterns_for(["rescale_kernel"])
    assert [chosen.takes_launch_after(number) for number in (0, 2, 3)] == [True, True, False]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3), tp.HangError("hung", [1])])
def test_what_leaves_a_callback_is_raised_after_the_call(error):
    def callback():
        raise error

    def call_and_go_on():
        ctypes.CFUNCTYPE(None)(callback)()
        for _ in range(3):
            pass

    with passing_on_exceptions(callback), pytest.raises(type(error)) as raised:
        call_and_go_on()
    assert (raised.value.args, vars(raised.value)) == (error.args, vars(error))


def test_a_closed_gate_holds_other_threads_only():
    gate = Gate()
    other = threading.Thread(target=lambda: gate.enter(threading.get_ident()))
    with gate.closed():
        gate.enter(threading.get_ident())
        other.start()
        other.join(0.05)
        assert other.is_alive()
        assert gate.inside == {threading.get_ident()}
    other.join()
    assert len(gate.inside) == 2


def test_a_launch_gets_the_innermost_range_of_its_own_thread():
    # Range 3 is begun in thread 7 and never ended; range 4 is thread 8's.
    rows = [(1, 0, 7, 10), (2, 1, 7, 20), (2, -1, 7, 30), (4, 1, 8, 15), (4, -1, 8, 50)]
    marks = Marks(*np.array([*rows, (1, -1, 7, 40), (3, 0, 7, 60)]).T)
    calls = Calls(*np.array([(1, 7, 5), (2, 7, 25), (3, 7, 35), (4, 8, 25), (5, 7, 70)]).T)
    scopes, around = find_scopes(marks, calls, np.array([5, 4, 3, 2, 1, 9]), 99)
    assert (scopes.parent.tolist(), scopes.end_ns.tolist()) == ([-1, -1, 0, -1], [40, 50, 30, 99])
    assert around.tolist() == [3, 1, 0, 2, -1, -1]


def test_gaps_go_to_the_line_that_waited_and_unseen_kernels_get_a_reason():
    recorder, journal, steps = Recorder(), Journal(), np.arange(20)
    decoder = recorder.decoder
    decoder.subjects = {Subject("kernel", "k", 8, 0, 1): 0, Subject("kernel", "other", 8, 0, 2): 1}
    decoder.shapes, decoder.streams = {Shape((1, 1, 1), (32, 1, 1)): 0}, {(0, 7): 0}
    starts_ns = 1000 + 30_000 * steps
    columns = {"start_ns": starts_ns, "end_ns": starts_ns + 5000, "subject": steps == 0}
    recorder.work.append(Work.of(20, correlation=2 * steps, **columns))
    journal.kernels.append(SeenKernel("k", "k", 8, by_tvm=True, correlations=[2], reason="busy"))
    journal.waits["cuStreamSynchronize", __file__, 1] = (2 * steps + 1).tolist()
    process = Process("job.py", None, 0)
    recording = assemble(recorder, journal, process, lambda it: it.reason if it else "unseen")
    assert [(it.by_tvm, it.not_examined) for it in recording.program.kernels] == [
        (False, "unseen"),
        (True, "busy"),
    ]
    (finding,) = tp.Capture(recording).diagnose()
    assert (finding.kind, finding.gain_ns) == ("launch-bound", 18 * 25_000)
    assert finding.frames[-1].text == "import ctypes"


def test_a_subject_that_outlives_its_module_goes_to_the_kernel_launched_under_it():
    recorder, journal, steps = Recorder(), Journal(), np.arange(5)
    recorder.decoder.subjects[Subject("kernel", "unloaded", 16)] = 0
    recorder.decoder.shapes[Shape()] = recorder.decoder.streams[0, 7] = 0
    recorder.work.append(Work.of(5, correlation=steps, start_ns=steps + 1, end_ns=steps + 2))
    for name, first in (("unloaded", 0), ("loaded", 3)):
        journal.kernels.append(SeenKernel(name, name, 8, by_tvm=True, correlations=[first]))
    program = assemble(recorder, journal, Process("job.py", None, 0), str).program
    names = [program.kernels[it].name for it in program.launches.kernel]
    assert names == ["unloaded"] * 3 + ["loaded"] * 2


def test_a_pointer_is_looked_for_only_in_mapped_memory_that_is_not_known_yet():
    held = np.zeros(1 << 20)
    inside = held.ctypes.data + 4096
    for known, is_searched in (([], True), ([range(inside, inside + 512)], False)):
        bounds = reach._bounds(known)
        assert bounds == sorted(bounds)
        assert np.searchsorted(bounds, inside, side="right") % 2 == is_searched


def test_a_wait_is_blamed_on_its_load():
    texts = ["LDG.E R4, desc[UR4][R2.64]", "LDG.E.64 R6, desc[UR4][R8.64]", "FADD R0, R4, R4"]
    texts += ["FADD R0, R7, R0", "@P0 LDG.E.U16 R9, desc[UR4][R0.64]", "STG.E desc[UR4][R2.64], R9"]
    frames = {at: (Frame("k.py", at, ""),) for at in range(len(texts))}
    stalls = {2: 50, 3: 20, 5: 30}
    sampled = tuple(Instruction(at, {"long_scoreboard": n}, {}) for at, n in stalls.items())
    listing = dict(enumerate(map(Sass, texts)))
    found = find_load_waits(listing, KernelSamples("k", sampled), frames)
    assert [(it.frames[0].line, it.share, it.loads, it.size_bytes) for it in found] == [
        (0, 0.5, 2, 12),
        (4, 0.3, 1, 2),
        (1, 0.2, 2, 12),
    ]


@pytest.mark.compiler
def test_our_own_kernels_build_and_are_safe_to_replay():
    cubin = tools_for("sm_90a")
    assert {"tirx_prof_read", "tirx_prof_find_pointers"} <= kernel_code(cubin).keys()
    safety.check_module(cubin, force=False)


def test_what_nvrtc_keeps_of_cudas_libraries_is_no_variable_of_the_kernel():
    internal = "_ZN34_INTERNAL_00000000_4_k_cu_7cb4ec87"
    assert safety._CONSTANT.match(f"{internal}4cuda3ptx3__411sem_acq_relE")
    assert safety._CONSTANT.match("_ZN18cooperative_groups4__v112thread_group12thread_scopeE")
    assert not safety._CONSTANT.match(f"{internal}7counterE")


@pytest.mark.compiler
def test_a_module_that_prints_is_not_replayed():
    from tirx_prof.codegen.compiler import compile_cuda

    cubin = compile_cuda('__global__ void k() { printf("x"); }', "sm_90a").cubin
    with pytest.raises(reach.NotReplayableError, match="printf"):
        safety.check_module(cubin, force=False)
    safety.check_module(cubin, force=True)


@pytest.mark.compiler
@pytest.mark.parametrize("pipeline", ["tirx", "default"])
def test_a_build_of_any_pipeline_gets_lines_and_probes_with_the_same_parameters(pipeline):
    builds, target = Builds(), tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    original = tvm.tirx.build
    with builds.recording():
        tvm.compile(foreign.thread_axes("launched"), target=target, tir_pipeline=pipeline)
    assert tvm.tirx.build is original
    (build,) = builds.seen
    code, shape = build.code("launched_kernel"), build.shape("launched_kernel")
    assert any(it[-1].file.endswith("foreign.py") for it in code.frames.values())
    plain = dataclasses.replace(
        code.lined.resources[code.name], threads=shape.threads, dynamic_shared_bytes=0
    )
    probed = ProbedKernel(build, plain, ProbeOptions(auto=True)).compilation
    assert signatures_in(probed.cuda) == build.signatures
    assert ".const .align 8 .b8 tirx_prof_launch[64]" in probed.ptx


@pytest.mark.compiler
def test_a_kernel_that_was_built_unseen_is_found_by_its_code():
    older, artifact = tp.build(subjects.scale(marked=False)), tp.build(subjects.scale())
    code = kernel_code(artifact.cubin)["scale_kernel"]
    assert code in older.cubin  # of two such builds, the newer counts
    build = Builds().find("scale_kernel", code, "sm_90a")
    assert ("scale",) in {it.regions for it in build.origins.values()}
