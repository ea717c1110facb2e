"""Each probed wait's share of the plain build's PC samples, to hold the probes against."""

import collections
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tirx_prof.capture.examination import SampledWait
from tirx_prof.capture.instructions import KernelSamples
from tirx_prof.capture.model import Array
from tirx_prof.capture.places import WAITS, Place, SiteKind
from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.probes.passes.statements import wait_kind_of_cuda
from tirx_prof.probes.recorders.plan import KernelPlan
from tirx_prof.support.frames import Frame

Chain = tuple[Frame, ...]


def sampled_waits(
    samples: KernelSamples,
    plan: KernelPlan,
    places: Sequence[Place],
    warps_at: Mapping[Chain, Array],
) -> Iterator[SampledWait]:
    """The waits that have samples. `warps_at` has a mask of the warps that come to each line.

    A sample does not say which warp it is of, so a line's are shared evenly among its warps.
    """
    if not warps_at:
        return
    everyone = np.ones_like(next(iter(warps_at.values())))
    of_warp, waited = np.zeros(len(everyone)), collections.Counter[tuple[Chain, SiteKind | None]]()
    for it in samples.instructions:
        warps = warps_at.get(it.frames, everyone)
        of_warp += it.samples * warps / max(warps.sum(), 1)
        waited[it.frames, wait_kind_of_cuda(it.cuda or "")] += it.samples
    regions = collections.defaultdict(list)
    for place in places:
        if place.automatic and place.kind in WAITS - {SiteKind.POLL}:  # a poll has many lines
            regions[place.frames, place.kind].append(place.region)
    for (frames, kind), names in regions.items():
        if waited[frames, kind] and frames in warps_at:
            warps = warps_at[frames]
            groups = (at for at, it in enumerate(plan.lanes) if warps[it.thread // WARP_THREADS])
            total = max(round(of_warp[warps].sum()), 1)
            yield SampledWait(tuple(names), tuple(groups), waited[frames, kind] / total, total)
