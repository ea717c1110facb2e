"""The capacity of a launch's record buffer. A kernel runs only once, so it is chosen beforehand."""

import bisect
from collections.abc import Iterable, Sequence

import numpy as np

from tirx_prof.capture.layouts import HEADER_WORDS, PACKET_WORDS, ROW_ALIGNMENT_WORDS, Sum
from tirx_prof.capture.model import MAX_LANES, Array
from tirx_prof.probes.recorders.plan import KernelPlan
from tirx_prof.support import text
from tirx_prof.support.errors import MarkerError, TraceError
from tirx_prof.support.integers import round_up

DEFAULT_BUDGET_BYTES = 2 << 30
_FEWEST_WORDS = 64
_MOST_WORDS = 1 << 30
_MOST_BYTES = 63 << 30  # as the device counts packets in 32 bits
_WAY_OUT = 'record fewer blocks (blocks=range(132)), lower max_records, or use mode="summary"'


def check_blocks(blocks: Iterable[int] | None) -> Sequence[int] | None:
    """The user's choice of blocks in rising order, without repeats."""
    if blocks is None:
        return None
    if isinstance(blocks, range):
        chosen: Sequence[int] = blocks if blocks.step > 0 else blocks[::-1]
    else:
        listed = list(blocks) if isinstance(blocks, Iterable) else [None]
        if not all(isinstance(block, int | np.integer) for block in listed):
            raise MarkerError("blocks is a range or a list of linear block indices")
        chosen = sorted({int(block) for block in listed})
    if not chosen or chosen[0] < 0:
        raise MarkerError("blocks must name at least one block, and none below 0")
    return chosen


def choose_blocks(blocks: Sequence[int] | None, grid_blocks: int, groups: int) -> Array:
    """The indices of the chosen blocks that lie in a grid; raises if they have too many lanes."""
    chosen = (
        range(grid_blocks) if blocks is None else blocks[: bisect.bisect_left(blocks, grid_blocks)]
    )
    if len(chosen) * groups > MAX_LANES:
        raise TraceError(
            f"{len(chosen)} blocks have {len(chosen) * groups} lanes, and a capture holds at most "
            f"{MAX_LANES}; record fewer blocks (blocks=range(132))"
        )
    if isinstance(chosen, range):
        return np.arange(chosen.start, chosen.stop, chosen.step)
    return np.array(chosen, np.int64)


def choose_capacity(
    plan: KernelPlan,
    lanes: int,
    *,
    free_bytes: int,
    max_records: int | None = None,
    expected_records: int = 0,
    earlier_launches: int = 0,
) -> int:
    """The words of each lane's buffer: all that the source can write, or a share of the budget."""
    free_bytes = min(free_bytes, _MOST_BYTES)

    def words_for(records: float) -> int:
        # At worst, each marker has a packet of its own, and a sync follows.
        return int(min((2 * records + 2) * PACKET_WORDS, _MOST_WORDS))

    def words_within(budget_bytes: int) -> int:
        return budget_bytes // 8 // max(lanes, 1) - HEADER_WORDS

    if plan.encoding.storage == "registers":
        words = plan.encoding.cells * len(Sum)
    elif max_records is not None:
        words = words_for(min(max_records, plan.most_records))
    else:
        # A host loop can launch any number of times, so later launches take smaller shares.
        share_bytes = min(DEFAULT_BUDGET_BYTES, free_bytes // (16 if earlier_launches else 2))
        learned = min(words_for(expected_records), words_within(free_bytes // 2))
        words = max(words_within(share_bytes), learned, _FEWEST_WORDS)
        words = min(words, words_for(plan.most_records))
    words = round_up(words, ROW_ALIGNMENT_WORDS)
    needed_bytes = 8 * lanes * (HEADER_WORDS + words)
    if needed_bytes > free_bytes:
        raise TraceError(
            f"{plan.name}: {lanes} lanes of {words} words need {text.size(needed_bytes)} of GPU "
            f"memory, and {text.size(free_bytes)} is free; {_WAY_OUT}"
        )
    return words
