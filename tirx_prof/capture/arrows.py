"""Matching each wait that blocked with the arrival that ended it."""

from dataclasses import dataclass

import numpy as np

from tirx_prof.capture.layouts import BEGIN, KIND_BITS, KIND_MASK
from tirx_prof.capture.model import Array, Trace
from tirx_prof.capture.pairing import UNMATCHED, Pairing
from tirx_prof.capture.places import AT_OWN, AT_PEER, SiteKind
from tirx_prof.capture.table import Table

# A wait that finds its barrier open takes less than this, probes included.
PASSING_CYCLES = 150
_FAMILIES: dict[SiteKind | None, int] = {
    SiteKind.MBARRIER: 1,
    SiteKind.MBARRIER_ARRIVAL: 1,
    SiteKind.PAIR_ARRIVAL: 1,
    SiteKind.BARRIER: 2,
    SiteKind.BARRIER_ARRIVAL: 2,
}


@dataclass(frozen=True)
class Arrows(Table):
    """One row for each wait that blocked: the indices of the record that ended it, and of its end.

    The `source` is an arrival, or at a named barrier the begin of the last lane's wait. An arrival
    may be in the other block of a pair.
    """

    source: Array
    target: Array


def match_arrivals(trace: Trace, pairing: Pairing) -> Arrows:
    """Link each blocked wait to the last arrival at its barrier since the lane last passed it."""
    records, lanes = trace.records, trace.lanes
    kinds = {place.region: place.kind for place in trace.places if place.automatic}
    families = np.array([_FAMILIES.get(kinds.get(name), 0) for name in trace.regions])
    if not families.any():
        return Arrows.of(0)
    region = records.tag[trace.values.record] >> KIND_BITS
    named = (families[region] > 0) & (pairing.partner[trace.values.record] != UNMATCHED)
    first, number, region = trace.values.record[named], trace.values.value[named], region[named]
    lane = trace.lanes_of(first)
    block, complete_until_ns = lanes.block[lane], _complete_until_ns(trace, lanes.block)
    in_pair = np.array([kinds.get(name) is SiteKind.PAIR_ARRIVAL for name in trace.regions])
    if in_pair.any():
        rows, number, block = barriers_reached(number, block, in_pair[region])
        first, region, lane = first[rows], region[rows], lane[rows]
        complete_until_ns = _complete_until_ns(trace, lanes.block // 2)
    family, is_wait = families[region], records.tag[first] & KIND_MASK == BEGIN
    keys = np.stack([number, family, block, lanes.launch[lane]])

    waits, arrivals = np.flatnonzero(is_wait), np.flatnonzero(~is_wait | (family == 2))
    if not len(waits) or not len(arrivals):
        return Arrows.of(0)
    waits = waits[np.lexsort((waits, *keys[:, waits]))]
    ends = pairing.partner[first[waits]]
    again = (np.diff(keys[:, waits]) == 0).all(axis=0) & (np.diff(lane[waits]) == 0)
    passed_ns = np.concatenate([[-1], np.where(again, records.time_ns[ends[:-1]], -1)])

    rows = np.concatenate([arrivals, waits])
    time_ns = records.time_ns[np.concatenate([first[arrivals], ends])]
    order = np.lexsort((time_ns, *keys[:, rows]))
    latest = np.empty(len(order), np.int64)
    positions = np.where(order < len(arrivals), np.arange(len(order)), 0)
    latest[order] = order[np.maximum.accumulate(positions)]
    latest = latest[len(arrivals) :]
    source = rows[latest]
    matched = (
        (latest < len(arrivals))
        & (keys[:, source] == keys[:, waits]).all(axis=0)
        & (time_ns[latest] >= passed_ns)
        & (records.cycles[ends] - records.cycles[first[waits]] > PASSING_CYCLES)
        & ((family[waits] == 1) | (lane[source] != lane[waits]))
        # The true arrival may be among the records that a lane lost.
        & (records.time_ns[ends] <= complete_until_ns[lane[waits]])
    )
    return Arrows.of(int(matched.sum()), source=first[source[matched]], target=ends[matched])


def barriers_reached(value: Array, block: Array, in_pair: Array) -> tuple[Array, Array, Array]:
    """For each barrier that some waits and arrivals name: their index, its number and its block.

    `in_pair` flags the arrivals of the kind PAIR_ARRIVAL, which name none, one or two.
    """
    own = np.flatnonzero(~in_pair | (value & AT_OWN != 0))
    peer = np.flatnonzero(in_pair & (value & AT_PEER != 0))
    rows = np.concatenate([own, peer])
    return rows, value[rows] % AT_OWN, np.concatenate([block[own], block[peer] ^ 1])


def _complete_until_ns(trace: Trace, unit: Array) -> Array:
    """For each lane, until when all lanes of its block or pair, which `unit` numbers, recorded."""
    lanes = trace.lanes
    _, block = np.unique(lanes.launch * (unit.max() + 1) + unit, return_inverse=True)
    until_ns = np.full(len(lanes), np.iinfo(np.int64).max)
    np.minimum.at(until_ns, block[lanes.lost > 0], trace.recorded_until_ns()[lanes.lost > 0])
    return until_ns[block]
