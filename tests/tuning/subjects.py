"""A kernel whose config says how it misbehaves."""

import os
import signal
import time

import torch
from tvm.script import tirx as T

from tests.support.subjects import spin_cycles
from tirx_prof.bench import Check, tensor_bytes

LENGTH = 1 << 14
CHECK = Check(lambda case: 2 * case[0], lambda case: case[1])


def double(fault="", cycles=0, factor=2):
    if fault == "raises":
        raise ValueError("no such tile")
    if fault == "kills the compiler":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "stalls the compiler":
        time.sleep(1000)
    threads = {"threads": 2048, "spills": 1024}.get(fault, 256)

    @T.prim_func
    def double(A: T.Buffer((LENGTH,), "float32"), B: T.Buffer((LENGTH,), "float32")):
        T.device_entry()
        block, thread = T.cta_id([LENGTH // threads]), T.thread_id([threads])
        index = block * threads + thread
        T.evaluate(spin_cycles(T.int64(1 << 60) if fault == "hangs" else cycles))
        if fault == "shared":
            pool = T.SMEMPool()
            shared = pool.alloc((300 * 256,), "float32")
            pool.commit()
            shared[thread] = A[index]
        if fault == "static shared":
            static = T.alloc_buffer((300 * 256,), "float32", scope="shared")
            static[thread] = A[index]
            T.cuda.cta_sync()
            A[index] = static[thread + 1]
        if fault == "spills":
            live = T.alloc_local((128,), "float32")
            for i in T.unroll(128):
                live[i] = A[(index + 64 * i) % LENGTH]
            for _ in T.serial(T.Cast("int32", A[0]), unroll=False):
                for i in T.unroll(128):
                    live[i] = live[i] * live[(i + 1) % 128] + 1
            for i in T.unroll(128):
                B[(index + 64 * i) % LENGTH] = live[i]
        if fault == "crashes":
            B[T.Cast("int64", index) + (T.Cast("int64", thread) << 36)] = 0
        if fault != "writes nothing":
            B[index] = A[index] * (3 if fault == "wrong" else factor)

    return double


def inputs():
    case = torch.randn(2, LENGTH, device="cuda").unbind()
    return case, tensor_bytes(case)
