"""A block's roles, and the threads that can record them."""

from collections.abc import Sequence

import numpy as np

from tirx_prof.capture.model import Array
from tirx_prof.capture.places import Group, Work
from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.ir import Stmt
from tirx_prof.probes.markers import Kind, marker_of
from tirx_prof.probes.passes.reach import Reach
from tirx_prof.probes.passes.statements import work_of
from tirx_prof.probes.passes.tcgen05_roles import name_tcgen05_roles


class Roles:
    """Warps that come to the same `sites` have one role, which is named after what they do."""

    def __init__(self, reach: Reach, sites: Sequence[Stmt]) -> None:
        self._reach, self._sites = reach, sites
        self._warps = reach.threads // WARP_THREADS
        self._reached = np.array([reach.of[site] for site in sites], bool).reshape(
            len(sites), len(reach.threads)
        )
        self._work: list[set[Work]] = [set() for _ in range(self._warps[-1] + 1)]
        self._authors: dict[int, str] = {}
        for statement, here in reach.of.items():
            marker, work = marker_of(statement), work_of(statement)
            is_role = marker and marker.kind is Kind.ROLE and statement not in reach.unsure
            for warp in np.unique(self._warps[here]).tolist() if work or is_role else ():
                self._work[warp] |= work
                self._authors |= {warp: marker.name} if marker and is_role else {}
        self._tcgen05_names = name_tcgen05_roles(reach, self._work)
        self.of_warp = self._name_warps()

    def group(self, thread: int) -> Group:
        """The description of the lane that this thread records."""
        return Group(thread, tuple(sorted(self._work[thread // WARP_THREADS])))

    def leaders(self, each_warp: bool = False) -> list[int]:
        """In each warpgroup, the fewest threads that between them come to every site.

        Where it is not known what divides the roles, each warp gets a lane.
        """
        each_warp |= any(self._reach.unsure.get(site) for site in self._sites)
        unit = WARP_THREADS if each_warp else WARPGROUP_THREADS
        own = ~self._reached.all(axis=1)
        found = []
        for first in range(0, len(self._warps), unit):
            left = self._reached[:, first : first + unit]
            if own.any() and not left[own].any() and not self._work[first // WARP_THREADS]:
                continue  # only passes the barriers that all others record
            while left.any():
                best = int(left.sum(axis=0).argmax())
                found.append(first + best)
                left = left[~left[:, best]]
        return sorted(found) or [0]

    def warp_comes_to(self, statement: Stmt) -> Array:
        """For each thread, whether any thread of its warp can reach a statement."""
        return np.isin(self._warps, self._warps[self._reach.of[statement]])

    def _name_warps(self) -> list[str]:
        own = self._reached[~self._reached.all(axis=1)]
        roles: list[tuple[str, Array, list[int]]] = []
        for warp in range(len(self._work)):
            name, sites = self._name(warp), np.asarray(own[:, self._warps == warp].any(axis=1))
            same = (
                warps
                for other, other_sites, warps in roles
                if other == name and ((sites & other_sites).any() or (sites == other_sites).all())
            )
            if (warps := next(same, None)) is None:
                roles.append((name, sites, [warp]))
            else:
                warps.append(warp)
        names: dict[int, str] = {}
        for name, _, warps in roles:
            if sum(other == name for other, _, _ in roles) > 1:
                span = f"warps {warps[0]}-{warps[-1]}" if warps[1:] else f"warp {warps[0]}"
                names |= dict.fromkeys(warps, f"{name} ({span})")
            else:
                names |= dict.fromkeys(warps, name)
        return [self._authors.get(warp, names[warp]) for warp in range(len(self._work))]

    def _name(self, warp: int) -> str:
        work = self._work[warp]
        is_specialised = any(other & {Work.LOADS, Work.MMA} for other in self._work)
        if not is_specialised or all(other == work for other in self._work):
            return "worker"
        if self._tcgen05_names:
            return self._tcgen05_names[warp]
        if Work.MMA in work:
            return "consumer"
        if Work.LOADS in work:
            return "producer"
        if Work.STORES in work:
            return "epilogue" if any(Work.MMA in other for other in self._work) else "consumer"
        return "helper"
