"""Small kernels for the tests of the probes. Each one is built without a GPU and run with one."""

from enum import Enum
from pathlib import Path

import tvm
from tvm.script import tirx as T

from tirx_prof import CudaProfiler

# Both return how long they really spun, as the loop overshoots by a few cycles.
SPIN = """
__forceinline__ __device__ long long spin_cycles(long long cycles) {
  const long long start = clock64();
  long long now;
  do now = clock64(); while (now - start < cycles);
  return now - start;
}
"""
LEAVE = '__forceinline__ __device__ void leave() { asm volatile("exit;"); }'
UNTIL = """
__forceinline__ __device__ long long spin_ns(long long ns) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < ns);
  return now - start;
}
"""


def spin_cycles(cycles):
    return T.cuda.func_call("spin_cycles", cycles, source_code=SPIN, return_type="int64")


def spin_ns(ns):
    return T.cuda.func_call("spin_ns", ns, source_code=UNTIL, return_type="int64")


class Event(Enum):
    Load = 0
    Work = 1


def scale(marked=True, enabled=True):
    """B = 2 A, on any length."""

    @T.prim_func
    def scale(a: T.handle, b: T.handle):
        n = T.int32()
        A = T.match_buffer(a, (n,), "float32")
        B = T.match_buffer(b, (n,), "float32")
        T.device_entry()
        block = T.cta_id([T.ceildiv(n, 256)])
        thread = T.thread_id([256])
        if marked:
            prof = CudaProfiler(profiler_enabled=enabled)
            prof.start("scale", value=block)
        if block * 256 + thread < n:
            B[block * 256 + thread] = A[block * 256 + thread] * 2
        if marked:
            prof.end("scale")

    return scale


def counter(shared_bytes=0):
    """Warpgroup g marks counts[g] instants, whose values count up. It adds 1 to `runs`."""

    @T.prim_func
    def counter(counts: T.Buffer((2,), "int32"), runs: T.Buffer((1,), "int32"), blocks: T.int32):
        T.device_entry()
        block = T.cta_id([blocks])
        thread = T.thread_id([256])
        if shared_bytes > 0:
            pool = T.SMEMPool()
            pool.alloc((shared_bytes,), "uint8")
            pool.commit()
        prof = CudaProfiler()
        for index in T.serial(counts[thread // 128]):
            prof.instant("tick", value=index)
        if block == 0 and thread == 0:
            runs[0] = runs[0] + 1

    return counter


def spinner(shared_bytes=0):
    """Region i spins for lengths[i] ns; `spun` gets what the global timer really said."""

    @T.prim_func
    def spinner(lengths: T.handle, spun: T.handle, blocks: T.int32):
        n = T.int32()
        A = T.match_buffer(lengths, (n,), "int64")
        B = T.match_buffer(spun, (n,), "int64")
        T.device_entry()
        block = T.cta_id([blocks])
        thread = T.thread_id([32])
        if shared_bytes > 0:
            pool = T.SMEMPool()
            pool.alloc((shared_bytes,), "uint8")
            pool.commit()
        prof = CudaProfiler()
        for index in T.serial(n, unroll=False):
            length: T.int64 = A[index]
            if length > 0:  # the load completes here, outside the region
                with prof.region("spin"):
                    length = spin_ns(length)
            if block == 0 and thread == 0:
                B[index] = length

    return spinner


def twin_spins():
    """The same spin between two bare reads of the clock, and as a region."""

    @T.prim_func
    def twins(bare: T.Buffer((50,), "int64"), cycles: T.int64):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        prof = CudaProfiler()
        for index in T.serial(50, unroll=False):
            before: T.uint64 = T.cuda.clock64()
            spin_cycles(cycles)
            bare[index] = T.Cast("int64", T.cuda.clock64() - before)
            with prof.region("spin"):
                spin_cycles(cycles)

    return twins


def shapes():
    """Nesting, a name within itself, an overlap, and values of every width."""

    @T.prim_func
    def shapes(out: T.Buffer((1,), "int32"), wide: T.int64, narrow: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        prof = CudaProfiler()
        with prof.region("outer", value=wide):
            spin_cycles(2000)
            with prof.region("outer", value=narrow):
                spin_cycles(2000)
                prof.instant('"<b>é漢</b>\\', value=T.Cast("uint32", narrow))
        prof.start("A")
        spin_cycles(2000)
        prof.start("B")
        spin_cycles(2000)
        prof.end("A")
        spin_cycles(2000)
        prof.end("B")
        out[0] = 1

    return shapes


def jumps():
    """Iteration 1 continues, 3 breaks, and block 1 returns in iteration 2."""

    @T.prim_func
    def jumps(out: T.Buffer((2,), "int32")):
        T.device_entry()
        block = T.cta_id([2])
        T.thread_id([32])
        prof = CudaProfiler()
        with prof.region("all"):
            for index in T.serial(10, unroll=False):
                with prof.region("step"):
                    if index == 1:
                        continue
                    with prof.region("inner"):
                        if index == 3:
                            break
                        if index == 2 and block == 1:
                            return 0
                    out[block] = index

    return jumps


def lanes(**options):
    """Four warps; an option may be a function of the thread's index."""

    def profiler(thread):
        return CudaProfiler(**{k: v(thread) if callable(v) else v for k, v in options.items()})

    @T.prim_func
    def lanes(out: T.Buffer((128,), "int32")):
        T.device_entry()
        T.cta_id([2])
        thread = T.thread_id([128])
        prof = profiler(thread)
        if thread < 32:
            prof.role("first")
        prof.instant("here", value=thread)
        out[thread] = thread

    return lanes


def two_kernels():
    """A 3-D grid, and then a grid of clusters that a host loop launches twice."""

    @T.prim_func
    def pair(out: T.Buffer((1,), "int32")):
        with T.attr({"tirx.device_entry": T.bool(True)}):
            x, y, z = T.cta_id([2, 3, 4])
            T.thread_id([32])
            prof = CudaProfiler()
            prof.instant("cube", value=(z * 3 + y) * 2 + x)
            out[0] = 1
        for _ in range(2):
            with T.attr({"tirx.device_entry": T.bool(True)}):
                cluster = T.cluster_id([3])
                rank = T.cta_id_in_cluster([2])
                T.thread_id([32])
                prof = CudaProfiler()
                prof.instant("cluster", value=cluster * 2 + rank)
                out[0] = 2

    return tvm.IRModule({"pair": pair, "scale": scale()})


def explicit(profiler=CudaProfiler, enabled=True, blocks=1, stride=None):
    """Each of two groups marks `regions` regions in a buffer of any length."""

    def switch(on):
        return on > 0 if enabled == "at run time" else enabled

    @T.prim_func
    def explicit(buffer: T.handle, regions: T.int32, on: T.int32):
        n = T.int32()
        A = T.match_buffer(buffer, (n,), "uint64", align=8)
        T.device_entry()
        T.cta_id([blocks])
        thread = T.thread_id([64])
        prof = profiler(A, stride or 2 * blocks, 2, thread % 32 == 0, switch(on))
        prof.init(thread // 32)
        for _ in T.serial(regions):
            prof.start(Event.Work)
            spin_ns(1024)
            prof.end(Event.Work)
        prof.finalize()

    return explicit


def explicit_instants():
    """One lane that marks `count` instants."""

    @T.prim_func
    def instants(buffer: T.handle, count: T.int32):
        n = T.int32()
        A = T.match_buffer(buffer, (n,), "uint64", align=8)
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([32])
        prof = CudaProfiler(A, write_stride=1, num_groups=1, default_leader=thread == 0)
        prof.init(0)
        for _ in T.serial(count):
            prof.instant(Event.Load)
        prof.finalize()

    return instants


def plain_compile(kernel, arch="sm_90a"):
    """As a program that knows nothing of tirx-prof would build it."""
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with target:
        return tvm.compile(tvm.IRModule({"main": kernel}), target=target, tir_pipeline="tirx")


def planted(fault):
    """Cheap arithmetic around one slow line, which a helper holds unless it is the barrier."""

    @T.inline
    def chase(links, place):
        for _ in T.serial(64, unroll=False):
            place[0] = links[links[links[place[0]] + 1] + 1] + 1  # planted: memory

    @T.prim_func
    def planted(links: T.Buffer((1 << 24,), "int32"), out: T.Buffer((132, 256), "int32")):
        T.device_entry()
        block = T.cta_id([132])
        thread = T.thread_id([256])
        prof = CudaProfiler()
        place = T.alloc_local((1,), "int32")
        place[0] = block * 256 + thread
        with prof.region("mix"):
            for index in T.serial(64, unroll=False):
                place[0] = (place[0] * 5 + index) & 0xFFFFF
        with prof.region("slow"):
            if fault == "memory":
                chase(links, place)
            else:
                for _ in T.serial(16, unroll=False):
                    if thread < 32:
                        spin_cycles(4000)
                    T.cuda.cta_sync()  # planted: barrier
                    out[block, thread] = place[0]
        out[block, thread] = place[0]

    return planted


def line_of(comment):
    """The number of the line in this file that ends with a comment."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
    return number


def wgmma_wait_and_one_threads_region():
    """Two warpgroups wait for wgmma, and thread 0 alone comes to the region "alone"."""

    @T.prim_func
    def waiting(out: T.Buffer((256,), "int32")):
        T.device_entry()
        T.cta_id([2])
        thread = T.thread_id([256])
        prof = CudaProfiler()
        for step in T.serial(100, unroll=False):
            with prof.region("all", value=thread):
                T.ptx.wgmma.wait_group.sync.aligned(0)
                out[thread] = step
            if thread == 0:
                with prof.region("alone", value=step):
                    spin_cycles(100)
            T.cuda.cta_sync()

    return waiting


def counter_with_idle_warps(ending=None):
    """As `counter`, in warps 0 and 4 alone. It can end in a barrier or an inline exit."""

    @T.prim_func
    def counter(counts: T.Buffer((2,), "int32"), runs: T.Buffer((1,), "int32"), blocks: T.int32):
        T.device_entry()
        block = T.cta_id([blocks])
        thread = T.thread_id([160])
        prof = CudaProfiler()
        T.cuda.cta_sync()
        if thread % 128 < 32:
            for index in T.serial(counts[thread // 128]):
                prof.instant("tick", value=index)
        if ending == "barrier":
            T.cuda.cta_sync()
        if ending == "exit":
            T.cuda.func_call("leave", source_code=LEAVE)
        if block == 0 and thread == 0:
            runs[0] = runs[0] + 1

    return counter
