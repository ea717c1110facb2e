"""Real captures from an H200, and edited copies of them whose differences are known."""

import json
import os
import random
import re
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest

import tirx_prof as tp
from tests.support.buffers import (
    BEGIN,
    END,
    FINALIZE,
    NAMES,
    managed_capture,
    managed_lane,
    raw_buffer,
    region,
    steady_timer,
)
from tests.support.commands import DATA, environment, python
from tests.support.packed import fault_file
from tirx_prof.analysis.diff.matching import match_places
from tirx_prof.capture.counters import CounterRange, Counters, Metric
from tirx_prof.capture.layouts import OVERFLOW_EVENT
from tirx_prof.capture.model import RegionTotals, Slowdown
from tirx_prof.capture.places import Place
from tirx_prof.cli import main
from tirx_prof.support.frames import Frame, Source

WAIT = "gemm.py:177 ring.wait()"


def path(name):
    return str(fault_file(name))


def real(name="tuned-summary0"):
    return tp.load(path(name))


def diff(old, new, **options):
    with warnings.catch_warnings(action="ignore", category=tp.DataWarning):
        return tp.diff(old, new, **options)


def edited(capture, **fields):
    return tp.Capture(replace(capture.trace, **fields))


def relaunched(capture, **fields):
    return edited(capture, launches=tuple(replace(it, **fields) for it in capture.trace.launches))


def rebuilt(capture, build="plain", **fields):
    old = capture.trace.launches[0].disturbance
    return relaunched(capture, disturbance=replace(old, **{build: replace(old.plain, **fields)}))


def stretched(capture, ns, cycles=None):
    lanes, sums, cycles = capture.trace.lanes, capture.trace.sums, cycles or ns

    def times(column, factor):
        return np.rint(column * factor).astype(np.int64)

    return edited(
        capture,
        lanes=replace(
            lanes,
            start_ns=times(lanes.start_ns, ns),
            end_ns=times(lanes.end_ns, ns),
            cycles=times(lanes.cycles, cycles),
        ),
        sums=replace(sums, cycles=times(sums.cycles, cycles)),
    )


def only_blocks(capture, blocks):
    lanes, sums = capture.trace.lanes, capture.trace.sums
    kept = np.isin(lanes.block, blocks)
    rows = {name: column[kept[sums.lane]] for name, column in sums.columns().items()}
    return edited(
        capture,
        lanes=lanes.take(kept),
        sums=RegionTotals(**rows | {"lane": (np.cumsum(kept) - 1)[rows["lane"]]}),
    )


def in_turn(*captures):
    return tp.merge(edited(it, origin_ns=at * 10**7) for at, it in enumerate(captures))


def launches(*factors):
    return in_turn(*(stretched(real(), factor) for factor in factors))


def moved(capture, move):
    """As if the source had been edited; `move` maps a frame to the new one."""
    trace, names, places = capture.trace, {}, []
    for place in trace.places:
        frames = tuple(map(move, place.frames))
        names[place.region] = f"{frames[-1]} {frames[-1].text}"
        places.append(replace(place, region=names[place.region], frames=frames))
    return edited(
        capture,
        places=tuple(places),
        regions=tuple(names[name] for name in trace.regions),
        sites=tuple(replace(site, name=names[site.name]) for site in trace.sites),
    )


def row(result, name):
    (found,) = (it for it in result.kernels[0].regions if it.region == name)
    return found


def reasons(result):
    return [(it.kernel, it.kind) for it in result.regressions]


def warns(result, part):
    return any(part in warning for warning in result.warnings)


@pytest.mark.parametrize("blocks", [1, 2, 16, 128])
def test_two_real_launches_of_one_build_do_not_differ(blocks):
    captures = real("tuned-summary0"), real("tuned-summary1")
    for first in range(0, 128, max(blocks, 8)):
        a, b = (only_blocks(it, range(first, first + blocks)) for it in captures)
        for result in diff(a, b, threshold=0), diff(b, a, threshold=0):
            (kernel,) = result.kernels
            assert (kernel.verdict, kernel.changed, result.regressions) == ("same", [], ())
            assert "8 row(s) unchanged" in str(result)
            assert bool(result.warnings) == (blocks < 128)


@pytest.mark.parametrize("name", ["few-stages-summary", "slow-block", "../capture-v1"])
def test_rows_are_those_of_the_summary_for_each_lane(name):
    capture = real(name)
    (kernel,) = tp.diff(capture, capture, 0).kernels
    assert (kernel.time_ns.old, kernel.verdict) == (capture.span_ns, "same")
    assert kernel.cycles.old == pytest.approx(capture.trace.lanes.cycles.max(), rel=0.03)
    found = {
        (it.role, it.region): (it.time_ns.new, it.cycles.new, it.count.new) for it in kernel.regions
    }
    assert found == {
        (it.role, it.region): pytest.approx(
            np.array([it.total_ns, it.total_cycles, it.count]) / it.lanes
        )
        for it in capture.summary()
    }


def test_planted_faults_show_in_their_waits():
    result = diff(real("slow-producer"), real("slow-consumer"))
    (kernel,) = result.kernels
    assert reasons(result) == [("gemm_kernel", "slower")]
    assert [(it.role, it.region, it.verdict) for it in kernel.changed[:2]] == [
        ("producer", "gemm.py:149 ring.acquire()", "slower"),
        ("consumer", WAIT, "faster"),
    ]
    back = diff(real("slow-consumer"), real("slow-producer"))
    assert (back.kernels[0].verdict, back.regressions) == ("faster", ())


@pytest.mark.parametrize(
    ("ns", "cycles", "threshold", "verdict", "fails"),
    [
        (1.05, 1.05, 0.03, "slower", True),
        (1.05, 1.05, 0.06, "slower", False),
        (1.02, 1.02, 0.01, "slower", True),
        (1.005, 1.005, 0, "same", False),
        (1.2, 1, 0.03, "unclear", False),  # a slower clock
        (1, 1.2, 0.03, "unclear", False),  # a faster clock, waiting for memory
        (1.2, 0.8, 0.03, "unclear", False),
        (0.9, 0.9, 0.03, "faster", False),
    ],
)
def test_time_and_cycles_must_both_pass_threshold_and_noise(ns, cycles, threshold, verdict, fails):
    result = tp.diff(real(), stretched(real(), ns, cycles), threshold)
    (kernel,) = result.kernels
    assert (kernel.verdict, bool(result.regressions)) == (verdict, fails)
    assert (kernel.time_ns.fraction, kernel.cycles.fraction) == pytest.approx(
        (ns - 1, cycles - 1), abs=1e-4
    )
    assert ("the SM clock moved" in str(result)) == (ns != cycles)
    assert ns == cycles or not kernel.changed


def test_several_launches_give_a_median_and_their_spread():
    steady = launches(1.5, 1, 1.001, 0.999, 1)  # the first is cold
    result = tp.diff(steady, launches(1.05, 1.051, 1.049))
    assert reasons(result) == [("gemm_kernel", "slower")]
    assert result.kernels[0].time_ns.old == real().span_ns
    assert row(result, WAIT).count.old == 256
    assert "medians of 5 and 3" in str(result)

    for old in (steady, real()):
        result = diff(old, launches(0.95, 1.05, 1.15))
        assert (result.kernels[0].verdict, result.regressions) == ("same", ())
        assert warns(result, "its launches vary")


def test_only_the_plain_builds_spills_fail():
    result = diff(real(), rebuilt(real(), registers=255, spill_bytes=24, blocks_per_sm=2))
    assert reasons(result) == [("gemm_kernel", "spills")]
    line = "registers 168 -> 255, spills 0 -> 24 B, shared memory 229440 B, blocks per SM 1 -> 2"
    assert line in str(result)
    assert not diff(rebuilt(real(), spill_bytes=24), real()).regressions
    assert not diff(real(), rebuilt(real(), registers=255)).regressions
    result = diff(real(), rebuilt(real(), "profiled", spill_bytes=8))
    assert not result.regressions
    assert warns(result, "the probes add 0 B of spills, then 8 B")


def test_kernels_match_by_rank_and_name():
    def job(*kernels):
        return in_turn(*(relaunched(stretched(real(), f), kernel=k, rank=r) for k, r, f in kernels))

    old = job(("a", 0, 1), ("a", 1, 2), ("b", 0, 1))
    result = tp.diff(old, job(("c", 0, 0.1), ("a", 1, 2), ("a", 0, 1.5)))
    assert [(it.kernel, it.verdict) for it in result.kernels] == [
        ("rank 0: b", "removed"),
        ("rank 0: a", "slower"),
        ("rank 0: c", "added"),
        ("rank 1: a", "same"),
    ]
    assert reasons(result) == [("rank 0: b", "vanished"), ("rank 0: a", "slower")]


def test_grids_of_one_kernel_are_kept_apart():
    small, large = real(), real("few-stages-summary")
    result = tp.diff(in_turn(small, large), in_turn(stretched(large, 1.1), small))
    assert reasons(result) == [("gemm_kernel (132 blocks)", "slower")]


def test_a_launch_without_lanes_has_not_vanished():
    (launch,) = real().trace.launches
    old = in_turn(real(), relaunched(real(), kernel="b"))
    result = diff(old, edited(real(), launches=(launch, replace(launch, kernel="b"))))
    assert ([it.verdict for it in result.kernels], result.regressions) == (["same", "unknown"], ())
    assert warns(result, "b: the new capture has no whole launch")


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda it: relaunched(it, kernel="other"), "gemm_kernel is compared with other"),
        (lambda it: edited(it, device="H100"), "GPUs differ: NVIDIA H200, then H100"),
        (lambda it: edited(it, card=replace(it.trace.card, uuid="B")), "GPUs differ: .*then B"),
        (lambda _: real("tuned"), "modes differ: summary, then trace"),
        (lambda _: real("few-stages-summary"), "grids differ: 128 blocks, then 132"),
        (lambda it: only_blocks(it, [3]), "blocks differ: 128 of 128, then 1 of 128"),
        (lambda it: edited(it, roles=("producer", "math")), "consumer is compared with math"),
        (lambda it: edited(it, roles=("a", "b")), "the roles differ"),
        (lambda it: relaunched(it, disturbance=None), "only the old capture tells registers"),
        (lambda _: real("../capture-v1"), "only the old capture has automatic probes"),
    ],
)
def test_unlike_things_are_warned_of(change, warning):
    with pytest.warns(tp.DataWarning) as caught:
        result = tp.diff(real(), change(real()))
    assert tuple(str(it.message) for it in caught) == result.warnings
    assert re.search(f"warning: .*{warning}", str(result))


def test_lost_records_are_no_gain():
    markers = [(at * 1000, 0, (BEGIN, END)[at % 2]) for at in range(20)]
    whole = managed_capture([managed_lane(markers, 0, 30_000, steady_timer)])
    with pytest.warns(tp.DataWarning):
        cut = managed_capture([managed_lane(markers, 0, 40_000, steady_timer, room=4)])
    result = diff(whole, cut)
    found = row(result, "A")
    assert (found.verdict, found.time_ns.old, found.time_ns.new) == ("unknown", 5000, None)
    assert warns(result, "new capture: lost 16 record(s)")
    assert reasons(result) == [("kernel", "slower")]


def test_raw_buffers_are_judged_by_time_and_name():
    def capture(names, *regions):
        records = [record for it in regions for record in region(*it)]
        return tp.Capture.from_buffer(raw_buffer({0: records}), names)

    old = capture(NAMES, (1000, 11_000, 0), (11_000, 21_000, 1), (21_000, 22_000, 2))
    new = capture(
        ["B", "A", "\x1b[2J"],
        (1000, 6000, 0),
        (6000, 11_000, 0),
        (11_000, 41_000, 1),
        (41_000, 41_500, 2),
    )
    result = tp.diff(old, new)
    assert [(it.region, it.verdict, it.time_ns.change) for it in result.kernels[0].regions] == [
        ("A", "slower", 20_000),
        ("C", "removed", -1000),
        ("\x1b[2J", "added", 500),
        ("B", "count", 0),
    ]
    assert (reasons(result), result.kernels[0].cycles) == ([("kernel", "slower")], None)
    assert "\x1b" not in str(result)


def test_a_raw_buffer_that_lost_its_end_cannot_pass():
    records = [*region(1000, 2000), (5, OVERFLOW_EVENT, FINALIZE)]
    with pytest.warns(tp.DataWarning):
        cut = tp.Capture.from_buffer(raw_buffer({0: records}), NAMES)
    with pytest.raises(tp.TraceError, match="no kernel has a time in both captures: lost 5"):
        tp.diff(cut, cut)


def test_a_moved_and_edited_source_keeps_its_rows():
    def move(frame):
        return Frame("new.py", frame.line + 7, frame.text.replace("pending=1", "pending=2"))

    result = tp.diff(real(), moved(stretched(real(), 1.5), move))
    assert all(it.old_name and it.new_name for it in result.kernels[0].regions)
    assert row(result, "new.py:184 ring.wait()").time_ns.fraction == pytest.approx(0.5, abs=1e-3)
    assert re.search(r"new.py:184 ring.wait\(\) +gemm.py:177 +slower", str(result))
    edit = row(result, "new.py:190 wgmma_wait(pending=2)")
    assert edit.was == "gemm.py:183 wgmma_wait(pending=1)"


def test_a_site_without_probes_is_not_removed():
    trace = real().trace
    kept = np.array([site.name != WAIT for site in trace.sites])[trace.sums.site]
    sums = trace.sums.take(kept)
    found = row(tp.diff(real(), edited(real(), sums=sums)), WAIT)
    assert (found.verdict, found.note) == ("removed", "not reached")
    places = tuple(replace(it, skipped="why") if it.region == WAIT else it for it in trace.places)
    found = row(tp.diff(real(), edited(real(), sums=sums, places=places)), WAIT)
    assert (found.verdict, found.note) == ("unknown", "no probes")


def sites(*chains):
    """A chain is "caller > helper > text", after "kind: " unless it is an mbarrier wait."""
    found = []
    for line, chain in enumerate(chains, 1):
        kind, _, texts = chain.rpartition(": ")
        frames = tuple(Frame("k.py", line, text) for text in texts.split(" > "))
        found.append(Place(str(line - 1), kind or "mbarrier", frames, automatic=True))
    return found


def numbers(pairs):
    return {int(a.region): int(b.region) for a, b in pairs}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (["a.wait()", "b.wait()"], ["b.wait()", "c.wait()", "a.wait()"], {0: 2, 1: 0}),
        (["w()", "x()", "w()"], ["x()", "w()", "w()"], {0: 1, 1: 0, 2: 2}),
        (["f() > w()", "g() > w()"], ["g() > w()", "f() > w()"], {0: 1, 1: 0}),
        (["wgmma: wait()"], ["wait()"], {}),
        (["ring.wait(0)"], ["ring.wait(stage)"], {0: 0}),
        (["ring.wait(0)"], ["ring.wait(1)", "ring.wait(2)"], {}),
        (["ring.wait(1)", "ring.wait(2)"], ["ring.wait(0)"], {}),
        (["ring.wait()"], ["ring.acquire()"], {}),
        (["w()"], ["helper() > w()"], {0: 0}),
        (["f(x) > w()", "f(x) > w()"], ["f(y) > w()", "f(y) > w()"], {0: 0, 1: 1}),
        (
            ["run() > load(q) > w()", "run() > load(k) > w()"],
            ["run(1) > load(k) > w()", "run(1) > load(q) > w()"],
            {0: 1, 1: 0},
        ),
        (
            ["load(q) > ring.wait()", "load(k) > ring.wait()"],
            ["load(k) > ring.wait(s)", "load(q) > ring.wait(s)"],
            {0: 1, 1: 0},
        ),
        (["f(x) > ring.wait()"], ["f(y) > ring.wait(y)"], {0: 0}),
    ],
)
def test_sites_match_by_kind_and_text(old, new, expected):
    pairs, guesses = match_places(sites(*old), sites(*new))
    assert (numbers(pairs), guesses) == (expected, [])


def test_an_inserted_twin_is_told_by_the_lines_around_it():
    def file(*lines):
        waits = [place for place in sites(*lines) if place.frames[0].text == "w()"]
        return waits, [Source("k.py", "\n".join(lines))]

    old, old_source = file("a", "b", "w()", "c", "d", "w()", "e")
    new, new_source = file("x", "w()", "y", "a", "b", "w()", "c", "d", "w()", "e")
    pairs, guesses = match_places(old, new, old_source, new_source)
    assert (numbers(pairs), guesses) == ({2: 5, 5: 8}, [])
    pairs, guesses = match_places(old, new)
    assert numbers(pairs) == numbers(guesses) == {2: 1, 5: 5}


def test_real_sites_match_in_any_order():
    places, draw = list(real("tuned").trace.places), random.Random(0)
    for _ in range(20):
        kept = draw.sample(places, draw.randrange(1, len(places)))
        pairs, _ = match_places(places, [replace(it, region=f"new {it.region}") for it in kept])
        assert len(pairs) == len(kept)
        assert all([f.text for f in a.frames] == [f.text for f in b.frames] for a, b in pairs)


def test_counters_that_changed_are_shown():
    metrics = (Metric("read", "byte", "DRAM read"), Metric("busy", "percent"), Metric("n", ""))

    def counted(read, busy, plain_us, cache="cold"):
        own = CounterRange(("gemm_kernel",), {"read": read, "busy": busy, "n": None})
        other = CounterRange(("other",), {"read": 1, "busy": read, "n": 1})
        counters = Counters(metrics, (other, own), "H200", "user", 1, cache)
        return edited(real(), counters=counters, slowdown=Slowdown(plain_us, 200))

    result = tp.diff(counted(1e6, 2.0, 100), counted(3e6, 2.5, 101))
    assert [it.metric.name for it in result.kernels[0].metrics] == ["read"]
    assert re.search(r"DRAM read +read +1.00 MB +3.00 MB +\+200.0%", str(result))
    assert "1 metric(s) unchanged" in str(result)
    assert "without probes: 100.00 us -> 101.00 us (+1.0%)" in str(result)
    assert warns(diff(counted(1, 1, 1), counted(1, 1, 1, "warm")), "the methods differ")


@pytest.mark.parametrize("threshold", [-1, float("nan"), float("inf"), "3", None, True])
def test_bad_arguments_are_refused(threshold):
    with pytest.raises(tp.Error, match="threshold is a fraction"):
        tp.diff(real(), real(), threshold)
    with pytest.raises(tp.Error, match="two captures"):
        tp.diff(real(), threshold)


def test_a_percentage_for_a_fraction_is_warned_of():
    with pytest.warns(tp.DataWarning, match="3 means 300%"):
        tp.diff(real(), real(), 3)


def test_the_commands_exit_codes(capsys, tmp_path):
    fast, slow = path("slow-producer"), path("slow-consumer")
    assert main(["diff", fast, slow]) == 1
    assert "regression: gemm_kernel is slower: 81.33 us -> 89.79 us" in capsys.readouterr().out
    assert main(["diff", fast, slow, "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == diff(tp.load(fast), tp.load(slow)).to_dict()
    assert main(["diff", fast, slow, "--threshold", "15%"]) == main(["diff", slow, fast]) == 0
    capsys.readouterr()
    (tmp_path / "cut.tirxprof").write_bytes(b"PK")
    for arguments in (
        [slow, "--threshold", "nan"],
        [slow, "--threshold", "much"],
        [tmp_path / "missing.tirxprof"],
        [tmp_path / "cut.tirxprof"],
        [DATA / "benchmark-v1.json"],
    ):
        assert main(["diff", fast, *map(str, arguments)]) == 2
        out, err = capsys.readouterr()
        assert (out, err[:7], err.count("\n")) == ("", "error: ", 1)


def test_the_command_loads_neither_tvm_nor_torch():
    code = (
        "import sys; from tirx_prof.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'tvm', 'torch'} & set(sys.modules)"
    )
    done = python("-c", code, "diff", path("tuned-summary0"), path("tuned-summary1"))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_regression_fails_though_nobody_reads_it():
    reader, writer = os.pipe()
    os.close(reader)
    files = path("slow-producer"), path("slow-consumer")
    command = [sys.executable, "-m", "tirx_prof.cli", "diff", *files]
    done = subprocess.run(command, stdout=writer, env=environment(), check=False)
    os.close(writer)
    assert done.returncode == 1
