"""Recording a launch with all its probes at once, or else with its sites split over replays."""

import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tirx_prof.capture.model import Launch, RegionTotals, Trace
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.probes.options import ProbeOptions, Share
from tirx_prof.session.builds import Build
from tirx_prof.session.probing import ProbedKernel
from tirx_prof.session.replay import Replay

# Unless the user sets a limit, this one holds for probes that spill or cost occupancy.
DEFAULT_MAX_OVERHEAD = 0.15
MOST_REPLAYS = 8
_WORTHWHILE = 0.75  # of the overhead so far, for a split that does not meet the limit


class Probes:
    """A kernel's builds with probes. Its first launch settles which of them are used.

    A timeline cannot be put together from several replays, and leaving sites out of it frees no
    register. So probes that cost too much give way to sums, in as many replays as it takes.
    """

    def __init__(self, build: Build, plain: KernelResources, options: ProbeOptions) -> None:
        self._build, self._plain, self._options = build, plain, options
        self.whole = ProbedKernel(build, plain, options)
        self._chosen: list[ProbedKernel] = []
        self._method: str | None = None

    def record(self, replay: Replay, blocks: Sequence[int] | None, limit: float | None) -> Trace:
        """One trace of the launch, with an overhead within the `limit` if that can be had."""
        trace = _record(self._chosen or [self.whole], replay, blocks)
        if not self._chosen:
            self._chosen, trace = self._choose(trace, replay, blocks, limit)
        launch = trace.launches[0]
        assert launch.disturbance
        overhead = dataclasses.replace(launch.disturbance, method=self._method)
        return dataclasses.replace(
            trace, launches=(dataclasses.replace(launch, disturbance=overhead),)
        )

    def _choose(
        self, whole: Trace, replay: Replay, blocks: Sequence[int] | None, limit: float | None
    ) -> tuple[list[ProbedKernel], Trace]:
        harms, cost = self.whole.overhead.harms, _cost(whole)
        if limit is None:
            limit = DEFAULT_MAX_OVERHEAD if harms else math.inf
        best = [self.whole], whole
        if cost <= limit:
            return best
        replays = 1 if self._options.mode == "trace" else 2
        sites = max(len(whole.regions), 1)
        while _cost(best[1]) > limit and replays <= min(sites, MOST_REPLAYS):
            builds = self._split(replays)
            trace = _record(builds, replay, blocks)
            if _cost(trace) <= max(limit, _WORTHWHILE * _cost(best[1])):
                best = builds, trace
            elif replays > 2:
                break  # what is left is the fixed cost of a lane
            replays *= 2
        effects = " and ".join([*harms, f"slow it by {cost:.0%}"])
        self._method = f"all probes of a {self._options.mode} at once {effects}"
        if best[1] is whole:
            self._method += ", and no split of the sites over replays costs much less"
        else:
            count = len(best[0])
            self._method += f", so the sites were summed in {count} replay{'s' * (count > 1)}"
        if _cost(best[1]) > limit:
            self._method += f"; the limit of {100 * limit:g}% is not met"
        return best

    def _split(self, replays: int) -> list[ProbedKernel]:
        def build(first: int) -> ProbedKernel:
            share = Share(first, replays)
            options = dataclasses.replace(self._options, mode="summary", share=share)
            return ProbedKernel(self._build, self._plain, options)

        with ThreadPoolExecutor(replays, "tirx-prof") as pool:
            return list(pool.map(build, range(replays)))


def join_shares(traces: Sequence[Trace]) -> Trace:
    """One summary from those of replays that each recorded a share of the sites.

    It has the first one's lanes, in which each site keeps its share of the time, and the launch of
    the one that the probes slowed most.
    """
    first, parts, sites = traces[0], [], 0
    groups = 1 + max(int(it.lanes.group.max()) for it in traces)
    keys = first.lanes.block * groups + first.lanes.group  # in rising order
    for it in traces:
        own = (it.lanes.block * groups + it.lanes.group)[it.sums.lane]
        lane = np.minimum(np.searchsorted(keys, own), len(keys) - 1)
        scale = first.lanes.cycles[lane] / np.maximum(it.lanes.cycles[it.sums.lane], 1)
        cycles = np.rint(it.sums.cycles * scale).astype(np.int64)
        sums = RegionTotals(lane, it.sums.site + sites, cycles, it.sums.count)
        parts.append(sums.take(keys[lane] == own))  # a lane that is left out has its warning
        sites += len(it.sites)
    sums = RegionTotals.concatenate(parts)
    return dataclasses.replace(
        first,
        launches=max(traces, key=_cost).launches,
        sites=tuple(site for it in traces for site in it.sites),
        sums=sums.take(np.argsort(sums.lane, kind="stable")),
        warnings=tuple(dict.fromkeys(warning for it in traces for warning in it.warnings)),
    )


def _record(builds: list[ProbedKernel], replay: Replay, blocks: Sequence[int] | None) -> Trace:
    traces = [it.record(replay, blocks) for it in builds]
    return join_shares(traces) if traces[1:] else traces[0]


def _cost(trace: Trace) -> float:
    launch: Launch = trace.launches[0]
    assert launch.slowdown
    return launch.slowdown.fraction
