"""Kernels whose roles and waits hide in their control flow."""

import tvm
from tvm.backend.cuda.lang import Pipeline
from tvm.script import tirx as T

from tests.support.foreign import DELAY_CYCLES
from tests.support.subjects import spin_cycles

DIVISIONS = ("return", "continue", "variable", "extent", "predicate")
INLINE_WORK = """__device__ int work(int x) {
  for (int i = 0; i < 999; i++) x *= x;
  __syncthreads();
  return x;
}"""


def only_the_last_warp_waits(how):
    """For thread 0, which is late. No `if` on the thread's index stands around the wait."""

    @T.prim_func
    def divided(out: T.Buffer((128,), "int32")):
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([128])
        pool = T.SMEMPool()
        ring = Pipeline(pool, 1, full="mbar", empty="mbar", leader=thread == 0)
        pool.commit()
        T.cuda.cta_sync()
        if thread < 32:
            spin_cycles(DELAY_CYCLES)
            if thread == 0:
                ring.full.arrive(0)
        if how == "return":
            if thread < 96:
                return 0
            ring.full.wait(0, 0)  # the wait
        if how == "continue":
            for _ in T.serial(2):
                if thread < 96:
                    continue
                ring.full.wait(0, 0)  # the wait
        if how == "variable":
            role: T.int32 = 0
            if thread >= 96:
                role = 1
            if role == 1:
                ring.full.wait(0, 0)  # the wait
        if how == "extent":
            for _ in T.serial(thread // 96):
                ring.full.wait(0, 0)  # the wait
        if how == "predicate":
            T.ptx.bar.arrive(T.uint32(1), T.uint32(64), pred=thread < 32)
            T.ptx.bar.sync(T.uint32(1), T.uint32(64), pred=thread >= 96)  # the wait
        out[thread] = 1

    return divided


def looping(how):
    """Loops that look like polling: "plain" is, "counted" is a busy wait, and the rest are work."""

    @T.prim_func
    def looping(A: T.Buffer((4096,), "int32"), out: T.Buffer((256,), "int32")):
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([128])
        barrier = T.alloc_buffer((1,), "uint64", scope="shared")
        index: T.int32 = thread
        total: T.int32 = 0
        done: T.uint32 = 0
        if how == "histogram":
            while index < 4096:
                T.cuda.atomic_add(out.ptr_to([A[index] % 256]), T.int32(1))
                index += 128
        if how == "queue":
            while index < 4096:
                total += index * index
                index = T.cuda.atomic_add(A.ptr_to([0]), T.int32(1))
        if how == "list":
            while index != 0:
                index = A[index]
        if how == "inline":
            total = T.cuda.func_call("work", index, source_code=INLINE_WORK, return_type="int32")
        if how == "plain":
            while A[0] == 0:
                T.cuda.thread_fence()
        if how == "counted":
            while done == 0:
                T.ptx.mbarrier.try_wait.parity.shared.b64(done, barrier.ptr_to([0]), T.uint32(0))
                out[thread] += 1
        out[thread] += total

    return looping


def barrier_from_a_table():
    """Only thread 0 may read the table."""

    @T.prim_func
    def lookup(table: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([1024])
        barriers = T.alloc_buffer((32,), "uint64", scope="shared")
        if thread == 0:
            T.cuda.mbarrier_wait(barriers.ptr_to([table[thread]]), 0)

    return lookup


def with_a_device_function():
    @tvm.script.ir_module
    class Module:
        @T.prim_func(private=True)
        def helper(x: T.int32) -> T.int32:  # noqa: N805
            return x + 1

        @T.prim_func
        def main(out: T.Buffer((128,), "int32")):  # noqa: N805
            T.device_entry()
            T.cta_id([1])
            thread = T.thread_id([128])
            T.cuda.cta_sync()
            value: T.int32 = Module.helper(thread)
            out[thread] = value

    return Module
