"""The statements of a kernel that are worth a region, and their names."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tirx_prof.capture import places
from tirx_prof.capture.places import Place, SiteKind, Work
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Stmt
from tirx_prof.probes.options import Filter
from tirx_prof.probes.passes import statements
from tirx_prof.support.errors import MarkerError
from tirx_prof.support.frames import Frame

# A statement's frames, from the kernel into its helpers.
Chain = tuple[Frame, ...]


@dataclass(frozen=True)
class FoundSite:
    """A statement that is worth a region.

    Attributes:
        skipped: Why it cannot have probes, if so.
        is_committed: Whether it is an MMA issuer's wait, with no uncommitted MMA before it.
        by_caller: Whether to name it by the kernel's line that leads to it, and not a helper's.
        after: The nearest earlier line, which tells it apart where its callers are not known.
    """

    statement: Stmt
    kind: SiteKind
    skipped: str | None = None
    is_committed: bool = False
    by_caller: bool = False
    after: str = ""


def find_sites(
    statement: Stmt, in_cluster: bool, skipped: str | None = None, *, in_pair: bool = False
) -> Iterator[FoundSite]:
    """The waits, arrivals and tile primitives within a statement, in the order of the source."""
    kind = statements.wait_kind(statement) or statements.arrival_kind(
        statement, in_cluster, in_pair
    )
    if kind and statements.does_more_than_wait(statement):
        skipped = "its inline CUDA does more than wait"
    if kind or _is_tile_work(statement):
        yield FoundSite(statement, kind or SiteKind.TILE, skipped)
        return
    if kind := statements.wait_in_condition(statement):
        yield FoundSite(statement, kind, "it is a condition; assign its result to a variable first")
    if getattr(statement, "kind", None) == ir.ForKind.VECTORIZED:
        skipped = skipped or "it is in a vectorised loop"
    for block in ir.blocks_of(statement):
        yield from find_sites(block, in_cluster, skipped, in_pair=in_pair)


def sites_of(function: ir.PrimFunc, entry: ir.DeviceEntry) -> list[FoundSite]:
    """The sites of one of a function's kernels."""
    found = list(find_sites(entry.statement, entry.in_cluster, in_pair=entry.in_pair))
    committed, by_caller = _committed_waits(entry.statement), ir.is_lite(function)
    after = _earlier_lines(entry.statement, found) if ir.lacks_callers(function) else {}
    return [
        replace(
            it,
            is_committed=it.statement in committed,
            by_caller=by_caller,
            after=after.get(it.statement, ""),
        )
        for it in found
    ]


def name_sites(found: Sequence[FoundSite]) -> list[Place]:
    """A place for each site, named by file, line and text, and callers that tell it apart."""
    chains = [ir.frames(site.statement) for site in found]
    distinct = list(dict.fromkeys(chains))
    shown = {chain: chain for chain in distinct}
    by_caller = {chain for chain, site in zip(chains, found, strict=True) if site.by_caller}
    shown |= {chain: _without_helpers(chain, distinct) for chain in by_caller}
    namesakes: dict[str, list[Chain]] = collections.defaultdict(list)
    for chain in shown.values():
        namesakes[_own_name(chain)].append(chain)
    keys = [
        (chain, site.kind, _drains(site), site.skipped, ir.all_lines(site.statement), site.after)
        for chain, site in zip(chains, found, strict=True)
    ]

    def plain_name(chain: Chain, after: str) -> str:
        own = shown[chain]
        callers = _callers(own, namesakes[_own_name(own)])
        if chain in by_caller and own and own[-1].file != own[0].file:
            caller = f" < {next(it for it in reversed(own) if it.file == own[0].file)}"
            callers += caller * (caller not in callers)
        return _own_name(own) + callers + after

    plain = {key: plain_name(key[0], key[-1]) for key in keys}
    named: dict[object, Place] = {}
    uses, taken = collections.Counter(plain.values()), collections.Counter[str]()
    for key, name in plain.items():
        chain, kind, drains, skipped, *_ = key
        whole = f"{name} [{kind}]" if uses[name] > 1 or not chain else name
        taken[whole] += 1
        whole += f" #{taken[whole]}" if taken[whole] > 1 else ""
        named[key] = Place(whole, kind, chain, True, drains, skipped)
    return [named[key] for key in keys]


def make_filter(include: Filter, exclude: Filter) -> Callable[[Place], bool]:
    """The test of whether a site gets probes, from `profile`'s `include` and `exclude`."""
    included, excluded = _matcher(include, "include"), _matcher(exclude, "exclude")
    return lambda place: (include is None or included(place)) and not excluded(place)


def _matcher(wanted: Filter, argument: str) -> Callable[[Place], bool]:
    if callable(wanted):
        return wanted
    single = isinstance(wanted, str) or not isinstance(wanted, Iterable)
    patterns = [] if wanted is None else [wanted] if single else list(wanted)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise MarkerError(
            f"{argument} is a string, a list of strings or a function, not {wanted!r}"
        )

    def matches(pattern: str, place: Place) -> bool:
        if pattern in list(SiteKind) or pattern == "arrival":
            return place.kind in (places.ARRIVALS if pattern == "arrival" else [pattern])
        file, _, line = pattern.rpartition(":")
        if file and line.isdecimal():
            return any(f.file.endswith(file) and f.line == int(line) for f in place.frames)
        return pattern in place.region

    return lambda place: any(matches(str(pattern), place) for pattern in patterns)


def _is_tile_work(statement: Stmt) -> bool:
    """Whether this is a tile primitive, or a loop around one, whose steps are too small to mark."""
    if isinstance(statement, ir.For) and ir.is_loop(statement):
        inner = [s for s in ir.walk(statement) if not isinstance(s, ir.For | ir.SeqStmt)]
        trivial = ir.Bind | ir.AllocBuffer | ir.DeclBuffer
        work = [s for s in inner if not isinstance(s, trivial)]
        return len(work) == 1 and statements.is_tile_primitive(work[0])
    return statements.is_tile_primitive(statement)


def _drains(site: FoundSite) -> bool:
    it = site.statement
    return site.is_committed or statements.is_commit(it) or statements.drains_wgmma(it)


def _committed_waits(kernel: Stmt) -> set[Stmt]:
    """The waits before which, in the order of the source, each tcgen05 MMA has its commit."""
    committed: set[Stmt] = set()
    amid: set[Stmt] = set()
    issues = {it for it in ir.walk(kernel) if Work.ISSUES in statements.work_of(it)}

    def visit(statement: Stmt, is_pending: bool) -> bool:
        if kind := statements.wait_kind(statement):
            if kind in (SiteKind.MBARRIER, SiteKind.BARRIER, SiteKind.POLL):
                (amid if is_pending else committed).add(statement)
            return is_pending
        before, blocks = is_pending, ir.blocks_of(statement)
        if isinstance(statement, ir.IfThenElse) and len(blocks) == 2:
            return max(visit(block, before) for block in blocks)
        for block in blocks:
            is_pending = visit(block, is_pending)
        if is_pending and not before and ir.is_loop(statement):
            visit(blocks[0], True)  # the second iteration
        return statement in issues or (is_pending and not statements.is_commit(statement))

    if issues:
        visit(kernel, False)
    return committed - amid


def _earlier_lines(kernel: Stmt, found: Sequence[FoundSite]) -> dict[Stmt, str]:
    """For each site whose line others share: its number among those, and the line before it."""
    sites = {it.statement: ir.frames(it.statement) for it in found}
    uses, seen = collections.Counter(sites.values()), collections.Counter[Chain]()
    labels, earlier = {}, ""
    for statement in ir.walk(kernel):
        if (chain := sites.get(statement)) and uses[chain] > 1:
            seen[chain] += 1
            labels[statement] = f" #{seen[chain]}{earlier}"
        elif (chain := ir.frames(statement)) and not ir.blocks_of(statement):
            earlier = f" after {chain[-1]}"
    return labels


def _without_helpers(chain: Chain, all_chains: Sequence[Chain]) -> Chain:
    """A chain without its helpers that are shared or in another file, while it stays unique."""
    others = [it for it in all_chains if it != chain]
    while len(chain) > 1 and not any(it[: len(chain) - 1] == chain[:-1] for it in others):
        if chain[-1].file == chain[0].file and not any(chain[-1] in it for it in others):
            break
        chain = chain[:-1]
    return chain


def _own_name(chain: Chain) -> str:
    return f"{chain[-1]} {chain[-1].text}".strip() if chain else "an unknown line"


def _callers(chain: Chain, namesakes: list[Chain]) -> str:
    shown = ""
    for depth in range(2, len(chain) + 1):
        caller = chain[-depth]
        alike = [other for other in namesakes if other[-depth : -depth + 1] == (caller,)]
        if len(alike) < len(namesakes):
            shown += f" < {caller if caller.file != chain[-1].file else f'line {caller.line}'}"
        namesakes = alike
    return shown
