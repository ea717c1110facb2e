"""The records within a trace's packets, with their 32-bit clock reads made whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tirx_prof.capture.layouts import (
    LAYOUT_BITS,
    MBARRIER_SHIFT,
    PACKET_FIELDS,
    PACKET_WORDS,
    SYNC_LAYOUT,
    Header,
    PacketLayout,
    Payload,
    Slot,
)
from tirx_prof.capture.model import Array, starts_of

_LOW = (1 << 32) - 1
_SYNC_NS_MASK = (1 << 64 - LAYOUT_BITS) - 1
_LONG_CYCLES = 1 << 24  # some milliseconds


@dataclass(frozen=True)
class Unpacked:
    """The records and syncs of some lanes, in order. Times count from each lane's start.

    Attributes:
        carriers: The records that have one of the `values`.
        unsure_lanes: Those with a wrap of the clock that may lie at another of their records.
    """

    lane: Array
    tag: Array
    cycles: Array
    carriers: Array
    values: Array
    sync_lane: Array
    sync_cycles: Array
    sync_ns: Array
    unsure_lanes: Array


def unpack(words: Array, headers: Array, layouts: Sequence[PacketLayout]) -> Unpacked:
    """Read the stored `words` of the lanes with these `headers`."""
    fields = np.ascontiguousarray(words).view(np.uint32)
    heads = fields[::PACKET_FIELDS]
    layout = heads & (1 << LAYOUT_BITS) - 1
    first_packets = starts_of(headers[:, Header.WORDS_STORED] // PACKET_WORDS)
    slots = np.array([it for own in layouts for it in own], np.int32).reshape(-1, len(Slot._fields))
    tags, clock_fields, payloads, payload_fields = slots.T
    sizes = np.array([len(it) for it in layouts])
    first_records = starts_of(sizes[layout])
    packet = np.repeat(np.arange(len(heads)), sizes[layout])
    slot = np.arange(len(packet)) + (starts_of(sizes)[layout] - first_records[:-1])[packet]
    lane_starts = first_records[first_packets]
    lane = np.repeat(np.arange(len(headers)), np.diff(lane_starts))
    start = headers[:, Header.START_CYCLES]
    cycles = (fields[PACKET_FIELDS * packet + clock_fields[slot]] - start[lane]) & _LOW

    syncs = np.flatnonzero(layout == SYNC_LAYOUT)
    sync_lane = np.searchsorted(first_packets, syncs, side="right") - 1
    ns = (heads[syncs] >> LAYOUT_BITS).astype(np.int64) << 32 | fields[PACKET_FIELDS * syncs + 1]
    sync_cycles = words[PACKET_WORDS * syncs + 1] - start[sync_lane]
    lengths, unsure = headers[:, Header.END_CYCLES] - start, []
    for long in np.flatnonzero(lengths >> 32).tolist():
        first, last = lane_starts[long : long + 2]
        own = slice(*np.searchsorted(sync_lane, [long, long + 1]))
        before = np.append(first_records[syncs[own]], last) - first
        known = np.append(sync_cycles[own], lengths[long])
        unsure += [] if _add_wraps(cycles[first:last], before, known) else [long]

    carriers = np.flatnonzero(payloads[slot])
    at, own_slot = PACKET_FIELDS * packet[carriers], slot[carriers]
    return Unpacked(
        lane,
        tags[slot].astype(np.uint16),
        cycles,
        carriers,
        _values(fields, at + payload_fields[own_slot], payloads[own_slot]),
        sync_lane,
        sync_cycles,
        (ns - headers[sync_lane, Header.START_NS]) & _SYNC_NS_MASK,
        np.array(unsure, np.int64),
    )


def _values(fields: Array, at: Array, payload: Array) -> Array:
    field = fields[at].astype(np.int64)
    named_bits = MBARRIER_SHIFT - LAYOUT_BITS
    found = np.select(
        [payload == it for it in (Payload.INT32, Payload.MBARRIER, Payload.NAMED_BARRIER)],
        [field << 32 >> 32, field >> MBARRIER_SHIFT, field >> LAYOUT_BITS & (1 << named_bits) - 1],
        field,
    )
    wide = payload == Payload.INT64
    found[wide] |= fields[at[wide] + 1].astype(np.int64) << 32
    return found


def _add_wraps(cycles: Array, before: Array, known: Array) -> bool:
    """Complete a lane's low halves in place; returns whether there was no doubt.

    The `known` times come just `before` those records. Each wrap that the steps between two known
    times fail to explain goes to the longest of those steps.
    """
    steps = np.diff(np.insert(cycles, before, known), prepend=0) & _LOW
    anchors = before + np.arange(len(before))
    missing = np.diff(known - np.cumsum(steps)[anchors], prepend=0)
    is_sure = True
    for index in np.flatnonzero(missing).tolist():
        stretch = steps[anchors[index - 1] + 1 if index else 0 : anchors[index] + 1]
        second, longest = np.sort(np.append(stretch, 0))[-2:].tolist()
        is_sure &= second <= min(_LONG_CYCLES, longest // 16)
        stretch[stretch.argmax()] += missing[index]
    cycles[:] = np.delete(np.cumsum(steps), anchors)
    return is_sure
