import random

import numpy as np
import pytest

import tirx_prof as tp
from tests.support.buffers import (
    BEGIN,
    END,
    INSTANT,
    managed_capture,
    managed_lane,
    paired,
    random_lane,
    region,
    rows,
    steady_timer,
)
from tirx_prof.capture.layouts import Header
from tirx_prof.capture.stand_ins import StandIn


def test_a_clock_that_changes_still_agrees_with_the_timer():
    def timer(cycles):  # 2 GHz for a second, then 1.25 GHz; it ticks every 32 ns
        ns = cycles / 2 if cycles < 2e9 else 1e9 + (cycles - 2e9) / 1.25
        return 10**18 + int(ns) // 32 * 32

    markers = [*region(1000, 2 * 10**9), *region(2 * 10**9 + 1000, 7 * 10**9, 1)]
    events = managed_capture([managed_lane(markers, 0, 7 * 10**9 + 100, timer)]).events()
    np.testing.assert_allclose(events["duration_ns"], [10**9 - 500, 4 * 10**9 - 800], atol=250)
    assert events["duration_cycles"].tolist() == [2 * 10**9 - 1000, 5 * 10**9 - 1000]


def test_short_regions_do_not_inherit_the_timers_steps():
    def timer(cycles):
        return 10**18 + int(cycles / 1.7) // 32 * 32

    markers = [
        record for start in range(100, 500_000, 1000) for record in region(start, start + 340)
    ]
    lanes = [managed_lane(markers, start, 500_000 + start, timer) for start in (0, 7, 20)]
    np.testing.assert_allclose(
        managed_capture(lanes, groups=3).events()["duration_ns"], 200, atol=2
    )


def test_sms_with_unrelated_counters_share_one_axis():
    def lane(sm, counter_at_zero, start_ns):
        first = counter_at_zero + 2 * start_ns
        timer = lambda cycles: steady_timer(cycles - counter_at_zero)  # noqa: E731
        return managed_lane(
            region(first + 200, first + 40_200), first, first + 50_000, timer, sm=sm
        )

    wrapping = (1 << 52) - 10_000  # the 32 bits of a record wrap within the region
    capture = managed_capture([lane(7, 10**15, 0), lane(3, wrapping, 500), lane(7, 10**15, 30_000)])
    assert rows(capture, "sm", "start_ns", "duration_ns") == [
        (7, 100, 20_000),
        (3, 600, 20_000),
        (7, 30_100, 20_000),
    ]


def test_a_kernel_within_one_tick_says_that_its_rate_is_assumed():
    with pytest.warns(tp.DataWarning, match="nominal clock"):
        capture = managed_capture([managed_lane(region(10, 30), 0, 40, lambda _: 10**18)])
    assert rows(capture, "duration_cycles", "duration_ns") == [(20, 10)]


def test_a_coarse_timer_is_named_for_a_short_kernel():
    lane = managed_lane(
        region(10, 30), 0, 10_000, lambda cycles: steady_timer(cycles) // 1024 * 1024
    )
    with pytest.warns(tp.DataWarning, match="only good to about 1024"):
        managed_capture([lane], tick_ns=1024)


def test_each_lane_says_from_when_it_is_incomplete():
    producer = [record for tile in range(4) for record in region(1000 * tile, 1000 * tile + 100)]
    starts = [1000 * tile + 200 * step for tile in range(4) for step in range(3)]
    consumer = [record for start in starts for record in region(start, start + 100)]
    lanes = [
        managed_lane(m, 0, 4000, steady_timer, role=role)
        for role, m in enumerate((producer, consumer), 1)
    ]
    with pytest.warns(
        tp.DataWarning, match="lost 16 .*consumer, incomplete from 550 ns; max_records=24"
    ):
        capture = managed_capture(lanes, 2, roles=("producer", "consumer"), max_records=8)
    assert capture.lanes()["recorded_until_ns"].tolist() == [2000, 550]
    assert capture.summary().row("A", "consumer").share == pytest.approx(200 / 550)


@pytest.mark.parametrize("room", range(5))
def test_a_stream_that_is_cut_anywhere_counts_its_loss(room):
    markers = [(40_000 * (index + 1), 0, INSTANT, (1 << 60) + index) for index in range(3)]
    with pytest.warns(tp.DataWarning, match=f"lost {3 - (room + 1) // 2} "):
        capture = managed_capture([managed_lane(markers, 0, 200_000, steady_timer, room=room)])
    kept = range((room + 1) // 2)  # a sync follows each
    assert capture.events()["value"].tolist() == [(1 << 60) + index for index in kept]


@pytest.mark.parametrize(
    ("field", "value", "why"), [(Header.START_SM, 9, "moved"), (Header.END_NS, 0, "left the")]
)
def test_lanes_that_cannot_be_trusted_are_named(field, value, why):
    lanes = [managed_lane(region(10, 30 + index), 0, 4000, steady_timer) for index in range(2)]
    lanes[0][0][field] = value
    with pytest.warns(tp.DataWarning, match=f"1 lane.s. {why}.*warpgroup 0 of block 0"):
        assert rows(managed_capture(lanes), "block", "duration_cycles") == [(1, 21)]


@pytest.mark.filterwarnings("ignore::tirx_prof.DataWarning")
@pytest.mark.parametrize("seed", range(20))
def test_random_lanes_with_values(seed):
    draw = random.Random(seed)
    lanes = [
        [(50 * t, e, k) for t, e, k in random_lane(draw, draw.randint(0, 80))] for _ in range(4)
    ]
    values = [0, -1, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63), 2**52]
    valued = [
        [(*m, values[m[0] % 7]) if m[2] != END and m[1] % 2 else m for m in lane] for lane in lanes
    ]
    capture = managed_capture([managed_lane(lane, 0, 10**7, steady_timer) for lane in valued], 2)
    expected = [
        (index, start // 2, cycles, name, values[start % 7] if name in "BD" else 0, name in "BD")
        for index, lane in enumerate(lanes)
        for start, cycles, name in paired(lane)
    ]
    found = rows(capture, "lane", "start_ns", "duration_cycles", "region", "value", "has_value")
    assert sorted(found) == sorted(expected)


def test_one_lane_larger_than_a_chunk():
    markers = [(2 * index, 0, BEGIN if index < 150_000 else END) for index in range(300_000)]
    events = managed_capture([managed_lane(markers, 0, 600_000, steady_timer)]).events()
    assert events["depth"].tolist() == list(range(150_000))


@pytest.mark.parametrize("seed", range(10))
def test_a_clock_of_32_bits_times_any_length(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([draw.randrange(5000), draw.randrange(1 << 36)]) for _ in range(30)]
    start = now = draw.randrange(1 << 50)
    markers = []
    for length in lengths:
        markers += region(now + 10, now := now + 10 + length)
    capture = managed_capture([managed_lane(markers, start, now + 5, steady_timer)])
    assert capture.events()["duration_cycles"].tolist() == lengths


def test_a_wrap_between_two_syncs_goes_to_the_one_long_step_or_is_doubted():
    def durations(*lengths):
        ends = np.cumsum(lengths).tolist()
        markers = [it for end, n in zip(ends, lengths, strict=True) for it in region(end - n, end)]
        lane = managed_lane(markers, 0, ends[-1], steady_timer, sync_cycles=1 << 60)
        return managed_capture([lane]).events()["duration_cycles"].tolist()

    assert durations(900, 10**10, 70_000) == [900, 10**10, 70_000]
    with pytest.warns(tp.DataWarning, match="1 lane.s. had several long waits in a row"):
        assert sum(durations(10**9, 10**10)) == 11 * 10**9


def test_a_stand_in_gives_its_lane_only_its_own_regions():
    own = managed_lane(
        [*region(100, 200), *region(500, 600), *region(700, 710, 1)], 50, 4000, steady_timer
    )
    first_warp = [*region(90, 110), (300, 1, INSTANT, 7), *region(580, 590)]
    stand_in = managed_lane(first_warp, 40, 4100, steady_timer)
    capture = managed_capture([own, stand_in] * 2, 2, stand_ins=(StandIn(128, 0, frozenset("B")),))
    expected = [("A", 30, 100, 0), ("B", 130, 0, 7), ("A", 230, 100, 0)]
    assert rows(capture, "region", "start_ns", "duration_cycles", "value") == expected * 2
    assert capture.trace.lanes.cycles.tolist() == [4060] * 2
    assert capture.lanes()["block"].tolist() == [0, 1]
