"""The pass that makes a kernel's mbarrier waits and polling loops give up."""

from collections.abc import Iterator

from tirx_prof.capture.places import Place, SiteKind
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Expr, Stmt
from tirx_prof.probes.passes import statements
from tirx_prof.probes.passes.sites import FoundSite, find_sites, name_sites
from tirx_prof.probes.recorders.device_code import device_code
from tirx_prof.probes.recorders.plan import Watched


class Watchdog:
    """Numbers the waits of a module's kernels. `unwatched` are those that it cannot end."""

    def __init__(self) -> None:
        self.watched: list[Watched] = []
        self.unwatched: list[Place] = []

    def guard(
        self, body: Stmt, log: Expr, timeout_ns: Expr, kernel: str, roles: tuple[str, ...]
    ) -> Stmt:
        """A kernel's body in which each wait gives up after `timeout_ns`, and writes to `log`."""
        found = [
            it for it in find_sites(body, False) if it.kind in (SiteKind.MBARRIER, SiteKind.POLL)
        ]
        known = {it.statement for it in found}
        found += [it for it in _spin_loops(body) if it.statement not in known]
        named = dict(zip((it.statement for it in found), name_sites(found), strict=True))

        def visit(statement: Stmt) -> Stmt:
            blocks = [visit(block) for block in ir.blocks_of(statement)]
            if statement not in named or named[statement].skipped:
                return ir.with_blocks(statement, blocks)
            address, parity = statements.awaited_mbarrier(statement) or (None, None)
            is_loop = isinstance(statement, ir.While)
            if not is_loop and not ir.op_name(statement).startswith("tirx.cuda.mbarrier"):
                # A single try returns by itself.
                self.unwatched += [named[statement]] if address is None else []
                return statement
            if not all(
                it is None or statements.is_known_before(it, statement) for it in (address, parity)
            ):
                address = parity = None
            barrier = None if address is None else _buffer_name(address)
            self.watched.append(
                Watched(named[statement], barrier, parity is not None, roles, kernel)
            )
            operands = [ir.const(0, "uint32") if it is None else it for it in (address, parity)]
            arguments = (log, timeout_ns, len(self.watched) - 1, *operands)
            if not is_loop:
                return ir.sequence(_call("await", *arguments), statement)
            since = ir.decl_buffer((1,), "uint64", name="prof_since_ns", scope="local")
            check = _call("check", since.data, *arguments, address is not None)
            return ir.sequence(
                ir.AllocBuffer(since),
                ir.BufferStore(since, ir.const(0, "uint64"), [0]),
                ir.with_blocks(statement, [ir.sequence(check, *blocks)]),
            )

        return visit(body)


def _spin_loops(body: Stmt) -> Iterator[FoundSite]:
    """All polling loops, even those that hold markers or other statements and so get no region."""
    for loop in (it for it in ir.walk(body) if isinstance(it, ir.While)):
        has_inner = any(isinstance(it, ir.While) for it in ir.walk(loop.body))
        if kind := statements.polled(loop, past_markers=True):
            yield FoundSite(loop, kind)
        elif not has_inner and statements.ends_with_a_try(loop):
            yield FoundSite(loop, SiteKind.MBARRIER)


def _call(method: str, *arguments: Expr) -> Stmt:
    source = device_code("managed.cuh") + device_code("watchdog.cuh")
    name = f"tirx_prof::Watchdog::{method}"
    return ir.Evaluate(ir.device_call(name, *arguments, source=source))


def _buffer_name(address: Expr) -> str | None:
    loads = ir.nodes_in(address, ir.TensorLoad)
    return next((str(it.source.name) for it in loads if "shared" in ir.scope_of(it.source)), None)
