"""`RecordBuffer`: the layout of one launch's records in GPU memory, whoever allocates that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tirx_prof.capture.layouts import HEADER_WORDS, PREFIX_WORDS, Header
from tirx_prof.capture.managed import LaunchBuffer
from tirx_prof.capture.model import MAX_RECORDS, Array, Launch
from tirx_prof.probes.recorders.plan import KernelPlan
from tirx_prof.support.errors import MarkerError, TraceError


@dataclass(frozen=True)
class RecordBuffer:
    """A prefix, and a row for each lane of the recorded `blocks`: a header and `capacity` words."""

    plan: KernelPlan
    grid_blocks: int
    blocks: Array
    groups: int
    capacity: int

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and the words in each."""
        return len(self.blocks) * self.groups, HEADER_WORDS + self.capacity

    @property
    def words(self) -> int:
        """The size of the whole buffer."""
        return PREFIX_WORDS + self.shape[0] * self.shape[1]

    def table(self) -> Array | None:
        """Each block's place among the recorded ones, or -1; None if those have no gaps."""
        if self._span == len(self.blocks):
            return None
        table = np.full(self._span, -1, np.int32)
        table[self.blocks - self.blocks[0]] = np.arange(len(self.blocks))
        return table

    def fields(self, address: int, table_address: int) -> dict[str, int]:
        """What the kernel's lanes are told, given where the buffer and the table are."""
        return {
            "buffer": address,
            "capacity": self.capacity,
            "groups": self.groups,
            "table": table_address,
            "first_block": int(self.blocks[0]) if len(self.blocks) else 0,
            "block_span": self._span,
        }

    def used_words(self, first_word: int, headers: Array) -> int:
        """The words in the fullest row after a launch. Raises if the records cannot be used."""
        plan, stored = self.plan, headers[:, Header.WORDS_STORED]
        if first_word:
            raise MarkerError(
                f"{plan.name}: a leader's group is not below num_groups={plan.own_groups}"
            )
        if stored.sum() > MAX_RECORDS:
            raise TraceError(
                f"{plan.name} wrote {stored.sum()} words, and a capture holds at most "
                f"{MAX_RECORDS}; record fewer with blocks= or max_records=, or use "
                'mode="summary"'
            )
        return int(stored.max())

    def contents(self, headers: Array, words: Sequence[Array]) -> LaunchBuffer:
        """What the launch recorded, from the rows' headers and their used words in order."""
        plan = self.plan
        return LaunchBuffer(
            Launch(
                plan.name, self.grid_blocks, plan.lane_unit, groups=plan.lanes, frames=plan.frames
            ),
            self.blocks,
            headers,
            np.concatenate(words),
            plan.regions,
            plan.encoding,
            plan.roles,
            plan.stand_ins,
        )

    @property
    def _span(self) -> int:
        return int(self.blocks[-1] - self.blocks[0] + 1) if len(self.blocks) else 0
