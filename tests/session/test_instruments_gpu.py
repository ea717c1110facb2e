"""A session's instruments against each other: probes, PC samples, counters and counter tracks."""

import pytest

from tests.session.test_programs_gpu import RUN, load
from tests.support.commands import python
from tirx_prof.session.hardware import TRACK_METRICS

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
SCRIPT = """
import sys, tirx_prof as tp
from bench import auto
for it in map(auto.subject, sys.argv[1:]):
    tp.build(it.kernel(auto.unmarked))(*it.arguments())
"""
COUNTED = {unit: name.replace("_realtime", "") for unit, name in TRACK_METRICS.items()}


def run(folder, flags, *kernels):
    (folder / "script.py").write_text(SCRIPT)
    done = python(*RUN, "--no-experiments", *flags, "script.py", *kernels, cwd=folder)
    assert done.returncode == 0, done.stderr
    return load(folder / "out.tirxprof")


def test_each_kernel_has_its_overhead_and_tracks_that_agree_with_its_counters(tmp_path):
    capture = run(tmp_path, ["--counters", ",".join(COUNTED.values())], "gemm", "crowded")
    assert len(capture.recording.traces) == 2
    for trace in capture.recording.traces:
        examination, (launch,) = trace.examination, trace.launches
        assert not examination.not_judged
        assert examination.sampled_waits
        assert launch.slowdown.plain_us == pytest.approx(examination.time_ns / 1e3, rel=0.1)
        for unit, name in COUNTED.items():
            print(launch.kernel, unit, examination.tracks.mean(unit), trace.counters[0][name])
            assert examination.tracks.mean(unit) == pytest.approx(trace.counters[0][name], abs=5)


def test_sites_that_are_split_over_replays_keep_their_counts(tmp_path):
    whole = run(tmp_path, ["--mode", "summary"], "full")
    split = run(tmp_path, ["--max-overhead", "2%"], "full")
    assert "so the sites were summed in" in split.disturbance["prefill_kernel"].method
    counts = [{(it.role, it.region): it.count for it in own.summary()} for own in (whole, split)]
    assert counts[0] == counts[1]
