import dataclasses

import pytest

import tirx_prof as tp
from tests.support.buffers import (
    NAMES,
    managed_capture,
    managed_lane,
    raw_buffer,
    region,
    rows,
    steady_timer,
)
from tests.support.packed import fault_file, load_fault
from tirx_prof.capture.model import DeviceInfo
from tirx_prof.cli import main


def capture(start, names, card, rank=None):
    lane = managed_lane(
        [(start + 200, 0, 0, 7), (start + 600, 0, 1)], start, start + 1000, steady_timer
    )
    trace = managed_capture([lane], names=names).trace
    launches = (dataclasses.replace(trace.launches[0], rank=rank),)
    return tp.Capture(dataclasses.replace(trace, card=card, launches=launches))


def test_one_gpu_is_placed_by_its_own_timer():
    merged = tp.merge(
        [
            capture(4000, ["B", "A"], DeviceInfo("a", 1, 900), 1),
            capture(0, ["A"], DeviceInfo("a", 1, 5), 0),
        ]
    )
    assert rows(merged, "region", "start_ns", "duration_ns", "value") == [
        ("B", 2100, 200, 7),
        ("A", 100, 200, 7),
    ]
    assert [row.kernel for row in merged.summary()] == ["rank 1: kernel", "rank 0: kernel"]


def test_two_gpus_are_placed_by_the_hosts_clock_and_say_so():
    with pytest.warns(tp.DataWarning, match="different GPUs"):
        merged = tp.merge(
            [
                capture(0, ["A"], DeviceInfo("a", 1, 10**6)),
                capture(4000, ["A"], DeviceInfo("b", 1, 0)),
            ]
        )
    assert rows(merged, "start_ns") == [(10**6 - 2000 + 100,), (100,)]


@pytest.mark.parametrize(
    "names", [("few-stages", "133-tiles"), ("tuned-summary0", "few-stages-summary")]
)
def test_real_captures_keep_their_sums_and_findings(tmp_path, names):
    files = [str(fault_file(name)) for name in names]
    assert main(["merge", *files, "-o", str(tmp_path / "m.tirxprof")]) == 0
    merged, parts = tp.load(tmp_path / "m.tirxprof"), [tp.load(file) for file in files]
    for number, part in enumerate(parts, 1):
        label = f"gemm_kernel #{number}"
        own = [it for it in merged.summary() if it.kernel == label]
        assert own == [dataclasses.replace(it, kernel=label) for it in part.summary()]
        assert dataclasses.replace(part.diagnose()[0], kernel=label) in merged.diagnose()


def test_what_cannot_share_a_timeline_is_refused():
    trace, summary = load_fault("tuned"), load_fault("tuned-summary0")
    raw = tp.Capture.from_buffer(raw_buffer({0: region(1, 2)}), NAMES)
    for captures, cause in (
        ([], "no capture"),
        ([trace, summary], "a summary"),
        ([trace, raw], "raw buffer"),
        ([trace, trace], "twice"),
    ):
        with pytest.raises(tp.TraceError, match=cause):
            tp.merge(captures)
