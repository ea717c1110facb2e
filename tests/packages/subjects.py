"""Kernels that parse in either TVM package: the one that TIRX_PACKAGE names, by default tvm."""

import importlib
import os
from enum import Enum

from tirx_prof import CudaProfiler

PACKAGE = os.environ.get("TIRX_PACKAGE", "tvm")
IS_NEW = PACKAGE == "tvm_tirx"
tvm = importlib.import_module(PACKAGE)
T = importlib.import_module(f"{PACKAGE}.script.tirx")
Tensor = T.Tensor if IS_NEW else T.Buffer
if not IS_NEW:
    T.function = T.prim_func  # the new parser accepts no other spelling of its decorator
SIZE, STEPS, BLOCKS = 2048, 16, 4


class Event(Enum):
    Work = 1


def launch(blocks, threads, **options):
    if IS_NEW:
        return T.device_entry(launch=T.cuda.LaunchConfig(grid=blocks, block=threads), **options)
    return T.device_entry()


def ids(blocks, threads):
    if IS_NEW:
        return T.cuda.block_idx("x"), T.cuda.thread_idx("x")
    return T.cta_id([blocks]), T.thread_id([threads])


def dynamic_shared(words):
    pool = importlib.import_module(f"{PACKAGE}.backend.cuda.lang").SMEMPool()
    buffer = pool.alloc((words,), "float32")
    pool.commit()
    return buffer


def own_dynamic_shared(words):
    """In tvm_tirx a kernel without a LaunchConfig has no pool, and gets what it allocates."""
    if IS_NEW:
        return T.alloc_tensor(ty_args=[Tensor((words,), "float32", scope="shared.dyn")]).value
    return dynamic_shared(words)


def plain_compile(kernel):
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    if IS_NEW:
        return tvm.tirx.compile(kernel, target)
    return tvm.compile(kernel, target, tir_pipeline="tirx")


def transpose(**options):
    """Its store is not coalesced. It takes any number of rows up to SIZE."""

    @T.function
    def transpose(
        A: Tensor((SIZE, SIZE), "float32"), B: Tensor((SIZE, SIZE), "float32"), n: T.int32
    ):
        launch(n * 8, 256, **options)
        block, thread = ids(n * 8, 256)
        T.cuda.cta_sync()
        B[block % 8 * 256 + thread, block // 8] = A[block // 8, block % 8 * 256 + thread]

    return transpose


@T.inline
def wait(barrier, step):
    T.cuda.mbarrier_wait(barrier, step % 2)


def handover(arrivals=32):
    """Warp 4 hands rows to warp 0 through shared memory, and warp 0 adds them up."""

    @T.function
    def handover(A: Tensor((STEPS, 32), "float32"), B: Tensor((BLOCKS, 32), "float32")):
        launch(BLOCKS, 256)
        block, thread = ids(BLOCKS, 256)
        row = dynamic_shared(32)
        barriers = T.alloc_shared((2,), "uint64")
        total = T.alloc_local((1,), "float32")
        if thread == 0:
            T.ptx.mbarrier.init.shared.b64(barriers.ptr_to([0]), arrivals)
            T.ptx.mbarrier.init.shared.b64(barriers.ptr_to([1]), 32)
        T.cuda.cta_sync()
        if thread // 32 == 4:
            for step in range(STEPS):
                wait(barriers.ptr_to([1]), step + 1)
                T.cuda.nano_sleep(1000)
                row[thread % 32] = A[step, thread % 32]
                T.ptx.mbarrier.arrive.shared.b64(barriers.ptr_to([0]))
        elif thread < 32:
            total[0] = T.float32(0)
            for step in range(STEPS):
                wait(barriers.ptr_to([0]), step)
                total[0] = total[0] + row[thread]
                T.ptx.mbarrier.arrive.shared.b64(barriers.ptr_to([1]))
            B[block, thread] = total[0]

    return handover


def marked(enabled=True):
    """Each thread counts its steps, and leaves the loop in the third."""

    @T.function
    def marked(counts: Tensor((128,), "int32")):
        launch(1, 128)
        _, thread = ids(1, 128)
        prof = CudaProfiler(profiler_enabled=enabled)
        for step in range(STEPS):
            with prof.region("step", value=step):
                counts[thread] = counts[thread] + 1
                if counts[thread] == 3:
                    break

    return marked


def explicit():
    @T.function
    def explicit(records: Tensor((64,), "uint64"), is_on: T.int32):
        launch(1, 128)
        _, thread = ids(1, 128)
        prof = CudaProfiler(records, 1, 1, thread == 0, is_on != 0)
        prof.init(0)
        for _step in range(5):
            with prof.region(Event.Work):
                T.cuda.nano_sleep(1000)
        prof.finalize()

    return explicit


def bound_axes():
    """Its launch is declared by thread axes."""

    @T.function
    def bound(A: Tensor((2, 64), "float32")):
        T.device_entry()
        block = T.launch_thread("blockIdx.x", 2)
        thread = T.launch_thread("threadIdx.x", 64)
        row = own_dynamic_shared(64)
        row[thread] = A[block, thread]
        T.cuda.cta_sync()
        A[block, thread] = row[63 - thread]

    return bound


def misused():
    @T.function
    def misused():
        launch(1, 32)
        CudaProfiler().start(3)

    return misused


def tiles_and_ranges():
    """For tvm_tirx only: in a block of 32 x 4, the third row runs a tile instruction."""

    @T.function
    def tiles(A: Tensor((8,), "float32", layout="default")):
        launch(1, (32, 4))
        value = T.alloc_local((1,), "float32", layout="default")
        token: T.uint32 = T.cuda.iket.range_start("all")
        if T.cuda.thread_idx("y") == 2:
            T.cuda.tile.apply("st.global.f32", A[0:1], value[0:1])
        T.cuda.iket.range_end(token)

    return tiles
