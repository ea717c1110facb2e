"""The adapter for the package apache-tvm 0.27: its nodes, its compiler and its script builder."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.backend.cuda.codegen import register_codegen as register_codegen
from tvm.backend.cuda.op import cuda_func_call
from tvm.script import tirx as script
from tvm.script.ir_builder import IRBuilder
from tvm.support import nvcc as nvcc

from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.ir import nodes
from tirx_prof.codegen.ir.nodes import DYNAMIC_SHARED_BYTES, Buffer, Expr, IRModule, Stmt, product
from tirx_prof.support.errors import Error

Call, TensorLoad, ExprNode, Function = tvm.ir.Call, tvm.ir.TensorLoad, tirx.Expr, tirx.PrimFunc
Break, Continue, Return = tirx.stmt.Break, tirx.stmt.Continue, tirx.stmt.Return
AllocBuffer, AttrStmt, Bind = tirx.AllocBuffer, tirx.AttrStmt, tirx.Bind
BufferStore, DeclBuffer, EQ = tirx.BufferStore, tirx.DeclBuffer, tirx.EQ
Evaluate, For, ForKind = tirx.Evaluate, tirx.For, tirx.ForKind
GE, IfThenElse, IntImm = tirx.GE, tirx.IfThenElse, tirx.IntImm
Or, SeqStmt, TilePrimitiveCall = tirx.Or, tirx.SeqStmt, tirx.TilePrimitiveCall
Var, While, call_intrin = tirx.Var, tirx.While, tirx.call_intrin
call_packed, const, decl_buffer = tirx.call_packed, tirx.const, tirx.decl_buffer
Max, is_buffer_var, stack_alloca = tirx.Max, tirx.is_buffer_var, tirx.tvm_stack_alloca

TVM_VERSION = str(tvm.__version__)
READ_FIELD = "tirx.tvm_struct_get"
RENAMED_OPS: dict[str, str] = {}
# The module with the steps of a build, and the names of the whole and of two steps there.
# `tvm.compile`, `tvm.build` and Relax all go through `tvm.tirx.build`.
steps = sys.modules["tvm.tirx.build"]
BUILD, SPLIT, GENERATE = "build", "split_host_device_mods", "codegen_build"

# Values of ScopeIdDef.scope: which id is counted within which parent.
_CLUSTER_IN_GRID, _BLOCK_IN_GRID, _BLOCK_IN_CLUSTER = 0, 1, 2
_WARPGROUP_IN_BLOCK, _WARP_IN_BLOCK, _WARP_IN_WARPGROUP = 3, 4, 5
_THREAD_IN_WARP, _THREAD_IN_BLOCK, _THREAD_IN_WARPGROUP = 6, 7, 8
_BLOCK_IN_PAIR = 9
# The threads in what is counted, and in its parent if that is not the block.
_UNITS = {
    _THREAD_IN_BLOCK: (1, None),
    _WARP_IN_BLOCK: (WARP_THREADS, None),
    _WARPGROUP_IN_BLOCK: (WARPGROUP_THREADS, None),
    _WARP_IN_WARPGROUP: (WARP_THREADS, WARPGROUP_THREADS),
    _THREAD_IN_WARP: (1, WARP_THREADS),
    _THREAD_IN_WARPGROUP: (1, WARPGROUP_THREADS),
}
_SCOPES = {
    "blockIdx": (_BLOCK_IN_GRID, _CLUSTER_IN_GRID),
    "threadIdx": (_THREAD_IN_BLOCK, _WARP_IN_BLOCK, _WARPGROUP_IN_BLOCK),
}

# TVM's parser inspects the whole stack for each inlined helper and each allocation. For a frame
# that has no file, `inspect` searches every loaded module, unless it knows that there is none.
inspect.modulesbyfile.update({"<ast>": "", "<string>": ""})


def compile_module(module: IRModule, target: Any) -> Any:
    """The executable that the TIRx pipeline makes of a module."""
    return tvm.compile(module, target=target, tir_pipeline="tirx")


def starts_from_kernels(pipeline: Any) -> bool:
    """Whether a pipeline takes kernels, and not blocks and loops that are no kernel yet."""
    return bool(pipeline == "tirx")


def backend_config(node: IRModule | Stmt) -> str | None:
    """None: this package takes its compiler's settings from the environment."""
    return None


def compiled(cubin: bytes) -> Any:
    """What the compile callback returns."""
    return bytearray(cubin)


def register_op(name: str) -> None:
    """Define `tirx.<name>` as an intrinsic of device code that has effects."""
    op = f"tirx.{name}"
    tvm.ir.register_op_attr(op, "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
    tvm.ir.register_op_attr(op, "TScriptPrinterName", name, level=20)
    tvm.ir.register_op_attr(op, "TIRxOpCategory", "device_intrin")


def cuda_call(name: str, arguments: Sequence[Any], source: str, returns: str) -> Expr:
    """A call of a CUDA function, whose source is its last operand."""
    return cuda_func_call(name, *arguments, source_code=source, return_type=returns)


def alloc_local(dtype: str) -> Buffer:
    """Emit the allocation of one word in each thread of the kernel that is being built."""
    return script.alloc_buffer([1], dtype, scope="local", align=8)


def store(buffer: Buffer, value: Expr) -> None:
    """Emit a store to a word from `alloc_local`."""
    script.buffer_store(buffer, value, [0])


@contextlib.contextmanager
def emit_if(condition: Expr) -> Iterator[None]:
    """Put what the block emits under a condition."""
    with script.If(condition), script.Then():
        yield


def located_here(value: Expr) -> Expr:
    """An expression with the source location that the builder is at."""
    return IRBuilder.current()._set_current_source_span(value)


def parser_error(kind: type[Error]) -> type[Error]:
    """A subclass that passes the parser, which replaces any other type and hides its text."""
    return type(kind.__name__, (kind, tvm.error.DiagnosticError), {"__module__": kind.__module__})


def source_ranges(node: Any) -> list[tuple[str, int, int]]:
    """The file, first and last line behind a node, from the kernel into its helpers."""
    span = node.span
    spans = span.spans if isinstance(span, tvm.ir.SequentialSpan) else [span] if span else []
    return [(str(it.source_name.name), int(it.line), int(it.end_line)) for it in spans]


def as_block(body: Stmt) -> Stmt:
    """The body of a branch, loop or scope, which is a sequence only if it has several steps."""
    return body


def with_body(statement: Stmt, body: Stmt) -> Stmt:
    """A `for` or a scope with another body."""
    s = statement
    if isinstance(s, AttrStmt):
        return AttrStmt(s.node, s.attr_key, s.value, body, s.span)
    loop = (s.loop_var, s.min, s.extent, s.kind)
    return For(*loop, body, s.thread_binding, s.annotations, s.step, s.span)


def tile_operands(statement: Stmt) -> tuple[str, list[Buffer | None]]:
    """What a tile primitive does, and the buffer behind each operand, with the result first."""
    buffers = [getattr(argument, "source", None) for argument in statement.args]
    return str(statement.op.name).removeprefix("tirx."), buffers


def thread_axis(statement: Stmt) -> tuple[str, Expr, Expr] | None:
    """The name, the variable and the extent of the thread axis that a statement opens."""
    if nodes.is_attribute(statement, "thread_extent"):
        node = statement.node
        if isinstance(node, Var):
            return str(node.name), node, statement.value
        return str(node.thread_tag), node.var, statement.value
    if isinstance(statement, For) and statement.thread_binding is not None:
        return str(statement.thread_binding.thread_tag), statement.loop_var, statement.extent
    return None


def starts_kernel(statement: Stmt) -> bool:
    """Whether a scope's body is device code. A `T.device_entry()` must declare ids for that."""
    if nodes.is_attribute(statement, nodes.DEVICE_ENTRY):
        return any(map(is_thread_id, nodes.walk(statement)))
    if nodes.is_attribute(statement, "target"):
        return str(statement.node.kind.name) == "cuda"
    return nodes.is_attribute(statement, "device_scope")


def is_thread_id(statement: Stmt) -> bool:
    """Whether a statement only declares ids, as `T.thread_id` does, and is no code."""
    return isinstance(statement, tirx.stmt.ScopeIdDefStmt)


def launch_declaration(entry: Stmt, axes: str) -> Stmt | None:
    """The statement that declares the extents of "blockIdx" or "threadIdx"."""
    return next((s for s, it in _definitions(entry) if int(it.scope) in _SCOPES[axes]), None)


def declared_extents(entry: Stmt) -> dict[str, Expr]:
    """The extent of each axis of the launch that a kernel's ids declare, such as "threadIdx.x"."""
    declared: dict[int, list[Expr]] = {}
    for _, definition in _definitions(entry):
        if definition.extents is not None:
            declared.setdefault(int(definition.scope), list(definition.extents))

    def count(scope: int, default: Expr) -> Expr:
        return product(declared[scope]) if scope in declared else default

    blocks, cluster, threads = (
        declared.get(scope, []) for scope in (_BLOCK_IN_GRID, _BLOCK_IN_CLUSTER, _THREAD_IN_BLOCK)
    )
    if clusters := declared.get(_CLUSTER_IN_GRID):
        if blocks and not cluster:
            cluster = [product(blocks) // product(clusters)]
        blocks = blocks or [*map(product, itertools.zip_longest(clusters, cluster, fillvalue=1))]
    blocks, cluster = blocks or cluster, cluster or declared.get(_BLOCK_IN_PAIR, [])
    warp = count(_THREAD_IN_WARP, WARP_THREADS)
    if not threads and _WARP_IN_BLOCK in declared:
        threads = [count(_WARP_IN_BLOCK, 1) * warp]
    elif not threads and _WARPGROUP_IN_BLOCK in declared:
        warps = count(_WARP_IN_WARPGROUP, WARPGROUP_THREADS // WARP_THREADS)
        threads = [count(_WARPGROUP_IN_BLOCK, 1) * count(_THREAD_IN_WARPGROUP, warps * warp)]
    axes = {"blockIdx": blocks, "clusterCtaIdx": cluster, "threadIdx": threads}
    return {
        f"{prefix}.{letter}": extent
        for prefix, extents in axes.items()
        for letter, extent in zip("xyz", extents, strict=False)
    }


def declared_ids(entry: Stmt, threads: Any, block: Sequence[int]) -> dict[Expr, Any]:
    """The value of each id that tells threads apart, for an array of linear indices."""
    found = {}
    for _, definition in _definitions(entry):
        if int(definition.scope) in _UNITS:
            unit, parent = _UNITS[int(definition.scope)]
            index = (threads % parent if parent else threads) // unit
            *leading, last = definition.def_ids
            for variable, extent in zip(leading, definition.extents or (), strict=False):
                index, found[variable] = divmod(index, nodes.constant(extent))
            if int(definition.scope) == _THREAD_IN_BLOCK and definition.extents is not None:
                # A further axis may be bound by a loop.
                index = index % nodes.constant(definition.extents[-1])
            found[last] = index
    return found


def declared_shared_bytes(entry: Stmt) -> Expr | None:
    """The dynamic shared memory that a kernel asks for, if it names a size."""
    sizes = [it.value for it in nodes.walk(entry) if nodes.is_attribute(it, DYNAMIC_SHARED_BYTES)]
    return sizes[-1] if sizes else None


def with_shared_bytes(entry: Stmt, size_bytes: int) -> Stmt:
    """A kernel that is launched with this much dynamic shared memory."""
    key = DYNAMIC_SHARED_BYTES
    entry = nodes.transform(entry, lambda s: s.body if nodes.is_attribute(s, key) else s)
    declaration = AttrStmt(0, key, const(size_bytes, "int64"), Evaluate(0))
    return nodes.inside_scopes(entry, lambda s: nodes.sequence(declaration, s))


def _definitions(entry: Stmt) -> Iterator[tuple[Stmt, Any]]:
    return ((it, getattr(it, "def")) for it in nodes.walk(entry) if is_thread_id(it))
