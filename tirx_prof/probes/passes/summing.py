"""The strategy of mode="summary": each site's totals, in registers and in memory."""

import collections
import itertools
from collections.abc import Collection

import numpy as np

from tirx_prof.capture.managed import Encoding
from tirx_prof.capture.model import Site
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Stmt
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.probes.markers import RECORD_KINDS, Kind
from tirx_prof.probes.options import Share
from tirx_prof.probes.passes.regions import flatten, has_jump
from tirx_prof.probes.passes.strategy import Body, Calls
from tirx_prof.probes.recorders.staging import Staging, find_staging

MOST_IN_REGISTERS = 32  # sites of a kernel
_FEWEST_REGISTERS = 12  # for each thread's sums, even if it has none to spare
_REGISTERS_PER_SM, _MOST_REGISTERS, _OTHER_PROBE_REGISTERS = 65536, 255, 8


class Summing:
    """Chooses where each site's totals are kept, in the order of summary.cuh's recorder.

    The hottest sites have registers for the length of a loop: 64 bits if they are the author's,
    and 32 if not. The rest add to their cells, which are in shared memory if there is room.

    Args:
        automatic: The regions that are not the author's.
        groups: The recording threads of a block, if that is known.
        share: The sites to record, which are dealt out from the innermost loops on.
    """

    source_files = ("summary.cuh",)

    def __init__(
        self,
        body: Body,
        call: Calls,
        plain: KernelResources,
        automatic: Collection[str],
        groups: int | None,
        share: Share,
    ) -> None:
        self._body, self._call, self._loops = body, call, _loops_around(body)
        self._places: dict[Site, list[Stmt]] = collections.defaultdict(list)
        for statement in body.markers:
            self._places[self._site(statement)].append(statement)
        if share.of > 1:
            by_depth = sorted(self._places.items(), key=lambda it: -len(self._loops[it[1][0]]))
            self._places = dict(by_depth[share.first :: share.of])
        self._has_read = False  # whether the last marker so far has read the clock
        passes = self._passes()
        hot = self._choose_hot(passes, automatic, _spare_registers(plain))
        wide = [site for site in hot if site.name not in automatic]
        ordered = dict.fromkeys([*wide, *hot, *self._places])
        self._index = {site: index for index, site in enumerate(ordered)}
        self._hot, firsts = len(hot), dict[object, int]()
        self._counted_by = [
            firsts.setdefault((site in wide, site in hot, passes[site]), index)
            for site, index in self._index.items()
        ]
        cells = max(len(ordered), 1) * (1 if body.is_nested else 2)
        staging = find_staging(plain, groups, cells, cells)
        if isinstance(staging, Staging):
            kept, end_bytes = f"SharedCells<{staging.offset_bytes}, {cells}>", staging.end_bytes
        else:
            kept, end_bytes = f"GlobalCells<{cells}>", 0
        sizes = f"{len(wide)}, {len(hot)}, {len(ordered)}"
        self.recorder = f"tirx_prof::SummaryRecorder<tirx_prof::{kept}, {sizes}>"
        self.statement = self._rewrite(body.statement, None)
        self.encoding = Encoding(
            "registers",
            shared_end_bytes=end_bytes,
            sites=tuple(ordered),
            cells=cells,
            narrow_sites=tuple(range(len(wide), len(hot))),
            counted_by=tuple(self._counted_by),
        )

    def _site(self, statement: Stmt) -> Site:
        marker, region = self._body.markers[statement]
        if marker.kind is Kind.INSTANT:
            return Site(marker.name, None, instant=True)
        return Site(marker.name, region.path[:-1] if self._body.is_nested and region else None)

    def _passes(self) -> dict[Site, tuple[int, ...]]:
        """For each site, the stretches without jumps in which it is counted, by their first marker.

        Sites with the same stretches have the same count.
        """
        found: dict[Site, tuple[Stmt, ...]] = dict.fromkeys(self._places, ())

        def visit(block: Stmt) -> None:
            first = None
            for step in flatten(block):
                if step in self._body.markers:
                    first = step if first is None else first
                    if (
                        self._body.markers[step][0].kind is not Kind.BEGIN
                        and self._site(step) in found
                    ):
                        found[self._site(step)] += (first,)
                elif step in self._body.holders:
                    first = None if has_jump(step) or step in self._body.opens else first
                    for inner in ir.blocks_of(step):
                        visit(inner)

        visit(self._body.statement)
        return {site: tuple(map(hash, firsts)) for site, firsts in found.items()}

    def _choose_hot(
        self, passes: dict[Site, tuple[int, ...]], automatic: Collection[str], registers: int
    ) -> list[Site]:
        """The hottest of the sites in loops, as many as these `registers` hold in each thread."""
        counts = collections.Counter(passes.values())

        def heat(site: Site) -> tuple[int, int]:
            return max(len(self._loops[it]) for it in self._places[site]), counts[passes[site]]

        hot: list[Site] = []
        taken = np.zeros(1, np.int64)
        for site in sorted(self._places, key=heat, reverse=True):
            places, is_narrow = self._places[site], site.name in automatic
            has_count = any(
                (passes[it], it.name in automatic) == (passes[site], is_narrow) for it in hot
            )
            needs = (1 if is_narrow else 2) * (1 if has_count else 2)
            more = taken + needs * np.any([self._body.threads_at(it) for it in places], axis=0)
            regions = [self._body.markers[it][1] for it in places]
            # A begin without its end would leave 32 bits of a clock in the sum.
            is_paired = all(it and (it.innermost or self._body.is_nested) for it in regions)
            # The author's sums are wide, and adding those in memory would cost more than a spill.
            fits = (
                more.max() <= registers * (1 if is_narrow else 2) and len(hot) < MOST_IN_REGISTERS
            )
            if fits and (is_paired or not is_narrow) and any(map(self._loops.get, places)):
                hot.append(site)
                taken = more
        return hot

    def _rewrite(self, statement: Stmt, flushes: list[Stmt] | None) -> Stmt:
        """`flushes` end the outermost loop around the statement, if there is one."""
        if statement in self._body.markers:
            return self._mark(statement)
        if statement in self._body.finishes:
            return ir.sequence(*flushes or (), statement)
        first: list[Stmt] = []
        last: list[Stmt] = []
        if flushes is None and ir.is_loop(statement):
            flushes = last
            for site, index in itertools.islice(self._index.items(), self._hot):
                here = [statement in self._loops[it][:1] for it in self._places[site]]
                if any(here):
                    first.append(self._call("clear", index))
                    counts = self._counted_by[index] == index
                    last.append(self._call("flush", index, counts, all(here)))
        blocks = [self._rewrite(it, flushes) for it in ir.blocks_of(statement)]
        return ir.sequence(*first, ir.with_blocks(statement, blocks), *last)

    def _mark(self, statement: Stmt) -> Stmt:
        (marker, region), site = self._body.markers[statement], self._site(statement)
        self._has_read &= statement in self._body.adjacent
        if site not in self._index:
            return ir.Evaluate(0)
        index, innermost = self._index[site], bool(region and region.innermost)
        places = self._places[site]
        is_once = innermost and len(places) == 2 and not self._loops[statement]
        kind, counts = RECORD_KINDS[marker.kind], self._counted_by[index] == index
        in_loop = bool(self._loops[statement])
        calls = [self._call("mark", kind, index, innermost, counts, in_loop, is_once)]
        if not self._has_read:
            calls.insert(0, self._call("read", span=statement.span))
        self._has_read = True
        if not (self._body.is_nested or innermost or site.instant):
            calls.append(self._call("balance", index, 1 if marker.kind is Kind.BEGIN else -1))
        return ir.sequence(*calls)


def _spare_registers(plain: KernelResources) -> int:
    threads = (plain.threads or 1024) * (plain.blocks_per_sm or 1)
    spare = min(_REGISTERS_PER_SM // threads, _MOST_REGISTERS) - plain.registers
    return max(_FEWEST_REGISTERS, spare - _OTHER_PROBE_REGISTERS)


def _loops_around(body: Body) -> dict[Stmt, tuple[Stmt, ...]]:
    """For each marker, the loops around it, the outermost first."""
    found: dict[Stmt, tuple[Stmt, ...]] = {}

    def visit(statement: Stmt, loops: tuple[Stmt, ...]) -> None:
        if statement in body.markers:
            found[statement] = loops
        for block in ir.blocks_of(statement):
            visit(block, (*loops, statement) if ir.is_loop(statement) else loops)

    visit(body.statement, ())
    return found
