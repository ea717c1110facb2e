"""Counters and samples that were recorded on a GPU, and the mapping of samples on a real cubin."""

import collections
import json
import re

import pytest

import tirx_prof as tp
from examples.unmodified import row_sums
from tests.support.commands import ROOT
from tirx_prof.cli import main
from tirx_prof.codegen.cubin import disassemble
from tirx_prof.cupti.attribution import attribute

RECORDED = ROOT / "tests" / "data" / "capture-v2.tirxprof"


def test_counters_come_as_a_table_a_dict_and_json(tmp_path):
    counters = tp.load(RECORDED).counters
    assert re.search(r"DRAM read +dram__bytes_read.sum +2\.32 MB", str(counters))
    counters.to_json(tmp_path / "counters.json")
    assert json.loads((tmp_path / "counters.json").read_text()) == counters.to_dict()
    assert counters.to_dict()["ranges"][0]["values"] == counters[0].values


@pytest.mark.parametrize(
    ("level", "line"),
    [
        ("python", r"35\.3% +25 +parts\[thread\] \+= A\[.* long_scoreboard 91%"),
        ("cuda", r"35\.3% +79 +parts_ptr\[.* long_scoreboard 91%"),
        ("sass", r"0x0270 +FADD.* long_scoreboard 92% +unmodified.py:25"),
    ],
)
def test_a_listing_has_each_line_s_share_and_explains_the_reasons(level, line, capsys):
    assert main(["report", str(RECORDED), "--stalls", level]) == 0
    listing = capsys.readouterr().out
    assert re.search(line, listing)
    assert re.search("long_scoreboard +waits for global or local memory", listing)


def test_the_diagnosis_finds_a_stalled_line_that_is_no_wait():
    stalls = [it for it in tp.load(RECORDED).diagnose() if it.kind == "stall"]
    assert [it.frames[-1].text.split()[0] for it in stalls] == ["parts[thread]", "parts[0]"]


@pytest.mark.parametrize("distance", [1, 2])
def test_only_a_barrier_s_own_wait_is_moved_back_to_it(distance):
    built, symbol = tp.build(row_sums, "sm_90a"), "row_sums_kernel"
    barrier = next(at for at, it in disassemble(built.cubin, symbol).items() if "BAR." in it.text)
    seen = collections.Counter(barrier=9, barrier_not_issued=4, wait=1)
    (at_barrier, after), why = attribute(
        symbol, {barrier + 16 * distance: seen}, built.cubin, [built]
    )
    assert (at_barrier.stalls, at_barrier.not_issued) == ({"barrier": 9}, {"barrier": 4})
    assert (at_barrier.frames[-1].text, after.stalls, why) == (
        "T.cuda.cta_sync()",
        {"wait": 1},
        None,
    )
