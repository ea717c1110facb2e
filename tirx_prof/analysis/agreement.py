"""Each wait's share by the probes, against its share of the plain build's PC samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tirx_prof.analysis.launch import LaunchView
from tirx_prof.capture.examination import SampledWait

TOLERANCE = 0.03
_STANDARD_ERRORS = 3
_MOST_NAMED = 3


@dataclass(frozen=True)
class WaitShares:
    """One wait's share of its lanes' time by both instruments, and the samples' standard error."""

    region: str
    probed: float
    sampled: float
    error: float

    @property
    def disagree(self) -> bool:
        """Whether they differ by more than the tolerance and the samples' noise together."""
        return abs(self.probed - self.sampled) > TOLERANCE + _STANDARD_ERRORS * self.error


def compare_waits(view: LaunchView, waits: Sequence[SampledWait]) -> list[WaitShares]:
    """The waits that both instruments have seen, the largest difference first."""
    found = []
    for it in () if view.has_losses else waits:
        lanes = np.isin(view.group, it.groups)
        is_own = np.array([name in it.regions for name in view.trace.regions])
        rows = is_own[view.region] & lanes[view.lane]
        if rows.any():
            probed = float(view.duration_ns[rows].sum()) / view.lane_time_ns(lanes)
            error = math.sqrt(abs(it.share * (1 - it.share)) / max(it.samples, 1))
            found.append(WaitShares(it.regions[0], probed, it.share, error))
    return sorted(found, key=lambda it: -abs(it.probed - it.sampled))


def describe_agreement(waits: Sequence[WaitShares]) -> Iterator[str]:
    """Remarks on the waits at which the instruments disagree, or that there is none."""
    apart = [it for it in waits if it.disagree]
    for it in apart[:_MOST_NAMED]:
        yield (
            f"the probes moved the time, or their warp is unlike the others: {it.region} has "
            f"{it.probed:.0%} with probes, and {it.sampled:.0%} of its warps' PC samples without"
        )
    if more := apart[_MOST_NAMED:]:
        yield f"the probes and the PC samples also disagree on {len(more)} more wait(s)"
    if waits and not apart:
        most = 100 * abs(waits[0].probed - waits[0].sampled)
        yield f"the probes and the PC samples differ by at most {most:.1f} points on any wait"
