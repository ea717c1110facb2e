"""What a statement does: whether it waits, arrives, loads, multiplies or stores."""

import re
from typing import Any

from tirx_prof.capture.places import SiteKind, Work
from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Expr, Stmt
from tirx_prof.probes.markers import marker_of

# Matched against an op's name, and against the code of inline CUDA with its dots as underscores.
_WAITS = {
    SiteKind.MBARRIER: r"mbarrier_(try_|test_)?wait",
    SiteKind.POLL: r"wait_until",
    SiteKind.CLUSTER: r"cluster_sync|barrier_cluster_wait",
    SiteKind.GRID: r"grid_sync|this_grid|griddepcontrol_wait|nvshmem_barrier|fabric_wait",
    SiteKind.WGMMA: r"wgmma_wait_group",
    SiteKind.BULK_COPY: r"cp_async_bulk_wait_group",
    SiteKind.COPY: r"cp_async_wait_(group|all)",
    SiteKind.TCGEN05: r"tcgen05_wait",
    SiteKind.BARRIER: (
        r"cta_sync|cta_reduce|warpgroup_sync|syncthreads|tvm_storage_sync_shared"
        r"|(?<![a-z])bar(rier)?(_cta)?_(sync|red)"
    ),
}
_WORK = {
    Work.LOADS: r"g2s|cp_async_c[ag]|cp_async_raw|cp_async_bulk.*shared::c\w+_global",
    Work.MMA: r"(?<![a-z])(wg)?mma(?!_(wait|commit|fence|encode|noop|store|fill))|tile_gemm",
    Work.STORES: r"s2g|ptx_st_.*global|st_global",
    Work.ISSUES: r"tcgen05_mma|tile_gemm_async",
    Work.READS_TMEM: r"tcgen05_ld",
}
_COUNTED_BARRIER = re.compile(r"^(ptx_bar(rier)?_sync_count|cuda_warpgroup_sync)")
_EXITS = re.compile(r"(?<![a-z])exit(?![a-z])")
_WRITES_TMEM = re.compile(r"tcgen05_st")
_EXPONENTIATES = re.compile(r"(?<![a-z])(ex2|exp2?)\b|_ex2_")
_MAXIMUM = re.compile(r"(?<![a-z])f?max\w*(f32|f16)|fmaxf|tile_max")
_TRIES = re.compile(r"mbarrier_(try|test)_wait")
_POLLS = re.compile(r"^ptx_(ld|atom).*_(acquire|relaxed|volatile)|ld_acquire|atomic")
_SLEEPS = re.compile(r"nano_?sleep")
_ARRIVES = re.compile(r"^ptx_(mbarrier_arrive|cp_async_mbarrier_arrive|tcgen05_commit)")
_EMPTY_ASM = re.compile(r'[^{]*\{\s*asm volatile\(""[^;]*;\s*\}\s*')
_COMMENT, _STRING = re.compile(r"//.*"), re.compile(r'"[^"]*"')
_LOOP = re.compile(r"\b(for|while)\s*\(")
_MOST_IN_A_WAIT = 8  # statements of inline CUDA


@ir.per_statement
def wait_kind(statement: Stmt) -> SiteKind | None:
    """What a simple statement, or a loop that only polls, waits for."""
    if isinstance(statement, ir.While):
        return polled(statement)
    return None if ir.blocks_of(statement) else _first_wait(_words(statement))


def wait_kind_of_cuda(line: str) -> SiteKind | None:
    """What a line of TVM's generated CUDA waits for."""
    return _first_wait(line.replace(".", "_"))


def wait_in_condition(statement: Stmt) -> SiteKind | None:
    """What the condition of an `if` or a loop waits for, if anything."""
    return _first_wait(_words(statement)) if ir.blocks_of(statement) else None


def is_tile_primitive(statement: Stmt) -> bool:
    """Whether a statement is one of TVM's tile primitives, such as `Tx.copy`."""
    return isinstance(statement, ir.TilePrimitiveCall)


def compiles_to_nothing(statement: Stmt) -> bool:
    """Whether a statement is a declaration, or inline CUDA that only pins a register."""
    if ir.op_name(statement) == "tirx.cuda.func_call":
        return bool(_EMPTY_ASM.fullmatch(str(statement.value.args[-1].value)))
    return isinstance(statement, ir.AllocBuffer | ir.DeclBuffer)


def may_hold_barrier(statement: Stmt) -> bool:
    """Whether the last thing that a simple statement does can be to wait at a hardware barrier."""
    return is_tile_primitive(statement) or (
        not isinstance(statement, ir.While)
        and wait_kind(statement) in (SiteKind.BARRIER, SiteKind.CLUSTER, SiteKind.GRID)
    )


def involves_whole_block(statement: Stmt) -> bool:
    """Whether a simple statement may wait until all threads of the block arrive or have exited."""
    if wait_kind(statement) is SiteKind.BARRIER:
        return not _COUNTED_BARRIER.search(_words(statement))
    return may_hold_barrier(statement)


def may_exit_unseen(statement: Stmt) -> bool:
    """Whether a statement can end a thread in a way that leaves no room for a probe before it."""
    words = _words(statement)
    is_own = words.startswith("ptx_exit") and predicate_of(statement) is None
    return not is_own and bool(_EXITS.search(words))


def drains_wgmma(statement: Stmt) -> bool:
    """Whether this waits for all of a warpgroup's wgmma."""
    is_wait = ir.op_name(statement) == "tirx.ptx.wgmma_wait_group"
    return is_wait and ir.constant(statement.value.args[0]) == 0


@ir.per_statement
def work_of(statement: Stmt) -> frozenset[Work]:
    """Whether the statement itself, apart from those within it, loads, multiplies or stores."""
    found = {work for work, pattern in _WORK.items() if re.search(pattern, _words(statement))}
    if is_tile_primitive(statement):
        what, (target, *sources) = ir.tile_operands(statement)
        found |= {Work.STORES} if _is_global(target) else set()
        if re.search(r"copy_async$|^ptx\.cp\.async", what) and any(map(_is_global, sources)):
            found.add(Work.LOADS)
        if "copy" in what and any(_is_in(it, "tmem") for it in sources):
            found.add(Work.READS_TMEM)
    elif isinstance(statement, ir.BufferStore) and _is_global(statement.buffer):
        found.add(Work.STORES)
    return frozenset(found)


def writes_tmem(statement: Stmt) -> bool:
    """Whether a statement stores registers to tensor memory."""
    what, buffers = ir.tile_operands(statement) if is_tile_primitive(statement) else ("", [])
    is_copy = "copy" in what and _is_in(buffers[0], "tmem") and _is_in(buffers[1], "local")
    return is_copy or bool(_WRITES_TMEM.search(_words(statement)))


def exponentiates(statement: Stmt) -> bool:
    """Whether the statement itself computes an exponential."""
    return bool(_EXPONENTIATES.search(_words(statement)))


def takes_maximum(statement: Stmt) -> bool:
    """Whether the statement itself computes the larger of floating-point numbers."""
    if isinstance(statement, ir.BufferStore | ir.Bind) and any(
        not ir.is_integer(it) for it in ir.nodes_in(statement.value, ir.Max)
    ):
        return True
    return bool(_MAXIMUM.search(_words(statement)))


def is_commit(statement: Stmt) -> bool:
    """Whether this has an mbarrier signalled when the thread's tcgen05 MMAs so far are done."""
    return ir.op_name(statement).startswith("tirx.ptx.tcgen05_commit")


def multicast_mask(arrival: Stmt) -> Expr | None:
    """The ranks of the blocks that an arrival goes to, as bits; None if its address names one."""
    if "multicast" not in ir.op_name(arrival):
        return None
    return _operands(arrival.value)[-1 - (predicate_of(arrival) is not None)]


def awaited_mbarrier(statement: Stmt) -> tuple[Expr, Expr | None] | None:
    """The address and the parity that a wait, or the one try of a polling loop, names."""
    calls = [
        call
        for inner in ir.walk(statement)
        for call in ir.calls_in(inner)
        if re.search(r"\.mbarrier_(try_|test_)?wait", call.op.name)
    ]
    if len(calls) != 1:
        return None
    name, operands = calls[0].op.name, _operands(calls[0])
    if not name.startswith("tirx.ptx."):
        return operands[0], operands[1]
    results = 1 + ("report" in name) + ("value" in name)
    return operands[results], operands[results + 1] if "parity" in name else None


def barrier_of(statement: Stmt) -> Expr | None:
    """The id of a wait's or arrival's barrier: its address, or 8 times a named one's number."""
    name = ir.op_name(statement)
    if name == "tirx.cuda.cta_sync":
        return ir.const(0, "uint32")
    if re.fullmatch(r"tirx\.(cuda\.warpgroup_sync|ptx\.bar(rier)?_(sync(_count)?|arrive))", name):
        return ir.as_integer(statement.value.args[0], "uint32") * ir.const(8, "uint32")
    if _ARRIVES.search(_words(statement)):
        return _operands(statement.value)[bool(re.search("_state|no_complete$", name))]
    awaited = awaited_mbarrier(statement)
    return awaited[0] if awaited and is_known_before(awaited[0], statement) else None


def arrival_kind(statement: Stmt, in_cluster: bool, in_pair: bool = False) -> SiteKind | None:
    """The kind of an arrival; None if it may go to another block, and blocks are not in pairs."""
    name = ir.op_name(statement)
    if re.fullmatch(r"tirx\.ptx\.bar(rier)?_arrive", name):
        return SiteKind.BARRIER_ARRIVAL
    words = _words(statement)
    if not name.startswith("tirx.ptx.") or not _ARRIVES.search(words):
        return None
    if not in_cluster or re.search("_shared(::cta)?_", words):
        return SiteKind.MBARRIER_ARRIVAL
    if in_pair:
        return SiteKind.PAIR_ARRIVAL
    return SiteKind.MBARRIER_ARRIVAL if is_commit(statement) else None


@ir.per_statement
def predicate_of(statement: Stmt) -> Expr | None:
    """The `pred=` of a PTX instruction."""
    if not ir.op_name(statement).startswith("tirx.ptx."):
        return None
    flags = str(statement.value.args[-1].value).split(",")
    return _operands(statement.value)[-1] if "pred" in flags else None


def is_known_before(expression: Expr, statement: Stmt) -> bool:
    """Whether an expression from within a statement has the same value just before it."""
    changed = [
        inner.var if isinstance(inner, ir.Bind) else getattr(inner, "loop_var", None) or buffer
        for inner in ir.walk(statement)
        if (buffer := getattr(inner, "buffer", None)) is not None
        or isinstance(inner, ir.Bind | ir.For)
    ]
    used = ir.nodes_in(expression, ir.Var)
    return not any(variable.same_as(other) for variable in used for other in changed)


def polled(loop: Stmt, *, past_markers: bool = False) -> SiteKind | None:
    """What a `while` waits for, if it reads the same memory over and over and does nothing else."""
    inner = [s for s in ir.walk(loop) if not (past_markers and marker_of(s))]
    words = [_words(statement) for statement in inner]
    stores = (ir.scope_of(s.buffer) for s in inner if isinstance(s, ir.BufferStore))
    others = (w for w in words if not _TRIES.search(w))
    if (
        any(scope != "local" for scope in stores)
        or any(work_of(s) or is_tile_primitive(s) or ir.is_loop(s) for s in inner[1:])
        or any(_first_wait(w) or _ARRIVES.search(w) or "prof_mark" in w for w in others)
    ):
        return None
    if any(map(_TRIES.search, words)):
        return SiteKind.MBARRIER
    calls = [call for statement in inner for call in ir.calls_in(statement)]
    reads = [call for call in calls if _POLLS.search(_words(ir.Evaluate(call)))]
    own = (getattr(s, "condition", getattr(s, "value", None)) for s in inner)
    loads = [load for it in own if it is not None for load in memory_loads(it)]
    # A PTX instruction's first operand is its result.
    inputs = [it for call in reads for it in _operands(call)["ptx" in call.op.name :]]
    if any(map(_takes_a_ticket, reads)) or not all(
        is_known_before(it, loop) for it in (*loads, *inputs)
    ):
        return None
    is_poll = reads or memory_loads(loop.condition) or any(map(_SLEEPS.search, words))
    return SiteKind.POLL if is_poll else None


def ends_with_a_try(loop: Stmt) -> bool:
    """Whether a `while`, whatever else it does, goes on until a try at an mbarrier succeeds."""
    inner = list(ir.walk(loop))
    tries = [s for s in inner if ir.op_name(s) and _TRIES.search(_words(s))]
    results = [getattr(s.value.args[0], "source", None) for s in tries]
    leaves = (s for s in inner if isinstance(s, ir.IfThenElse) and _is_break(ir.blocks_of(s)[0]))
    tested = (v for s in (loop, *leaves) for v in ir.nodes_in(s.condition, ir.Var))
    return any(variable.same_as(result) for variable in tested for result in results)


def memory_loads(expression: Expr) -> list[Expr]:
    """The shared and global elements that an expression names, for their value or address."""
    loads = ir.nodes_in(expression, ir.TensorLoad)
    return [load for load in loads if ir.scope_of(load.source) != "local"]


def does_more_than_wait(statement: Stmt) -> bool:
    """Whether a wait is inline CUDA with a loop or much other code, which a region would time."""
    if wait_kind(statement) in (SiteKind.MBARRIER, SiteKind.POLL, SiteKind.GRID):
        return False
    calls = (it for it in ir.calls_in(statement) if it.op.name == "tirx.cuda.func_call")
    codes = (_STRING.sub("", _COMMENT.sub("", str(it.args[-1].value))) for it in calls)
    return any(_LOOP.search(code) or code.count(";") > _MOST_IN_A_WAIT for code in codes)


def _takes_a_ticket(call: Expr) -> bool:
    if not re.search(r"atom\w*_(add|sub|inc|dec)", _words(ir.Evaluate(call))):
        return False
    step = _operands(call)[-1]
    return not ir.is_integer(step) or ir.constant(step) != 0


def _is_break(statement: Stmt) -> bool:
    return isinstance(statement, ir.Break) or "break_loop" in ir.op_name(statement)


def _first_wait(words: str) -> SiteKind | None:
    return next((kind for kind, pattern in _WAITS.items() if re.search(pattern, words)), None)


@ir.per_statement
def _words(statement: Stmt) -> str:
    """The ops of the statement itself, each with its modifiers or its inline code."""
    if is_tile_primitive(statement):
        return str(ir.tile_operands(statement)[0]).replace(".", "_")
    parts = []
    for call in ir.calls_in(statement):
        name = ir.call_name(call).removeprefix("tirx.")
        texts = [str(it.value) for it in call.args if _is_text(it) and it.value]
        if name == "cuda.func_call":
            name, texts = "inline", [_COMMENT.sub("", texts[-1])]
        elif name.startswith(("prof.", "cuda.iket", "cuda.printf")):
            texts = []  # the user's own words
        parts.append("_".join([name, *texts]).replace(".", "_"))
    return " ".join(reversed(parts))


def _operands(call: Expr) -> list[Expr]:
    return [argument for argument in call.args if not _is_text(argument)]


def _is_text(argument: Any) -> bool:
    return isinstance(getattr(argument, "value", None), str)


def _is_global(buffer: Any) -> bool:
    return _is_in(buffer, "global")


def _is_in(buffer: Any, scope: str) -> bool:
    return buffer is not None and ir.scope_of(buffer) == scope
