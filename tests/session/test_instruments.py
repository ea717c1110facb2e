"""Counter tracks, the check of probes against samples, and split sites, on a real capture."""

import dataclasses

import numpy as np
import pytest

import tirx_prof as tp
from tests.support.commands import ROOT
from tests.support.packed import load_fault
from tests.support.trace_processor import query
from tirx_prof.capture.model import Slowdown
from tirx_prof.capture.recording import Recording
from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.pm_sampler import Sample
from tirx_prof.report.perfetto import WRITERS
from tirx_prof.session.hardware import tracks_of
from tirx_prof.session.splitting import join_shares

SAMPLE = ROOT / "tests/data/capture-v4.tirxprof"


def test_the_tracks_are_the_stretch_that_lasts_as_long_as_the_kernel():
    busy = [9, 0, 50, 0, 0, 40, *[100] * 19, 0]  # before the start, another kernel, and ours
    samples = [Sample(1000 * at, 1000 * at + 1000, {"m": it}) for at, it in enumerate(busy)]
    tracks = tracks_of(samples, {"active SMs": "m"}, 19_400)
    assert tracks.edges_ns == tuple(range(0, 20_001, 1000))
    assert tracks.mean("active SMs") == 97
    assert tracks_of(samples, {"active SMs": "m"}, 20_600).percents["active SMs"][:2] == (0, 40)
    with pytest.raises(CuptiError, match="is the GPU shared"):
        tracks_of(samples, {"active SMs": "m"}, 100_000)


@pytest.mark.parametrize("writer", WRITERS)
def test_perfetto_reads_the_tracks_from_the_launchs_start_on(tmp_path, writer):
    capture = tp.load(SAMPLE)
    (trace,), program = capture.recording.traces, capture.recording.program
    capture.to_perfetto(tmp_path / "t", writer=writer)
    (rows,) = query(
        tmp_path / "t",
        "select ts, value from counter join track on track.id = track_id "
        "where name like '%DRAM%' order by ts",
    )
    tracks, start_ns = trace.examination.tracks, program.launches.start_ns[trace.launches[0].row]
    time_ns, percents = zip(*rows, strict=True)
    np.testing.assert_allclose(time_ns, start_ns + np.array(tracks.edges_ns), atol=1)
    np.testing.assert_allclose(percents, [*tracks.percents["DRAM"], 0], atol=0.5)


@pytest.mark.parametrize(("added", "said"), [(0, "at most 2.2 points"), (0.1, "moved the time")])
def test_the_report_says_whether_probes_and_samples_agree(added, said):
    (trace,) = tp.load(SAMPLE).recording.traces
    waits = (
        dataclasses.replace(it, share=it.share + added) for it in trace.examination.sampled_waits
    )
    examination = dataclasses.replace(trace.examination, sampled_waits=tuple(waits))
    report = str(tp.Capture(dataclasses.replace(trace, examination=examination)).diagnose())
    assert said in report
    assert "the probes' overhead in its replay: +4.42%" in report


def test_sites_of_several_replays_keep_their_shares_and_stand_beside_a_timeline():
    whole = load_fault("tuned-summary0")

    def share(first, stretch):
        trace = whole.trace
        sums = trace.sums.take(trace.sums.site % 2 == first)
        launch = dataclasses.replace(trace.launches[0], slowdown=Slowdown(1, stretch))
        return dataclasses.replace(
            trace,
            launches=(launch,),
            sites=trace.sites[first::2],
            lanes=dataclasses.replace(trace.lanes, cycles=trace.lanes.cycles * stretch),
            sums=dataclasses.replace(sums, site=sums.site // 2, cycles=sums.cycles * stretch),
        )

    joined = join_shares([share(0, 1), share(1, 3)])
    assert joined.launches[0].slowdown.fraction == 2
    assert tp.Capture(joined).summary().rows == whole.summary().rows
    timeline = tp.load(SAMPLE)
    mixed = tp.Capture(Recording((joined, *timeline.recording.traces)))
    assert len(mixed.summary().rows) == len(whole.summary().rows) + len(timeline.summary().rows)
