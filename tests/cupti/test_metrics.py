import types

import pytest

import tirx_prof as tp
from tirx_prof.cli import main
from tirx_prof.cupti import PRESETS, CuptiError, library
from tirx_prof.cupti.hardware import check_support
from tirx_prof.cupti.metrics import Catalog


@pytest.fixture
def hopper():
    try:
        library.library()
    except CuptiError as error:
        pytest.skip(str(error))
    with Catalog("GH100") as catalog:
        yield catalog


@pytest.mark.parametrize("preset", PRESETS)
def test_hopper_has_every_preset_whole(hopper, preset):
    found, lacking = hopper.resolve(preset.replace("-", " ").title())
    assert ([metric.name for metric in found], lacking) == (list(PRESETS[preset]), [])
    assert hopper.schedule([metric.name for metric in found])[1] >= 1


def test_what_another_chip_lacks_of_a_preset_is_named(hopper):
    with Catalog("ga100") as ampere:
        assert ["gmma" in name for name in ampere.resolve("stalls")[1]] == [True]


def test_names_presets_and_bare_names_mix(hopper):
    found, _ = hopper.resolve(["tensor, dram__bytes_read", "gpu__time_duration.sum"])
    assert [(m.name, m.unit) for m in found[len(PRESETS["tensor"]) :]] == [
        (f"dram__bytes_read.{rollup}", "byte") for rollup in ("sum", "avg", "min", "max")
    ]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("dram_bytes_read.sum", "did you mean dram__bytes_read.sum"),
        ("dram__bytes_read.summ", "did you mean dram__bytes_read.sum"),
        ("DRAM__BYTES_READ.SUM", "did you mean dram__bytes_read.sum"),
        ("ocupancy", "did you mean occupancy"),
        ("launch__registers_per_thread", "not a hardware counter"),
        pytest.param("x." * 10**6, "`tirx-prof metrics` lists them", id="huge"),
        ("", "at least one metric"),
        (7, "named by a string"),
    ],
)
def test_a_wrong_name_gets_a_hint(hopper, name, hint):
    with pytest.raises(tp.Error, match=hint):
        hopper.resolve(name)


def test_search(hopper, capsys):
    found = {it.name: it for it in tp.list_metrics("Bytes read from DRAM", "GH100")}
    assert (found["dram__bytes_read"].kind, found["dram__bytes_read"].unit) == ("counter", "byte")
    assert len(found) < 20 < len(tp.list_metrics(chip="GH100"))
    assert main(["metrics", "dram__bytes_read", "--suffixes", "--chip", "GH100"]) == 0
    assert "dram__bytes_read.sum.per_second\n" in capsys.readouterr().out
    assert main(["metrics", "dram__byts"]) == main(["metrics", "--chip", "Z80"]) == 2
    errors = capsys.readouterr().err
    assert "try dram__bytes" in errors
    assert "It knows GV100" in errors


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranges": "user", "replay": "kernel"}, 'need replay="user"'),
        ({"cache": "cold"}, 'need replay="user"'),
        ({"replay": "user", "started": False}, "can be stopped"),
        ({"ranges": "auto"}, '"kernel" or "user"'),
        ({"max_ranges": 0}, "positive"),
        ({"device": "cuda:0"}, "index of a GPU"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options, cause):
    with pytest.raises(CuptiError, match=cause):
        tp.CounterSession(**options)


def test_a_wrong_period_is_refused():
    with pytest.raises(CuptiError, match="power of two"):
        tp.SamplingSession(1000)


def test_an_unsupported_gpu_gets_its_remedy():
    levels = dict.fromkeys(("architecture", "sli", "confidentialCompute", "cmp", "wsl"), 3)
    check_support(types.SimpleNamespace(isSupported=3, vGpu=3, **levels))
    with pytest.raises(CuptiError, match=r"virtual GPU.*administrator.*tracing"):
        check_support(types.SimpleNamespace(isSupported=1, vGpu=2, **levels))
