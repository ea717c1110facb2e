import functools
import time

import numpy as np
import pytest
import torch
import tvm

import tirx_prof as tp
from tests.support import subjects
from tirx_prof.cupti import ActivityTrace

pytestmark = pytest.mark.gpu
ALL_SHARED_BYTES = 227 * 1024


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


@functools.cache
def counter(storage):
    if storage == "idle warp":
        return tp.profile(subjects.counter_with_idle_warps())
    if storage == "shared":
        return tp.profile(subjects.counter())
    with pytest.warns(tp.CompileWarning, match="straight to global memory"):
        return tp.profile(subjects.counter(ALL_SHARED_BYTES))


@functools.cache
def spinner():
    return tp.profile(subjects.spinner())


def spin(profiled, lengths, blocks=1):
    lengths = integers(*lengths, dtype=torch.int64)
    spun = torch.zeros_like(lengths)
    return profiled(lengths, spun, blocks), spun.cpu().numpy()


@pytest.mark.parametrize("storage", ["shared", "idle warp", "global"])
@pytest.mark.parametrize("counts", [(1, 0), (61, 62), (63, 64), (127, 300), (100_001, 5)])
@pytest.mark.smoke(counts=(127, 300))
def test_every_record_arrives_in_order_and_the_kernel_runs_once(storage, counts):
    runs = integers(0)
    capture = counter(storage)(integers(*counts), runs, 3)
    assert capture.disturbance["counter_kernel"].storage == storage.replace("idle warp", "shared")
    assert capture.lost == 0
    assert runs.item() == 1
    expected = np.concatenate([np.arange(count) for count in counts] * 3)
    np.testing.assert_array_equal(capture.events()["value"], expected)


@pytest.mark.parametrize("storage", ["shared", "idle warp", "global"])
def test_room_for_eight(storage):
    for written in (7, 8):
        capture = counter(storage)(integers(written, 0), integers(0), 1, max_records=8)
        assert (capture.lost, len(capture.events()["value"])) == (0, written)
    for written in (9, 100_000):
        with pytest.warns(tp.DataWarning, match=f"lost {written - 8} record"):
            capture = counter(storage)(integers(written, 3), integers(0), 1, max_records=8)
        assert capture.events()["value"].tolist() == [*range(8), *range(3)]
        assert capture.lanes()["lost"].tolist() == [written - 8, 0]


def test_an_earlier_launch_never_shows():
    counter("shared")(integers(50, 50), integers(0), 8)
    capture = counter("shared")(integers(2, 0), integers(0), 2)
    assert capture.lanes()["records"].tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize("blocks", [range(5, 9), [999_999, 3, 70_000], range(0, 10**9, 250_000)])
@pytest.mark.parametrize("storage", ["shared", "idle warp"])
def test_chosen_blocks_of_a_million(blocks, storage):
    capture = counter(storage)(integers(1, 0), integers(0), 10**6, blocks=blocks)
    assert capture.events()["block"].tolist() == sorted(b for b in blocks if b < 10**6)


def test_a_grid_beyond_memory_is_refused_before_it_runs():
    runs = integers(0)
    started = time.perf_counter()
    with pytest.raises(tp.TraceError, match=r"need \d+\.\d TiB.*fewer blocks.*summary"):
        counter("shared")(integers(1, 1), runs, 10**6, max_records=10**5)
    assert time.perf_counter() - started < 5
    assert runs.item() == 0


def test_the_profiled_artifact_alone_runs_and_records_nothing():
    runs = integers(0)
    counter("shared").artifact(integers(500, 500), runs, 4)
    assert runs.item() == 1


@pytest.mark.alone
@pytest.mark.parametrize("mode", ["trace", "summary"])
@pytest.mark.smoke(mode="trace")
def test_known_cycles_read_true(mode):
    profiled = tp.profile(subjects.twin_spins(), mode)
    bare = torch.zeros(50, dtype=torch.int64, device="cuda")
    for cycles in (0, 200, 1000, 10_000, 1_000_000):
        measured = profiled(bare, cycles).summary().row("spin").mean_cycles
        print(f"{mode}: {measured:.0f} cycles; between bare reads {bare.double().mean():.0f}")
        assert measured == pytest.approx(bare.double().mean().item(), rel=0.02, abs=20)
        assert measured == pytest.approx(cycles, rel=0.02, abs=150)


@pytest.mark.alone
def test_five_seconds_agree_with_the_global_timer():
    lengths = [10_000, 100_000_000, 50_000, 4_900_000_000, 10_000]
    capture, spun = spin(spinner(), lengths)
    np.testing.assert_allclose(capture.events()["duration_ns"], spun, rtol=0.01, atol=100)
    assert capture.events()["duration_cycles"][3] > 1 << 32


@pytest.mark.alone
def test_the_span_agrees_with_the_kernels_duration():
    profiled = spinner()
    spin(profiled, [1000])
    with ActivityTrace() as trace:
        capture, _ = spin(profiled, [100_000] * 3, blocks=132)
    (kernel,) = (k for k in trace.kernels if k.name == "spinner_kernel")
    assert capture.span_ns == pytest.approx(kernel.duration_ns, rel=0.01)


@pytest.mark.alone
def test_the_second_wave_follows_the_first_on_its_sms():
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    profiled = tp.profile(subjects.spinner(shared_bytes=150_000))
    lanes = spin(profiled, [20_000], blocks=2 * sms)[0].lanes()
    order = np.lexsort((lanes["start_ns"], lanes["sm"]))
    sm, start, end = (lanes[name][order].reshape(sms, 2) for name in ("sm", "start_ns", "end_ns"))
    assert (sm[:, 0] == sm[:, 1]).all()
    assert (start[:, 1] >= end[:, 0]).all()
    assert start[:, 0].max() < 10_000 < 20_000 < start[:, 1].min()


@pytest.mark.parametrize("wide", [0, -1, (1 << 63) - 1, -(1 << 63), 1 << 51])
def test_nesting_overlap_and_values(wide):
    events = tp.profile(subjects.shapes())(integers(0), wide, -5).events()
    assert events["region"].tolist() == ["outer", "outer", '"<b>é漢</b>\\', "A", "B"]
    assert events["depth"].tolist() == [0, 1, 2, 0, 0]
    assert events["value"][events["has_value"]].tolist() == [wide, -5, (1 << 32) - 5]
    assert (events["duration_cycles"] >= [4000, 2000, 0, 4000, 4000]).all()


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_jumps_close_their_regions(mode):
    summary = tp.profile(subjects.jumps(), mode)(integers(0, 0)).summary()
    assert {row.region: row.count for row in summary} == {"all": 2, "step": 4 + 3, "inner": 3 + 2}
    assert 0 < summary.row("step").self_ns < summary.row("step").total_ns


@pytest.mark.parametrize(
    ("options", "threads", "roles"),
    [
        ({}, [0], ["first"]),
        ({"leader": lambda t: t == 70}, [70], ["warpgroup 0"]),
        ({"lanes": "warp"}, [0, 32, 64, 96], ["first", "warp 1", "warp 2", "warp 3"]),
        (
            {"group": lambda t: t // 48, "num_groups": 3, "leader": lambda t: t % 48 == 1},
            [1, 49, 97],
            ["first", "group 1", "group 2"],
        ),
    ],
)
def test_lanes_and_leaders(options, threads, roles):
    events = tp.profile(subjects.lanes(**options))(integers(*range(128))).events()
    assert events["value"].tolist() == threads * 2
    assert events["role"].tolist() == roles * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"leader": lambda t: t < 3}, "has 3 recording threads"),
        ({"leader": lambda t: t == 500}, "no lane was recorded"),
        ({"group": lambda t: t, "num_groups": 2, "leader": True}, "not below num_groups=2"),
    ],
)
def test_wrong_lanes_are_named(options, message):
    with pytest.raises(tp.MarkerError, match=message):
        tp.profile(subjects.lanes(**options))(integers(*range(128)))


def test_cubes_clusters_and_several_kernels():
    profiled = tp.profile(subjects.two_kernels())
    capture = profiled["pair"](integers(0))
    events = capture.events()
    assert events["launch"].tolist() == [0] * 24 + [1] * 6 + [2] * 6
    assert (
        events["value"].tolist() == events["block"].tolist() == [*range(24), *range(6), *range(6)]
    )
    assert events["start_ns"][:24].max() < events["start_ns"][24:30].min()
    assert capture.summary().row("cluster").count == 12

    for length in (1000, 70_000):
        a = torch.randn(length, device="cuda")
        b = torch.empty_like(a)
        assert len(profiled["scale"](a, b).events()["value"]) == 2 * -(-length // 256)
        assert torch.equal(b, 2 * a)


def test_tvm_tensors_and_side_streams():
    profiled = tp.profile(subjects.scale())
    a, b = (tvm.runtime.tensor(np.ones(512, "float32"), tvm.cuda()) for _ in range(2))
    assert len(profiled(a, b).events()["region"]) == 4
    assert (b.numpy() == 2).all()
    with torch.cuda.stream(torch.cuda.Stream()):
        ones = torch.ones(512, device="cuda")
        assert len(profiled(ones, torch.empty_like(ones)).events()["region"]) == 4
    with pytest.raises(tp.Error, match="float32"):
        profiled(ones.half(), ones)


@pytest.mark.alone
def test_slowdown_is_measured_only_on_request():
    assert counter("shared")(integers(5, 5), integers(0), 1).slowdown is None
    capture = counter("shared")(integers(5000, 5000), integers(0), 1, slowdown=True)
    assert capture.slowdown.profiled_us > capture.slowdown.plain_us > 0
    assert len(capture.events()["value"]) == 10_000
