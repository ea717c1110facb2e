"""Lanes that two threads record.

A warpgroup's first warp waits for a wgmma where it issues the next, and the other three wait at
`wgmma.wait_group`. So the second warp records such a lane. For the regions that only the first warp
comes to, a thread there stands in, and its records are merged into the lane.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tirx_prof.capture.layouts import KIND_BITS
from tirx_prof.capture.model import Array, Lanes, Records, RegionTotals, Values


@dataclass(frozen=True)
class StandIn:
    """A `thread` that records some `regions` of the lane `group`. Its row follows the lanes'."""

    thread: int
    group: int
    regions: frozenset[str]


class StandInMerger:
    """Joins the rows of a launch's recording threads, `groups` in a block, into its `lanes`."""

    def __init__(
        self, rows: Lanes, start_cycles: Array, groups: int, stand_ins: Sequence[StandIn]
    ) -> None:
        self._rows, self._stand_ins, self._first = rows, stand_ins, groups - len(stand_ins)
        group = np.array([*range(self._first), *(it.group for it in stand_ins)])[rows.group]
        _, leaders, self._lane = np.unique(
            rows.block * groups + group, return_index=True, return_inverse=True
        )

        def reduced(function: np.ufunc, values: Array) -> Array:
            found: Array = values[leaders]
            function.at(found, self._lane, values)
            return found

        starts = reduced(np.minimum, start_cycles)
        self._shift_cycles = start_cycles - starts[self._lane]
        self.lanes = dataclasses.replace(
            rows.take(leaders),
            group=group[leaders],
            role=reduced(np.maximum, rows.role),
            start_ns=reduced(np.minimum, rows.start_ns),
            end_ns=reduced(np.maximum, rows.end_ns),
            cycles=reduced(np.maximum, rows.cycles + self._shift_cycles),
            lost=reduced(np.maximum, rows.lost),
        )

    def records(
        self, records: Records, values: Values, regions: Sequence[str]
    ) -> tuple[Records, Values]:
        """The lanes' records and values; this also sets the lanes' counts of them."""
        row = np.repeat(np.arange(len(self._rows)), self._rows.records)
        cycles = records.cycles + self._shift_cycles[row]
        kept = np.flatnonzero(self._takes(regions)[self._rows.group[row], records.tag >> KIND_BITS])
        kept = kept[np.lexsort((cycles[kept], self._lane[row[kept]]))]
        counts = np.bincount(self._lane[row[kept]], minlength=len(self.lanes))
        self.lanes = dataclasses.replace(self.lanes, records=counts)
        place = np.full(len(records), -1)
        place[kept] = np.arange(len(kept))
        values = dataclasses.replace(values, record=place[values.record])
        values = values.take(np.argsort(values.record)[(values.record < 0).sum() :])
        return dataclasses.replace(records, cycles=cycles).take(kept), values

    def sums(self, sums: RegionTotals, sites: Sequence[str]) -> RegionTotals:
        """The lanes' totals, given the region of each site."""
        sums = sums.take(self._takes(sites)[self._rows.group[sums.lane], sums.site])
        sums = dataclasses.replace(sums, lane=self._lane[sums.lane])
        return sums.take(np.argsort(sums.lane, kind="stable"))

    def _takes(self, regions: Sequence[str]) -> Array:
        """For each recording thread of a block and each of these regions, whether it counts."""
        takes = np.ones((self._first + len(self._stand_ins), len(regions)), bool)
        for row, it in enumerate(self._stand_ins, self._first):
            takes[row] = [name in it.regions for name in regions]
            takes[it.group] &= ~takes[row]
        return takes
