import dataclasses
import math
import re

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_prof as tp
from tests.support import subjects
from tirx_prof.capture.stand_ins import StandIn
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.probes.recorders.sizing import check_blocks, choose_blocks, choose_capacity
from tirx_prof.probes.recorders.staging import Staging, find_staging

pytestmark = pytest.mark.compiler


def kernel_with(body):
    @T.prim_func
    def kernel(records: T.Buffer((64,), "uint64")):
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([32])
        body(records, thread)

    return kernel


def marks(profiled):
    """(kind, region) of each record, in the order of the generated source."""
    packets = profiled._probed.instrumented.kernels[0].encoding.packets
    puts = re.findall(r"::put\(prof_state_ptr, (\d+)", profiled.artifact.cuda)
    return [(slot.tag & 3, slot.tag >> 2) for layout in puts for slot in packets[int(layout)]]


def plan_of(kernel, mode="trace"):
    return tp.profile(kernel, mode, arch="sm_90a")._probed.instrumented.kernels[0]


def test_switched_off_a_marked_kernel_is_the_unmarked_one():
    unmarked = tp.build(subjects.scale(marked=False))
    assert tp.build(subjects.scale()).cuda == unmarked.cuda
    assert tp.build(subjects.scale(enabled=False)).cubin == unmarked.cubin
    with tp.NvccCallback() as callback:
        subjects.plain_compile(subjects.scale(), unmarked.arch)
    assert callback.compilations[0].cubin == unmarked.cubin


def test_the_explicit_form_is_ours_and_can_be_switched_off():
    on, off, numpy_off = (tp.build(subjects.explicit(enabled=e)) for e in (True, False, np.False_))
    assert "tirx_prof::timer_record" in on.cuda
    assert "tvm_builtin_timer" not in on.cuda
    assert "st.global" in on.ptx
    assert "st.global" not in off.ptx
    assert off.cubin == numpy_off.cubin


def test_the_intrinsics_take_tvms_arguments():
    def body(records, thread):
        tag, offset = T.alloc_local((1,), "uint64"), T.alloc_local((1,), "uint32")
        state = (records.data, tag.data, offset.data)
        T.evaluate(tp.timer_init(*state, 1, 0))
        T.evaluate(tp.timer_start(subjects.Event.Work, *state, 1, thread == 0))
        T.evaluate(tp.timer_end(subjects.Event.Work, *state, 1, True))
        T.evaluate(tp.timer_finalize(*state, 1, thread == 0))

    built = tp.build(kernel_with(body))
    assert built.ptx.count("%globaltimer_lo") == 3
    assert built.cuda.count("(records_ptr, 64,") == 4


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100a", "sm_120"])
def test_each_architecture_stages_or_says_why_not(arch):
    if arch < "sm_90" and len(arch) == 5:
        with pytest.warns(tp.CompileWarning, match=f"global memory, as {arch} has no bulk"):
            assert "cp.async.bulk" not in tp.profile(subjects.counter(), arch=arch).artifact.ptx
    else:
        ptx = tp.profile(subjects.counter(), arch=arch).artifact.ptx
        assert "cp.async.bulk.global.shared::cta" in ptx
    summary = tp.profile(subjects.scale(), "summary", arch=arch).artifact.resources
    assert summary.shared_bytes > 0 == summary.stack_bytes


@pytest.mark.parametrize(
    ("ending", "idle_warp"), [(None, "3"), ("barrier", "kNoIdleWarp"), ("exit", "kNoIdleWarp")]
)
def test_a_warp_starts_the_copies_only_if_nothing_else_waits_for_it(ending, idle_warp):
    cuda = tp.profile(subjects.counter_with_idle_warps(ending), arch="sm_90a").artifact.cuda
    assert re.search(r"SharedSink<\d.*\b(\w+)>>", cuda)[1] == idle_warp


def test_neighbouring_markers_share_a_clock_read_and_a_store():
    @T.inline
    def body(records, thread):
        prof = tp.CudaProfiler()
        for step in T.serial(thread, unroll=False):
            with prof.region("first"):
                records[0] = T.uint64(1)
            with prof.region("second"):
                records[step] = T.uint64(2)

    for mode in ("trace", "summary"):
        cuda = tp.profile(kernel_with(body), mode).artifact.cuda
        assert len(re.findall(r"::read\(prof|::time\(prof.*1\);", cuda)) == 3
        assert cuda.count("::put(prof") == (mode == "trace")
    assert plan_of(kernel_with(body), "summary").encoding.counted_by == (0, 0)


def test_jumps_end_the_regions_that_they_leave():
    profiled = tp.profile(subjects.jumps())
    begin, end = 0, 1
    assert profiled.regions == ["all", "step", "inner"]
    assert marks(profiled) == [
        *[(begin, 0), (begin, 1)],
        (end, 1),  # continue
        (begin, 2),
        *[(end, 2), (end, 1)],  # break
        *[(end, 2), (end, 1), (end, 0)],  # return
        *[(end, 2), (end, 1), (end, 0)],
    ]
    assert len(re.findall(r"::finish\(", profiled.artifact.cuda)) == 2


def test_a_region_that_the_author_ends_before_a_jump_is_not_ended_twice():
    @T.inline
    def body(_, thread):
        prof = tp.CudaProfiler()
        for index in range(4):
            prof.start("x")
            if index == thread:
                prof.end("x")
                break
            prof.end("x")

    assert marks(tp.profile(kernel_with(body))) == [(0, 0), (1, 0), (1, 0)]


def test_staging_lies_behind_shared_memory_of_a_vector_type():
    def body(_, thread):
        shared = T.alloc_buffer((128,), "float32x4", scope="shared.dyn")
        T.buffer_store(shared, T.Broadcast(T.float32(1), 4), [thread])
        tp.CudaProfiler().instant("x")

    assert "SharedSink<2048," in tp.profile(kernel_with(body), arch="sm_90a").artifact.cuda


def test_names_never_reach_the_generated_code():
    profiled = tp.profile(subjects.shapes())
    assert profiled.regions == ["outer", '"<b>é漢</b>\\', "A", "B"]
    assert "<b>" not in profiled.artifact.cuda


def test_what_the_source_tells_of_a_kernel():
    assert plan_of(subjects.jumps()).most_records == 2 + 10 * 4
    assert plan_of(subjects.counter()).most_records == math.inf
    sites = plan_of(subjects.jumps(), "summary").encoding.sites
    assert sorted(site.parents for site in sites) == [(), ("all",), ("all", "step")]
    assert {it.parents for it in plan_of(subjects.shapes(), "summary").encoding.sites} == {None}


def test_a_module_of_several_kernels():
    profiled = tp.profile(subjects.two_kernels())
    assert sorted(profiled.disturbance) == ["pair_kernel", "pair_kernel_1", "scale_kernel"]
    with pytest.raises(tp.Error, match="there are: pair, scale"):
        profiled["main"]
    with pytest.raises(tp.Error, match="choose a function"):
        profiled.artifact()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda r, t: tp.CudaProfiler(r), "give write_stride and num_groups"),
        (lambda r, t: tp.CudaProfiler(r, 1, 1).start("name"), "events are enum members"),
        (lambda r, t: tp.CudaProfiler(r, 1, 1).start(1024), "from 0 to 1023"),
        (lambda r, t: tp.CudaProfiler(r, 0, 1).finalize(), "write_stride must be a positive"),
        (lambda r, t: tp.CudaProfiler(r, 1, 1).instant(0, value=1), "has no values"),
        (lambda r, t: tp.CudaProfiler().instant("x", value=0.5), "value is an integer"),
        (lambda r, t: tp.CudaProfiler().start(3), "non-empty string"),
        (lambda r, t: tp.CudaProfiler().init(0), "needs no init"),
        (lambda r, t: tp.CudaProfiler(lanes="thread"), "lanes is one of"),
        (lambda r, t: tp.CudaProfiler(group=t), "need group, num_groups and leader"),
    ],
)
def test_misuse_is_our_error_with_the_kernels_line(body, message):
    with pytest.raises(tp.MarkerError, match=rf"test_lowering\.py:\d+: .*{message}"):
        kernel_with(body)


def test_what_cannot_be_profiled():
    def two_kinds(*_):
        tp.CudaProfiler(lanes="warp").instant("x")
        tp.CudaProfiler(lanes="block")

    def twice(_, thread):
        for _ in range(2):
            tp.CudaProfiler(leader=thread == 3).instant("x")

    @T.inline
    def in_a_loop(_, thread):
        for _step in range(2):
            tp.CudaProfiler(leader=thread == 3).instant("x")

    @T.prim_func
    def on_the_host(A: T.Buffer((1,), "int32")):
        tp.CudaProfiler().instant("early")
        T.device_entry()
        T.thread_id([1])
        A[0] = 0

    for kernel, options, message in [
        (subjects.scale(marked=False), {}, "has no markers"),
        (subjects.scale(), {"mode": "fast"}, "mode is 'trace' or 'summary'"),
        (kernel_with(twice), {}, "only once"),
        (kernel_with(in_a_loop), {}, "only once"),
        (kernel_with(two_kinds), {}, "lanes differ"),
        (on_the_host, {}, r"test_lowering\.py:\d+: markers belong after"),
    ]:
        with pytest.raises(tp.MarkerError, match=message):
            tp.profile(kernel, **options)


@pytest.mark.parametrize(
    ("static", "dynamic", "expected"),
    [
        (0, 0, Staging(0, 128, 2)),
        (0, 231_000, Staging(231_008, 45, 2)),
        (0, 232_000, "does not leave 512 B"),
        (0, 115_712, "fewer than 2 blocks"),
        (48 * 1024, 0, "does not leave"),
        (0, None, "only known at launch"),
    ],
)
def test_room_in_shared_memory(static, dynamic, expected):
    found = find_staging(
        KernelResources("k", "sm_90a", 32, static, 0, 0, 0, (), dynamic, 256), 2, 16, 128
    )
    assert found == expected if isinstance(expected, Staging) else expected in found


def test_room_in_global_memory():
    endless, free = plan_of(subjects.counter()), 60 << 30
    assert (
        choose_capacity(dataclasses.replace(endless, most_records=2), 10**6, free_bytes=free) < 20
    )
    assert 600_000 < choose_capacity(endless, 400, free_bytes=free) < 700_000
    assert choose_capacity(endless, 400, free_bytes=free, expected_records=10**6) > 4 * 10**6
    with pytest.raises(
        tp.TraceError, match=r"need 2\.9 TiB .* 60\.0 GiB is free.*fewer blocks.*summary"
    ):
        choose_capacity(endless, 10**6, free_bytes=free, max_records=10**5)


def test_choosing_blocks():
    assert choose_blocks(check_blocks([7, 2, 2, 99]), 10, 1).tolist() == [2, 7]
    assert choose_blocks(check_blocks(range(10**15, -1, -4)), 10, 1).tolist() == [0, 4, 8]
    with pytest.raises(tp.TraceError, match="at most 16777216"):
        choose_blocks(None, 1 << 40, 3)
    for blocks in (3, [], [-1], "01"):
        with pytest.raises(tp.MarkerError, match="blocks"):
            check_blocks(blocks)


def test_a_warpgroup_that_waits_for_wgmma_is_recorded_in_its_second_warp():
    plan = plan_of(subjects.wgmma_wait_and_one_threads_region())
    assert [lane.thread for lane in plan.lanes] == [32, 160]
    assert plan.stand_ins == (StandIn(0, 0, frozenset(["alone"])),)
