import dataclasses

import numpy as np

import tirx_prof as tp
from bench.export import make_pipeline
from tests.support.packed import load_fault
from tests.support.trace_processor import processed_slices, query
from tirx_prof.capture.arrows import PASSING_CYCLES, match_arrivals
from tirx_prof.report.perfetto import write_timeline
from tirx_prof.report.perfetto.timeline import Timeline


def plain_arrows(capture):
    """(arrival's time, wait's end) by a search through all events."""
    kinds = {place.region: place.kind for place in capture.trace.places}
    events = capture.events()
    rows = [dict(zip(events, row, strict=True)) for row in zip(*events.values(), strict=True)]
    arrivals = [it for it in rows if kinds[it["region"]] == "mbarrier-arrival"]
    passed, found = {}, []
    for wait in (it for it in rows if kinds[it["region"]] == "mbarrier"):
        key, end = (wait["block"], wait["value"]), wait["start_ns"] + wait["duration_ns"]
        since, passed[wait["lane"], key] = passed.get((wait["lane"], key), -1), end
        times = [it["start_ns"] for it in arrivals if (it["block"], it["value"]) == key]
        times = [time for time in times if since <= time <= end]
        if times and wait["duration_cycles"] > PASSING_CYCLES:
            found.append((max(times), end))
    return sorted(found)


def test_each_wait_gets_the_last_arrival_at_its_barrier():
    capture = load_fault("few-stages")
    arrows, records = match_arrivals(capture.trace, capture.pairing), capture.trace.records
    own = np.array(
        ["publish" not in capture.regions[tag >> 2] for tag in records.tag[arrows.target]]
    )
    found = zip(
        records.time_ns[arrows.source[own]], records.time_ns[arrows.target[own]], strict=True
    )
    assert sorted(found) == plain_arrows(capture)
    assert own.sum() > 500


def test_perfetto_draws_them_between_the_roles(tmp_path):
    capture = load_fault("few-stages")
    capture.to_perfetto(tmp_path / "t")
    (flows,) = query(
        tmp_path / "t",
        """select a.name as source, b.name as target, min(b.ts - a.ts) as least, count() as number
           from flow join slice a on a.id = slice_out join slice b on b.id = slice_in
           group by 1, 2""",
    )
    assert sum(row[3] for row in flows) == len(match_arrivals(capture.trace, capture.pairing))
    assert all(row[2] >= 0 for row in flows)
    pairs = {(row[0].split(" ", 1)[-1][:12], row[1]) for row in flows}
    assert {("ring.release", "woken by consumer"), ("full = T.met", "woken by producer")} <= pairs
    own = [row for row in processed_slices(tmp_path / "t") if row[4] in capture.regions]
    assert len(own) == len(capture.events()["region"])


def test_one_arrival_can_wake_many_lanes_in_each_of_several_traces(tmp_path):
    waiters = 40
    trace = make_pipeline(3 * waiters, blocks=waiters // 2)
    barrier = np.tile([8, 16], waiters)
    barrier[1] = 8  # the first lane's arrival, at 700 ns, is the only one that is waited for
    lanes = dataclasses.replace(
        trace.lanes, block=0 * trace.lanes.block, sm=0 * trace.lanes.sm, group=np.arange(waiters)
    )
    time_ns = np.array([0, 600, 700, *[0, 800, 900] * (waiters - 1)])
    records = dataclasses.replace(trace.records, time_ns=time_ns)
    values = dataclasses.replace(trace.values, value=barrier)
    capture = tp.Capture(dataclasses.replace(trace, lanes=lanes, records=records, values=values))
    timeline = Timeline()
    for offset_ns in (0, 5000):
        timeline.add_trace(capture.trace, capture.pairing, offset_ns=offset_ns)
    write_timeline(timeline, tmp_path / "t")
    (flows,) = query(
        tmp_path / "t",
        """select a.ts as start, b.ts as stop, b.name as name, count(distinct b.track_id) as lanes
           from flow join slice a on a.id = slice_out join slice b on b.id = slice_in
           group by 1, 2, 3""",
    )
    assert flows == [(t + 700, t + 800, "woken by producer", waiters - 1) for t in (0, 5000)]
