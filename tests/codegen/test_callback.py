import traceback

import pytest
import tvm_ffi
from tvm.script import tirx as T

import tirx_prof as tp
from tests.support import subjects
from tests.support.forked import python_without_gpu

pytestmark = pytest.mark.compiler
COMPILE, POSTPROCESS = "tvm_callback_cuda_compile", "tvm_callback_cuda_postproc"


def broken():
    @T.prim_func
    def broken(A: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        A[0] = T.cuda.func_call(
            "f", source_code="__device__ int f() { return oops; }", return_type="int32"
        )

    return broken


def test_around_a_users_compile_and_restored_afterwards(tmp_path):
    theirs = tvm_ffi.get_global_func(COMPILE)
    tvm_ffi.register_global_func(POSTPROCESS, lambda code, _: code + "// mine\n")
    try:
        with tp.NvccCallback(
            dump_ptx=tmp_path / "k.ptx", dump_source=tmp_path / "k.cu"
        ) as callback:
            subjects.plain_compile(subjects.scale(), "sm_80")
            binary = tvm_ffi.get_global_func(COMPILE)(callback.compilations[0].cuda)
        assert tvm_ffi.get_global_func(POSTPROCESS)("", None) == "// mine\n"
    finally:
        tvm_ffi.remove_global_func(POSTPROCESS)
    assert tvm_ffi.get_global_func(COMPILE).same_as(theirs)
    assert bytes(binary) == callback.compilations[1].cubin
    assert ".target sm_80" in (tmp_path / "k.ptx").read_text()
    assert (tmp_path / "k.cu").read_text().endswith("// mine\n")


def test_several_kernels_keep_their_own_dumps(tmp_path):
    with tp.NvccCallback(dump_ptx=tmp_path / "k.ptx", dump_sass=tmp_path / "k.sass"):
        built = [tp.build(kernel()) for kernel in (subjects.scale, subjects.jumps, subjects.scale)]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "k.ptx": built[0].ptx,
        "k.sass": built[0].sass,
        "k.2.jumps_kernel.ptx": built[1].ptx,
        "k.2.jumps_kernel.sass": built[1].sass,
    }


def test_an_error_is_ours_short_and_leaves_tvm_as_it_was():
    theirs = tvm_ffi.get_global_func(COMPILE)
    with pytest.raises(tp.CompileError, match=r"oops.* is undefined\n.*return oops") as caught:
        tp.build(broken())
    assert len(traceback.format_exception(caught.value)) < 8
    with pytest.raises(tp.CompileError, match="oops"), tp.NvccCallback():
        subjects.plain_compile(broken())
    assert tvm_ffi.get_global_func(COMPILE).same_as(theirs)
    assert tvm_ffi.get_global_func(POSTPROCESS, allow_missing=True) is None


@pytest.mark.filterwarnings("ignore:.*test_callback.py:tirx_prof.CompileWarning")  # its mistakes
def test_serialised_wgmma_is_a_plain_warning():
    from tirx_prof.kernels.hopper import Accumulator, SharedTiles, wgmma_batch, wgmma_wait

    @T.prim_func
    def hasty(C: T.Buffer((128,), "float32"), steps: T.int32):
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([128])
        pool = T.SMEMPool()
        tiles = SharedTiles(pool, 1, 64, 64, "float16")
        pool.commit()
        acc = Accumulator(64)
        for step in T.serial(steps, unroll=False):
            with wgmma_batch():
                acc.multiply(tiles, 0, tiles, 0, accumulate=step > 0)
            wgmma_wait(pending=1)
            acc.registers[0] = acc.registers[0] * 2  # while the product still runs
        wgmma_wait()
        C[thread] = acc.registers[0]

    with pytest.warns(tp.CompileWarning, match=r"hasty_kernel: ptxas serialised wgmma.* due to"):
        assert tp.build(hasty, "sm_90a").resources.dynamic_shared_bytes == 8192


def test_what_is_no_kernel():
    @T.prim_func
    def on_the_host(count: T.int32):
        T.evaluate(count)

    with pytest.raises(tp.Error, match=r"expected a @T\.prim_func"):
        tp.build(lambda: None)
    with pytest.raises(tp.CompileError, match="device_entry"):
        tp.build(on_the_host)


def test_setup_dumps_what_a_script_compiles(tmp_path):
    script = (
        "from tirx_prof.bench import setup; from tests.support.subjects import *\n"
        "print(setup().dump_ptx); plain_compile(scale())"
    )
    done = python_without_gpu(
        "-c", script, "--size", "3", "--dump-ptx", "k.ptx", "--dump-source", cwd=tmp_path
    )
    assert done.stdout.startswith("k.ptx\n"), done.stderr
    assert "__global__" in done.stdout
    assert ".entry scale_kernel" in (tmp_path / "k.ptx").read_text()
