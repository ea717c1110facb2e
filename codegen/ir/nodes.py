"""Reading and rebuilding statements and expressions, in either TVM package."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tvm_ffi

from tirx_prof.codegen.ir.adapter import adapter

# TVM ships no type information, so these only tell readers what is meant.
Expr = Any
Stmt = Any
Buffer = Any
PrimFunc = Any
IRModule = Any
ResultT = TypeVar("ResultT")

DEVICE_ENTRY = "tirx.device_entry"
DYNAMIC_SHARED_BYTES = "tirx.dyn_smem_bytes"  # the key of an AttrStmt, in apache-tvm only
MIN_BLOCKS, MAX_REGISTERS = "tirx.launch_bounds_min_blocks_per_sm", "tirx.max_registers"
_INT64_ARRAY_ELEMENT = 17  # TVMStructFieldKind::kInt64ArrayElem
_MOST_REMEMBERED = 1 << 14


def per_statement(function: Callable[[Stmt], ResultT]) -> Callable[[Stmt], ResultT]:
    """Remember a function's results. Statements never change, and each look into one is slow."""
    return functools.update_wrapper(functools.lru_cache(_MOST_REMEMBERED)(function), function)


@functools.cache
def register_erasable_op(name: str) -> None:
    """Define `tirx.<name>`, a statement that compiles to nothing unless a pass lowers it."""
    adapter.register_op(name)
    nothing = "__forceinline__ __device__ void tirx_prof_nothing() {}\n"
    adapter.register_codegen(name)(lambda *_: device_call("tirx_prof_nothing", source=nothing))


def device_call(name: str, *arguments: Any, source: str, returns: str = "void") -> Expr:
    """A call of a CUDA function. TVM emits `source` once for each distinct `name`."""
    return adapter.cuda_call(name, arguments, source, returns)


def host_words(name: str, count: int) -> tuple[Expr, Stmt, list[Expr]]:
    """An int64 array on the host's stack: its address, its declaration, and a load of each word.

    AllocBuffer would use the GPU, and TVM fails on a buffer's load in the host code of a function
    without parameters.
    """
    allocation = adapter.stack_alloca("shape", count)
    address = adapter.Var(name, allocation.ty)
    loads = [
        adapter.call_intrin("int64", adapter.READ_FIELD, address, index, _INT64_ARRAY_ELEMENT)
        for index in range(count)
    ]
    return address, adapter.Bind(address, allocation), loads


def buffer_behind(pointer: Expr) -> Buffer | None:
    """The buffer of which `pointer` is the `.data`."""
    return pointer.args[0] if call_name(pointer) == "tirx.buffer_data" else None


def scope_of(buffer: Buffer) -> str:
    """The memory that a buffer is in, such as "global", "shared.dyn" or "local"."""
    return str(buffer.scope())


def is_scalar(buffer: Buffer) -> bool:
    """Whether a buffer has one element."""
    return [constant(extent) for extent in buffer.shape] == [1]


def call_name(value: Expr) -> str:
    """The name of the op that an expression calls, as apache-tvm spells it, or ""."""
    name = str(getattr(getattr(value, "op", None), "name", ""))
    return str(adapter.RENAMED_OPS.get(name, name))


@per_statement
def op_name(statement: Stmt) -> str:
    """The name of the op that a statement calls, or ""."""
    return call_name(statement.value) if isinstance(statement, adapter.Evaluate) else ""


def constant(value: Expr) -> int | None:
    """The value of an integer expression that is known while compiling."""
    if isinstance(value, int):
        return value
    if isinstance(value, adapter.IntImm):
        return int(value.value)
    simplified = adapter.tvm.sym.Analyzer().simplify(value)
    return int(simplified.value) if isinstance(simplified, adapter.IntImm) else None


def blocks_of(statement: Stmt) -> list[Stmt]:
    """The statements directly inside a statement."""
    return _blocks(statement).copy()


@per_statement
def _blocks(statement: Stmt) -> list[Stmt]:
    if isinstance(statement, adapter.SeqStmt):
        return list(statement.seq)
    if isinstance(statement, adapter.IfThenElse):
        bodies = (statement.then_case, statement.else_case)
        return [adapter.as_block(body) for body in bodies if body is not None]
    if isinstance(statement, (adapter.For, adapter.While, adapter.AttrStmt)):
        return [adapter.as_block(statement.body)]
    return []


def with_blocks(statement: Stmt, blocks: list[Stmt]) -> Stmt:
    """A statement with other statements inside it; the inverse of `blocks_of`."""
    s = statement
    if all(new is old or new.same_as(old) for new, old in zip(blocks, _blocks(s), strict=True)):
        return s
    if isinstance(s, adapter.SeqStmt):
        return sequence(*blocks)
    if isinstance(s, adapter.IfThenElse):
        return adapter.IfThenElse(s.condition, blocks[0], (blocks[1:] or [None])[0], s.span)
    if isinstance(s, adapter.While):
        return adapter.While(s.condition, blocks[0], s.span)
    return adapter.with_body(s, blocks[0])


def nodes_in(expression: Expr, kind: type) -> list[Expr]:
    """The subexpressions of one node type, inner ones first."""
    found: list[Expr] = []
    tvm_ffi.structural_walk(expression, (kind, found.append))
    return found


def as_integer(value: Expr, dtype: str) -> Expr:
    """A Python integer or an expression, as an expression of this integer type."""
    if not isinstance(value, adapter.tvm.ir.Expr):
        return adapter.const(int(value), dtype)
    return value if dtype_of(value) == dtype else value.astype(dtype)


def dtype_of(value: Expr) -> str:
    """The name of a scalar expression's type."""
    return str(value.ty.dtype)


def is_integer(value: Expr) -> bool:
    """Whether an expression is one integer or boolean."""
    return bool(re.fullmatch(r"bool|u?int\d+", str(getattr(value.ty, "dtype", ""))))


def sequence(*statements: Stmt) -> Stmt:
    """The statements as one flat sequence, without those that do nothing."""
    flat = [
        inner
        for outer in statements
        for inner in (outer.seq if isinstance(outer, adapter.SeqStmt) else [outer])
        if not (isinstance(inner, adapter.Evaluate) and isinstance(inner.value, adapter.IntImm))
    ]
    if not flat:
        return adapter.Evaluate(0)
    return flat[0] if len(flat) == 1 else adapter.SeqStmt(flat)


def walk(statement: Stmt) -> Iterator[Stmt]:
    """A statement and all statements within it, in the order of the source."""
    pending = [statement]
    while pending:
        yield (statement := pending.pop())
        pending += reversed(_blocks(statement))


def transform(statement: Stmt, rewrite: Callable[[Stmt], Stmt]) -> Stmt:
    """Apply `rewrite` to every statement, inner ones first."""
    return rewrite(with_blocks(statement, [transform(b, rewrite) for b in blocks_of(statement)]))


def is_attribute(statement: Stmt, key: str) -> bool:
    """Whether a statement is an AttrStmt with this key."""
    return isinstance(statement, adapter.AttrStmt) and statement.attr_key == key


def is_loop(statement: Stmt) -> bool:
    """Whether a thread can run its body more than once."""
    return isinstance(statement, (adapter.For, adapter.While)) and not is_scope(statement)


def is_scope(statement: Stmt) -> bool:
    """Whether each thread runs its body exactly once: an attribute, or a loop bound to threads."""
    return isinstance(statement, adapter.AttrStmt) or adapter.thread_axis(statement) is not None


def inside_scopes(statement: Stmt, rewrite: Callable[[Stmt], Stmt]) -> Stmt:
    """Rewrite what lies below the scopes at the top, such as launch bounds and thread axes."""
    blocks = blocks_of(statement)
    if is_scope(statement) or (isinstance(statement, adapter.SeqStmt) and len(blocks) == 1):
        return with_blocks(statement, [inside_scopes(blocks[0], rewrite)])
    return rewrite(statement)


def calls_in(statement: Stmt) -> list[Expr]:
    """The calls of ops in a statement's own value or condition."""
    if op_name(statement).startswith("tirx.ptx."):
        return [statement.value]  # some have hundreds of operands
    is_simple = isinstance(statement, (adapter.Evaluate, adapter.Bind, adapter.BufferStore))
    own = statement.value if is_simple else getattr(statement, "condition", None)
    return [] if own is None else [call for call in nodes_in(own, adapter.Call) if call_name(call)]


def product(extents: Any) -> Expr:
    """The product of extents, in 64 bits."""
    return math.prod((as_integer(e, "int64") for e in extents), start=adapter.const(1, "int64"))
