import warnings

import pytest
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.codegen.resources import parse_ptxas_log

pytestmark = pytest.mark.compiler


def looks_up(constant):
    @T.prim_func
    def table(A: T.Buffer((32, 64), "float32"), at: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        lane = T.thread_id([32])
        own = T.alloc_local((64,), "float32")
        for i in T.unroll(64):
            own[i] = A[lane, i] * 2
        for i in T.serial(at[0]):
            own[7 if constant else at[i]] += 1
        for i in T.unroll(64):
            A[lane, i] = own[i]

    return table


def test_a_local_array_is_warned_of_once():
    assert tp.build(looks_up(constant=True)).resources.warnings == []
    with pytest.warns(tp.CompileWarning, match=r"\d+ bytes a thread in local memory") as caught:
        profiled = tp.profile(looks_up(constant=False), auto=True)
    assert sum("local memory" in str(it.message) for it in caught) == 1
    assert "LDL" in profiled.plain.sass


def test_spills_of_the_probes_are_not_blamed_on_the_kernel():
    @T.prim_func
    def crowded(A: T.Buffer((1024, 64), "float32"), steps: T.int32):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        T.cta_id([1])
        thread = T.thread_id([1024])
        prof = tp.CudaProfiler()
        own = T.alloc_local((58,), "float32")
        for i in T.unroll(58):
            own[i] = A[thread, i]
        for _ in T.serial(steps, unroll=False):
            with prof.region("outer"), prof.region("inner"):
                for i in T.unroll(58):
                    own[i] = own[i] * own[(i + 1) % 58]
        for i in T.unroll(58):
            A[thread, i] = own[i]

    with warnings.catch_warnings(record=True, action="always") as caught:
        profiled = tp.profile(crowded, "summary")
    (message,) = (str(it.message) for it in caught)
    assert "instrumentation makes ptxas spill" in message
    assert "kernel itself spills 0" in message
    assert "smaller tiles" not in profiled.artifact.report()


@pytest.mark.parametrize("words", ["in function", "in the function", "for the function"])
def test_a_note_goes_to_the_kernel_that_it_names(words):
    log = f"Potential Performance Loss: wgmma are serialized due to registers {words} 'b'\n"
    found = parse_ptxas_log(
        log + "Compiling entry function 'a' Compiling entry function 'b'", "sm_90a"
    )
    assert not found["a"].performance_notes
    assert found["b"].performance_notes[0].endswith("due to registers")
