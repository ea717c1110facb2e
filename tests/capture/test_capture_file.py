import dataclasses
import json
import random
import zipfile

import numpy as np
import pytest

import tirx_prof as tp
from tests.report.subjects import transposition
from tests.support.commands import ROOT
from tests.support.programs import model

VERSION_1 = ROOT / "tests" / "data" / "capture-v1.tirxprof"
VERSION_2 = VERSION_1.with_name("capture-v2.tirxprof")
VERSION_3 = VERSION_1.with_name("capture-v3.tirxprof")


def rewritten(path, change):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(path, "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        change(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return path


def plain(recording):
    return json.loads(json.dumps(dataclasses.asdict(recording), default=np.ndarray.tolist))


def test_a_capture_of_format_1_opens_whole():
    capture = tp.load(VERSION_1)
    assert (capture.trace.device, len(capture.trace.lanes), len(capture.trace.records)) == (
        "NVIDIA H200",
        384,
        26112,
    )
    load = capture.summary().row("load", "producer")
    assert (load.count, load.total_ns, load.total_cycles) == (2048, 226537, 389489)
    events = capture.events()
    assert sorted(set(events["value"][events["region"] == "tile"])) == list(range(128))
    assert capture.disturbance["gemm_kernel"].profiled.shared_bytes == 232384


def test_a_capture_of_format_2_opens_whole(tmp_path):
    capture = tp.load(VERSION_2)
    assert (len(capture.trace.lanes), len(capture.trace.records)) == (256, 512)
    assert capture.counters["row_sums_kernel"]["smsp__inst_executed.sum"] == 232256
    assert (capture.samples.total, capture.trace.card.sm_count) == (2658, 132)
    assert capture.trace.places[-1].frames[-1].text == "T.cuda.cta_sync()"
    capture.save(tmp_path / "again")
    again = tp.load(tmp_path / "again")
    assert again.summary().to_dict() == capture.summary().to_dict()
    assert (again.trace.places, again.trace.sources) == (
        capture.trace.places,
        capture.trace.sources,
    )


@pytest.mark.filterwarnings("ignore:.*not of the whole grid")
def test_a_capture_of_format_3_opens_whole(tmp_path):
    capture = tp.load(VERSION_3)
    assert (len(capture.recording.program.launches), len(capture.recording.traces)) == (86, 2)
    first = capture.diagnose()[0]
    assert (first.kind, first.basis, first.frames[-1].line) == ("uncoalesced", "measured", 21)
    assert first.share == pytest.approx(1 - 17.34 / 260.51, abs=1e-3)
    capture.save(tmp_path / "again")
    assert plain(tp.load(tmp_path / "again").recording) == plain(capture.recording)


def test_a_capture_of_format_4_opens_whole(tmp_path):
    capture = tp.load(VERSION_3.with_name("capture-v4.tirxprof"))
    (trace,) = capture.recording.traces
    assert trace.launches[0].slowdown.fraction == pytest.approx(0.0442, abs=1e-4)
    assert trace.examination.tracks.mean("DRAM") == pytest.approx(29.4, abs=0.1)
    assert len(trace.examination.sampled_waits) == 4
    capture.save(tmp_path / "again")
    assert plain(tp.load(tmp_path / "again").recording) == plain(capture.recording)


def test_a_program_is_saved_whole(tmp_path):
    ranks = [model(0).capture(), model(1, fault="tuned").capture()]
    merged = tp.merge([*ranks, transposition()])
    merged.save(tmp_path / "program.tirxprof")
    assert plain(tp.load(tmp_path / "program.tirxprof").recording) == plain(merged.recording)


def test_saving_loses_nothing_and_is_compact(tmp_path):
    capture = tp.load(VERSION_1)
    capture.save(tmp_path / "again")
    again = tp.load(tmp_path / "again")
    assert again.summary().to_dict() == capture.summary().to_dict()
    for name, column in capture.events().items():
        np.testing.assert_array_equal(again.events()[name], column)
    assert (tmp_path / "again").stat().st_size < 3 * len(capture.trace.records)


def test_cut_or_damaged_files_are_refused_by_name(tmp_path):
    draw, content, path = random.Random(0), VERSION_1.read_bytes(), tmp_path / "hurt.tirxprof"
    whole = tp.load(VERSION_1).summary().to_dict()
    for length in (0, 1, 30, 5000, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(tp.TraceError, match=r"hurt\.tirxprof is cut short or damaged"):
            tp.load(path)
    refusals = []
    for _ in range(150):
        damaged = bytearray(content)
        damaged[draw.choice([draw.randrange(len(content)), -draw.randrange(1, 1200)])] ^= (
            1 << draw.randrange(8)
        )
        path.write_bytes(damaged)
        try:
            assert tp.load(path).summary().to_dict() == whole  # such as a changed date in the zip
        except tp.TraceError as error:
            refusals.append(str(error))
    assert len(refusals) > 75
    assert all("hurt.tirxprof" in refusal for refusal in refusals)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=5), "format 5.*upgrade"),
        (lambda m: m["rows"].update(records=10**12), "claims 1000000000000 records"),
        (lambda m: m["rows"].update(records=10**8), "length of records"),
        (lambda m: m.update(regions=["one"]), "wrong region"),
        (lambda m: m.update(regions="abcdefgh"), "wrong field"),
        (lambda m: m.update(launches=[]), "wrong launch"),
        (lambda m: m.pop("roles"), "damaged"),
    ],
)
def test_a_manifest_that_does_not_fit(tmp_path, change, message):
    with pytest.raises(tp.TraceError, match=message):
        tp.load(rewritten(tmp_path / "c.tirxprof", change))


def test_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for name, message in (
        ("notes.txt", "not a tirx-prof capture"),
        ("gone", "No such file"),
        (".", "directory"),
    ):
        with pytest.raises(tp.TraceError, match=message):
            tp.load(tmp_path / name)
