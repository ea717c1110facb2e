"""Reading the watchdog's log. The logs are made up, except those in tests/data/hangs.tar.xz."""

import json

import numpy as np
import pytest

import tirx_prof as tp
from tests.support.packed import unpacked
from tirx_prof.capture.layouts import HANG_LINES, Hang
from tirx_prof.capture.places import Place, SiteKind
from tirx_prof.probes.recorders import hangs
from tirx_prof.probes.recorders.plan import Watched
from tirx_prof.support.frames import Frame
from tirx_prof.support.schema import typed

# What the producer and the consumers of each planted deadlock wait for.
DEADLOCKS = {
    "wrong-phase": ("phase 0; 2 of 2 arrival(s) missing", "phase 0; 1 of 1 arrival(s) missing"),
    "missing-arrival": ("phase 0; 1 of 2 arrival(s) missing", "phase 1; 1 of 1 arrival(s) missing"),
    "wrong-bytes": (
        "phase 0; 2 of 2 arrival(s) missing",
        "phase 0; 0 of 1 arrival(s) missing, and 1024 expected bytes never came",
    ),
}
ROLES = ("producer", *["consumer"] * 8)


def watched(text, barrier=None, *, has_parity=True, roles=ROLES):
    frames = (Frame("k.py", 40, "main_loop()"), Frame("k.py", 7, text))
    return Watched(Place(text, SiteKind.MBARRIER, frames), barrier, has_parity, roles, "k_kernel")


SITES = [
    watched("ring.acquire()", "empty"),
    watched("ring.wait()"),
    watched("while flag[0] == 0:", has_parity=False, roles=()),
]
ACQUIRE, WAIT, POLL = range(len(SITES))


def line(site, block=0, warp=0, address=0, parity=0, state=0):
    words = {
        Hang.SITE: site + 1,
        Hang.BLOCK: block,
        Hang.THREAD: 32 * warp + 5,
        Hang.ADDRESS: address,
        Hang.PARITY: parity,
        Hang.STATE: state,
    }
    return [words[field] for field in Hang]


def mbarrier(pending, expected, pending_bytes=0):
    """Hopper keeps each count negated, in a field of 20 or 21 bits."""
    return -pending % 2**20 << 43 | -pending_bytes % 2**21 << 21 | -expected % 2**20 << 1


@pytest.fixture
def read(monkeypatch):
    """Calls `read_hang` on a log in ordinary memory, as pinned memory needs a driver."""

    def read(lines, sites=SITES, count=None):
        log = np.zeros(1 + HANG_LINES * len(Hang), np.uint64)
        words = [len(lines) if count is None else count, *(word for it in lines for word in it)]
        log[: len(words)] = np.array(words, np.uint64)
        monkeypatch.setattr(hangs, "hang_log", lambda: log)
        return hangs.read_hang(sites, 0.5)

    return read


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_recorded_deadlock_says_who_waits_for_what(read, name):
    recording = json.loads((unpacked("hangs.tar.xz") / f"{name}.json").read_text())
    hang = read(recording["lines"], typed(recording["watched"], list[Watched]))
    producer, consumer = (it for it in str(hang).split("\n") if it.startswith("  blocks 0-1, "))
    assert "producer (warp 0)" in producer
    assert "consumer (warps 4-11)" in consumer
    assert (producer.split(" for ")[1], consumer.split(" for ")[1]) == DEADLOCKS[name]


def test_warps_that_wait_alike_share_an_entry_with_their_lines(read):
    producers = [line(ACQUIRE, block, 0, 1056, 1, mbarrier(2, 2)) for block in range(3)]
    consumers = [
        line(WAIT, block, warp, 1024, 0, mbarrier(0, 1, 512))
        for block in range(3)
        for warp in range(1, 9)
    ]
    hang = read([*consumers[::-1], *producers])
    assert isinstance(hang, tp.HangError)
    assert str(hang).split("\n") == [
        "k_kernel hung, and was ended after a wait of 0.5 s",
        "  blocks 0-2, producer (warp 0): waits on empty at shared byte 1056 for phase 1; "
        "2 of 2 arrival(s) missing",
        "    at k.py:7: ring.acquire()",
        "    from k.py:40: main_loop()",
        "  blocks 0-2, consumer (warps 1-8): waits on the mbarrier at shared byte 1024 for "
        "phase 0; 0 of 1 arrival(s) missing, and 512 expected bytes never came",
        "    at k.py:7: ring.wait()",
        "    from k.py:40: main_loop()",
        "This process cannot use the GPU again.",
    ]
    assert [(it.block, it.warp) for it in hang.waiters] == [divmod(n, 9) for n in range(27)]


@pytest.mark.parametrize("counts", [(1, 2, 0), (0, 1, -16), (2**20 - 1, 2**20 - 1, 2**20 - 1)])
def test_a_waiter_has_its_barriers_counts(read, counts):
    (it,) = read([line(WAIT, address=8, state=mbarrier(*counts))]).waiters
    assert (it.pending_arrivals, it.expected_arrivals, it.pending_bytes) == counts


@pytest.mark.parametrize(
    ("logged", "ending"),
    [
        (line(WAIT, address=8, state=mbarrier(0, 1, -16)), "and 16 more bytes came than expected"),
        (line(WAIT, address=8, parity=1), "at shared byte 8 for phase 1"),  # not on Hopper
        (line(WAIT, address=1 << 24 | 8), "at shared byte 8 for phase 0"),  # rank 1 of a cluster
        (line(POLL, address=8, parity=1), "at shared byte 8"),
        (line(POLL, warp=3), "block 0, warp 3 (warp 3): polls"),
    ],
)
def test_only_what_is_known_of_a_wait_is_told(read, logged, ending):
    assert str(read([logged])).split("\n")[1].endswith(ending)


def test_a_fault_with_no_finished_line_is_no_hang(read):
    assert read([]) is None
    assert read([line(-1, block=3, address=8)]) is None  # the site is written last


def test_the_halves_of_a_diverged_warp_are_one_waiter(read):
    assert len(read([line(WAIT, address=8)] * 2).waiters) == 1


def test_a_long_list_of_blocks_is_cut(read):
    hang = read([line(POLL, block) for block in (0, 1, 2, *range(4, 40, 2))])
    assert "  blocks 0-2, 4, 6, 8, 10, 12, ... (21 in all), " in str(hang)


@pytest.mark.parametrize(("count", "more"), [(30, 6), (HANG_LINES + 5, 11)])
def test_warps_beyond_the_report_or_the_log_are_counted(read, count, more):
    hang = read([line(WAIT, block, address=8 + 8 * block) for block in range(30)], count=count)
    assert str(hang).count("waits on") == 24
    assert f"\n  and {more} more warps\n" in str(hang)
    assert len(hang.waiters) == 30
