"""Buffers written record by record, from the layouts as the docs give them, and a plain decoder."""

import numpy as np

from tirx_prof import Capture
from tirx_prof.capture.clock import GlobalTimer
from tirx_prof.capture.layouts import HEADER_WORDS, Header, Payload, Slot
from tirx_prof.capture.managed import Encoding, LaunchBuffer, decode_managed
from tirx_prof.capture.model import Launch

BEGIN, END, INSTANT, FINALIZE = range(4)
NAMES = ["A", "B", "C", "D"]


def raw_buffer(
    lanes, blocks=1, groups=1, *, stride=None, slots=None, into=None, tag_of=lambda lane: lane
):
    """`lanes` maps a lane to its (time, event, kind) records."""
    stride = stride or blocks * groups
    slots = slots or 1 + stride * max(map(len, lanes.values()))
    words = np.zeros(slots, np.uint64) if into is None else into
    words[0] = groups << 32 | blocks
    for lane, records in lanes.items():
        for row, (time, event, kind) in enumerate(records):
            words[1 + lane + row * stride] = (
                time % 2**32 << 32 | tag_of(lane) << 12 | event << 2 | kind
            )
    return words


def region(start, end, event=0):
    return [(start, event, BEGIN), (end, event, END)]


def rows(capture, *columns):
    events = capture.events()
    return list(zip(*(events[column].tolist() for column in columns), strict=True))


def random_lane(draw, length, start=1000):
    """Any mixture: nested, crossing, unmatched, and records at the same time."""
    time, records = start, []
    for _ in range(length):
        time += draw.choice([0, 1, 32, 500])
        records.append(
            (time, draw.randrange(len(NAMES)), draw.choice([BEGIN, BEGIN, END, END, INSTANT]))
        )
    return records


def paired(records):
    """(start, duration, name) of each region and instant."""
    found, waiting = [], {}
    for time, event, kind in records:
        if kind == BEGIN:
            waiting.setdefault(event, []).append(time)
        elif kind == INSTANT:
            found.append((time, 0, NAMES[event]))
        elif kind == END and waiting.get(event):
            start = waiting[event].pop()
            found.append((start, time - start, NAMES[event]))
    return found


# A packet of these tests has one record: a layout for each tag, without a value and with one.
LAYOUTS = (
    (),
    *(
        (Slot(tag, 1, payload, 2),)
        for tag in range(32)
        for payload in (Payload.NONE, Payload.INT64)
    ),
)


def managed_lane(markers, start, end, ns_at, *, sm=0, room=None, role=0, sync_cycles=1 << 15):
    """What the device writes for (cycles, event, kind[, value]) markers; `ns_at` is the timer.

    `room` is in packets.
    """
    packets, synced = [], start
    for cycles, event, kind, *value in markers:
        layout = 1 + 2 * (event << 2 | kind) + len(value)
        packets.append((cycles % 2**32 << 32 | layout, sum(value) % 2**64))
        if cycles - synced >= sync_cycles:
            synced, ns = cycles, ns_at(cycles)
            packets.append((ns % 2**32 << 32 | (ns >> 32) % 2**16 << 16, cycles))
    words = [word for packet in packets[:room] for word in packet]
    header = {
        Header.START_CYCLES: start,
        Header.START_NS: ns_at(start),
        Header.START_SM: sm,
        Header.LEADERS: 1,
        Header.END_CYCLES: end,
        Header.END_NS: ns_at(end),
        Header.WORDS_STORED: len(words),
        Header.END_FACTS: role << 48 | sm << 32 | len(markers),
    }
    return [header[word] for word in Header], words


def managed_capture(lanes, groups=1, names=NAMES, roles=(), tick_ns=32, stand_ins=(), **options):
    blocks = len(lanes) // groups
    buffer = LaunchBuffer(
        Launch("kernel", blocks, "warpgroup"),
        np.arange(blocks),
        np.array([header for header, _ in lanes], np.int64).reshape(-1, HEADER_WORDS),
        np.array([word for _, words in lanes for word in words], np.uint64).view(np.int64),
        regions=(),
        encoding=Encoding("shared", packets=LAYOUTS),
        stand_ins=stand_ins,
    )
    return Capture(
        decode_managed(
            [buffer],
            mode="trace",
            regions=tuple(names),
            roles=roles,
            timer=GlobalTimer(tick_ns, 0.5),
            **options,
        )
    )


def steady_timer(cycles):
    """2 GHz, on a timer that is far from zero and exact."""
    return 1_790_000_000_000_000_000 + cycles // 2
