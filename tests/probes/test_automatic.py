import pytest

import tirx_prof as tp
from tests.support import faults, foreign, subjects
from tirx_prof.capture.places import Group
from tirx_prof.kernels import gemm

pytestmark = pytest.mark.compiler
WAYS = {
    **dict.fromkeys(("block", "named", "inline", "vote"), "barrier"),
    **dict.fromkeys(("mbarrier", "try"), "mbarrier"),
    "cluster": "cluster",
    "flag": "poll",
}


def auto(kernel, mode="trace", arch="sm_90a", **options):
    return tp.profile(kernel, mode, auto=True, arch=arch, **options)


def lanes_of(profiled):
    (plan,) = profiled._probed.instrumented.kernels
    roles = profiled._probed.instrumented.roles
    return [(roles[role], lane) for role, lane in zip(plan.roles, plan.lanes, strict=True)]


@pytest.mark.filterwarnings("error::tirx_prof.CompileWarning")
@pytest.mark.parametrize(("how", "kind"), WAYS.items())
def test_each_way_to_wait_is_found_and_none_is_timed_early(how, kind):
    profiled = auto(foreign.late_warpgroup(how), exclude="arrival")
    _, wait = profiled.places
    assert wait.kind == kind
    assert wait.region == f"foreign.py:{wait.frames[0].line} {wait.frames[0].text}"
    source = profiled._probed._sources[0].text.split("\n")
    assert source[wait.frames[0].line - 1].endswith("# the wait")


def test_the_gemms_roles_and_sites():
    profiled = auto(gemm.make_kernel(gemm.Config(), faults.unmarked), "summary")
    consumer = ("products", "stores")
    assert lanes_of(profiled) == [
        ("producer", Group(0, ("loads",))),
        ("consumer", Group(160, consumer)),
        ("consumer", Group(288, consumer)),
    ]
    found = {place.frames[-1].text: (place.kind, place.drains) for place in profiled.places}
    assert found["ring.wait()"] == found["ring.acquire()"] == ("mbarrier", False)
    assert found["wgmma_wait(pending=1)"] == ("wgmma", False)
    assert found["wgmma_wait()"] == ("wgmma", True)
    assert found["acc.store.step()"] == ("cp.async.bulk", False)
    (plan,) = profiled._probed.instrumented.kernels
    assert not [
        name for name in plan.regions if "barrier" in name
    ]  # most launches never come there
    assert "serialized" not in profiled.artifact.ptxas_log


def test_the_thread_that_really_runs_a_role_records_it():
    assert [lane.thread for _, lane in lanes_of(auto(foreign.warp_roles()))] == [32, 127]
    every = auto(foreign.late_warpgroup("block"), lanes="warp")
    assert [lane.thread for _, lane in lanes_of(every)] == list(range(0, 256, 32))


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_blackwell(mode):
    profiled = auto(foreign.blackwell(), mode, "sm_100a", hang_timeout=1)
    assert [(role, lane.thread) for role, lane in lanes_of(profiled)] == [
        ("epilogue", 0),
        ("MMA issuer", 160),
        ("loader", 224),
    ]
    committed = {it.frames[0].text.partition("(")[0] for it in profiled.places if it.drains}
    commits = {"loads.empty.arrive", "results.full.arrive"} if mode == "trace" else set()
    assert committed >= {"loads.full.wait", *commits}
    assert "loads.full.arrive" not in committed
    assert "tcgen05" in {place.kind for place in profiled.places}
    assert "tcgen05.mma" in profiled.artifact.ptx


def test_tile_primitives_iket_and_the_authors_regions():
    assert [place.kind for place in auto(foreign.tiles()).places] == ["tile", "barrier"] * 2 + [
        "tile"
    ]
    assert auto(foreign.annotated()).regions == ["all", "step", "bar.sync"]
    line = subjects.line_of("planted: barrier")
    both = auto(subjects.planted("barrier")).regions
    assert both == ["mix", "slow", f"subjects.py:{line} T.cuda.cta_sync()"]


@pytest.mark.parametrize("style", ["launched", "bound"])
def test_kernels_without_a_device_entry(style):
    assert [place.kind for place in auto(foreign.thread_axes(style)).places] == ["barrier"]


def test_a_kernel_without_a_wait_still_shows_its_blocks():
    assert auto(subjects.scale(marked=False)).regions == ["scale_kernel"]


def test_a_site_that_cannot_be_wrapped_is_listed():
    with pytest.warns(tp.CompileWarning, match=r"syncthreads_or.*skipped, as it is a condition"):
        profiled = auto(foreign.awkward())
    assert (len(profiled.skipped), len(profiled.regions)) == (1, 1)


def test_filters():
    kernel = foreign.late_warpgroup("mbarrier")

    def texts(**options):
        return [place.frames[-1].text[:14] for place in auto(kernel, **options).places]

    assert texts(include="ring.full", exclude="arrive") == ["ring.full.wait"]
    assert texts(include="mbarrier") == ["ring.full.wait"]
    line = auto(kernel, exclude="arrival").places[0].frames[0].line
    assert texts(include=[f"foreign.py:{line}", "full.arrive"]) == [
        "T.cuda.cta_syn",
        "ring.full.arri",
    ]
    assert texts(include=lambda place: place.kind == "barrier") == ["T.cuda.cta_syn"]
    with pytest.warns(tp.CompileWarning, match="leave no automatic region"):
        texts(include="no such thing")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"include": "wait"}, "auto=True"),
        ({"auto": True, "exclude": [7]}, "exclude is a string"),
        ({"auto": True, "lanes": "thread"}, 'lanes is "warp"'),
        ({"auto": True, "hang_timeout": float("nan")}, "positive number of seconds"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(tp.MarkerError, match=cause):
        tp.profile(subjects.scale(), **options)
