import ctypes
import struct

import pytest

import tirx_prof as tp
from tests.support.buffers import managed_capture, managed_lane, region, steady_timer
from tests.support.headers import assert_in_headers
from tests.support.perfetto_packets import read_slices
from tests.support.trace_processor import processed_slices
from tirx_prof.cupti import Activity, CuptiError, Scope, library
from tirx_prof.cupti.records import LAYOUTS, SCOPE_KIND, Batch, Kind
from tirx_prof.cupti.scope import busy_ns
from tirx_prof.cupti.timeline import activity_timeline
from tirx_prof.report.perfetto import write_timeline


def kernel(start, end, name="k", stream=7):
    return Activity("kernel", name, start, end, 0, stream, start, 0)


@pytest.mark.compiler
def test_offsets_and_constants_are_those_of_nvidias_headers(tmp_path):
    conditions = [f"CUPTI_ACTIVITY_KIND_{kind.name} == {kind.value}" for kind in Kind]
    conditions += [
        f"CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2 == {SCOPE_KIND}",
        "CUPTI_ERROR_MAX_LIMIT_REACHED == 12",
        "CUPTI_ACTIVITY_FLAG_FLUSH_FORCED == 1",
    ]
    for layout in LAYOUTS.values():
        for name, (offset, code) in layout.fields.items():
            conditions.append(f"offsetof({layout.c_name}, {name}) == {offset}")
            conditions.append(f"sizeof({layout.c_name}::{name}) == {struct.calcsize(code)}")
    assert_in_headers(tmp_path, ["cupti.h"], conditions)


def test_records_without_times_are_left_out_and_counted():
    batch = Batch()
    for start, end in ((0, 0), (50, 0), (50, 90)):
        record = (ctypes.c_uint64 * 16)(Kind.MEMSET, 4096, start, end)
        batch.add(ctypes.addressof(record))
    assert batch.invalid == 2
    assert [(a.kind, a.duration_ns, a.details) for a in batch.activities] == [
        ("memset", 40, {"bytes": 4096})
    ]


def test_busy_time_counts_overlaps_once_and_gaps_never():
    assert busy_ns([kernel(500, 600), kernel(10, 100), kernel(50, 120), kernel(60, 70)]) == 210


def test_demangling():
    assert library.demangle(b"_ZN2at6native4fillIfEEvPT_") == "void at::native::fill<float>(float*)"
    assert [library.demangle(name) for name in (b"f", b"_Zbroken")] == ["f", "_Zbroken"]


def test_other_tools_are_named(monkeypatch):
    import torch

    with torch.profiler.profile(), pytest.raises(CuptiError, match=r"torch\.profiler is running"):
        library.check_unused()
    monkeypatch.setenv("NV_COMPUTE_PROFILER_PERFWORKS_DIR", "/opt")
    with pytest.raises(CuptiError, match="Nsight"):
        library.check_unused()


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(35, "NVreg_Restrict"), (15, "newer than the driver"), (39, "another tool")],
)
def test_errors_come_with_their_remedy(status, remedy):
    try:
        library.library()
    except CuptiError as error:
        pytest.skip(str(error))
    assert remedy in str(library.explain("cuptiCall", status))


def test_the_timeline_puts_a_capture_inside_its_launch(tmp_path):
    launch, beside = kernel(10_000, 10_600, "kernel"), kernel(10_500, 10_900, "other")
    scope = Scope(
        "step",
        None,
        "main",
        9000,
        9500,
        managed_capture([managed_lane(region(200, 600), 0, 1000, steady_timer)]),
    )
    scope._work[launch] = None
    write_timeline(activity_timeline([launch, beside], [scope]), tmp_path / "t")
    assert [row[:3] + row[4:5] for row in processed_slices(tmp_path / "t")] == [
        ("GPU 0, stream 7 (overlap 1)", 2500, 400, "other"),
        ("GPU 0, stream 7", 2000, 600, "kernel"),
        ("main: scopes, level 1", 1000, 500, "step"),
        ("warpgroup 0", 2150, 200, "A"),
    ]
    assert read_slices(tmp_path / "t")[0].arguments == {"correlation_id": 10_000}
    with pytest.raises(tp.TraceError, match="no GPU work"):
        activity_timeline([], [])
