"""The adapter for the package apache-tvm-tirx 0.1, which is imported as `tvm_tirx`.

It presents that package's nodes under the names and fields of apache-tvm, so that passes are
written once. A `_Form` stands for a node that this package has as an op, or makes another way.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm_ffi
import tvm_tirx as tvm
from tvm_tirx import ir, tirx
from tvm_tirx.backend.cuda.codegen import register_codegen as register_codegen
from tvm_tirx.script import tirx as script
from tvm_tirx.script.ir_builder import IRBuilder
from tvm_tirx.support import nvcc as nvcc

from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.ir import nodes
from tirx_prof.codegen.ir.nodes import Buffer, Expr, IRModule, Stmt
from tirx_prof.support.errors import Error

Call, TensorLoad, ExprNode, Function = ir.Call, ir.TensorLoad, ir.Expr, tirx.Function
Break, Continue, Return, SeqStmt = ir.Break, ir.Continue, ir.Return, ir.SeqStmt
AttrStmt, For, ForKind = ir.RegionStmt, ir.For, ir.ForKind
IfThenElse, While, IntImm, Var, const = ir.If, ir.While, ir.IntImm, ir.Var, ir.const
EQ, GE, Or, call_packed = tirx.EQ, tirx.GE, tirx.Or, tirx.call_packed
Max, is_buffer_var, stack_alloca = tirx.Max, tirx.is_tensor_var, tirx.stack_alloca

TVM_VERSION = str(tvm.__version__)
READ_FIELD = "tirx.abi_field_get"
RENAMED_OPS = {
    "tirx.tensor_data_ptr": "tirx.buffer_data",
    "tirx.gpu_storage_sync": "tirx.tvm_storage_sync",
    "tirx.gpu_thread_filter": "tirx.filter",
    "tirx.gpu_thread_return": "tirx.thread_return",
    "tirx.gpu_warp_shuffle": "tirx.tvm_warp_shuffle",
}
# The module with the steps of a build, and the names of the whole and of two steps there.
steps = sys.modules[tirx.compile.__module__]
BUILD, SPLIT, GENERATE = "compile", "_split_host_device_modules", "_build_for_target"

_LAUNCH_FIELDS, _POOL_BYTES = "cuda.launch_fields", "cuda.smem_required"
_SHARED_BYTES = "dynamic_smem_bytes"
_AXES = {"grid": "blockIdx", "block": "threadIdx", "cluster": "clusterCtaIdx"}
# For each id: the threads in what it counts, and in its parent if that is not the block.
_IDS = {
    "tirx.cuda.linear_thread_id": (1, None),
    "tirx.cuda.warp_id": (WARP_THREADS, None),
    "tirx.cuda.warpgroup_id": (WARPGROUP_THREADS, None),
    "tirx.cuda.warp_in_warpgroup": (WARP_THREADS, WARPGROUP_THREADS),
    "tirx.cuda.lane_id": (1, WARP_THREADS),
    "tirx.cuda.thread_in_warpgroup": (1, WARPGROUP_THREADS),
}
_NOTHING = ir.Evaluate(const(0, "int32"))


class _Form(type):
    """A class of statements that is told by what they hold; calling it makes one."""

    matches: Callable[[Any], bool]
    make: Callable[..., Stmt]

    def __instancecheck__(cls, statement: Any) -> bool:
        return cls.matches(statement)

    def __call__(cls, *arguments: Any) -> Stmt:
        return cls.make(*arguments)


def _form(name: str, matches: Callable[[Any], bool], make: Callable[..., Stmt] | None) -> _Form:
    return _Form(name, (), {"matches": matches, "make": make})


def _binds(statement: Any, op: str) -> bool:
    return isinstance(statement, ir.Bind) and nodes.call_name(statement.value) == op


def _allocation(buffer: Buffer) -> Stmt:
    return ir.Bind(buffer, Call("tirx.alloc_tensor", [], attrs={}, ty_args=[buffer.ty]))


AllocBuffer = _form("AllocBuffer", lambda it: _binds(it, "tirx.alloc_tensor"), _allocation)
DeclBuffer = _form("DeclBuffer", lambda it: _binds(it, "tirx.decl_tensor"), None)
Bind = _form("Bind", lambda it: isinstance(it, ir.Bind) and not is_buffer_var(it.var), ir.Bind)
BufferStore = _form(
    "BufferStore",
    lambda it: isinstance(it, ir.TensorStore),
    lambda buffer, value, indices, *span: ir.TensorStore(buffer, indices, value, *span),
)
Evaluate = _form(
    "Evaluate",
    lambda it: isinstance(it, ir.Evaluate),
    lambda value, span=None: ir.Evaluate(value, ir.UNKNOWN_LOC if span is None else span),
)
TilePrimitiveCall = _form("TilePrimitiveCall", lambda it: ".tile." in nodes.op_name(it), None)

for _node, _fields in {
    ir.Stmt: {"span": "loc"},
    Function: {"span": "loc"},
    ir.Bind: {"buffer": "var"},
    ir.TensorStore: {"buffer": "dest"},
    ir.RegionStmt: {"attr_key": "op.name"},
    For: {"loop_var": "var", "min": "begin"},
}.items():
    for _alias, _field in _fields.items():
        setattr(_node, _alias, property(operator.attrgetter(_field)))
For.extent = property(lambda loop: loop.end - loop.begin)


def compile_module(module: IRModule, target: Any) -> Any:
    """The executable that the TIRx pipeline makes of a module."""
    return tirx.compile(module, target, "tirx")


def starts_from_kernels(pipeline: Any) -> bool:
    """Whether a pipeline takes kernels; in this package, all do."""
    return True


def backend_config(node: IRModule | Stmt) -> str | None:
    """The compiler's settings as JSON, of a kernel or a module of kernels; "" for the defaults."""
    return str(getattr(node.attrs, "backend_config", ""))


def compiled(cubin: bytes) -> Any:
    """What the compile callback returns."""
    return [bytearray(cubin), "cubin"]


def register_op(name: str) -> None:
    """Define `tirx.<name>` as an intrinsic of device code that has effects."""
    op = f"tirx.{name}"
    tvm_ffi.get_global_func("ir.RegisterOp")(op, "A statement of tirx-prof")
    ir.Op.get(op).set_signature(var_args="operands")
    ir.register_op_attr(op, "TCallEffectKind", ir.CallEffectKind.Opaque)


def call_intrin(dtype: str, op: str, *arguments: Any) -> Expr:
    """A call of an op, with a result of this type."""
    return Call(op, arguments, ty=dtype)


def cuda_call(name: str, arguments: Sequence[Any], source: str, returns: str) -> Expr:
    """A call of a CUDA function, whose source is its last operand."""
    return call_intrin(returns, "tirx.cuda.func_call", name, *arguments, source)


def decl_buffer(shape: Sequence[int], dtype: str, name: str, scope: str) -> Buffer:
    """A variable for a buffer, which an `AllocBuffer` must then define."""
    return Var(name, tirx.TensorType(shape, dtype, scope))


def alloc_local(dtype: str) -> Buffer:
    """Emit the allocation of one word in each thread of the kernel that is being built."""
    return script.alloc_local([1], dtype, align=8).value


def store(buffer: Buffer, value: Expr) -> None:
    """Emit a store to a word from `alloc_local`."""
    script.assign(buffer[0], value)


@contextlib.contextmanager
def emit_if(condition: Expr) -> Iterator[None]:
    """Put what the block emits under a condition."""
    with script.if_(condition), script.then_():
        yield


def located_here(value: Expr) -> Expr:
    """An expression with the source location that the builder is at."""
    return IRBuilder.current()._attach_loc(value)


def parser_error(kind: type[Error]) -> type[Error]:
    """The type itself: this package's parser lets every error pass."""
    return kind


def source_ranges(node: Any) -> list[tuple[str, int, int]]:
    """The file, first and last line behind a node, from the kernel into its helpers.

    An `if` or a loop may have no location of its own, where its condition or its bound has one.
    """
    parts = (node, *(getattr(node, it, None) for it in ("condition", "loop_var")))
    return next(filter(None, (_ranges(it.loc) for it in parts if it is not None)), [])


def _ranges(location: Any) -> list[tuple[str, int, int]]:
    if isinstance(location, ir.CallSiteLoc):
        return _ranges(location.caller) + _ranges(location.callee)
    if isinstance(location, ir.SourceLoc):
        return [(str(location.source_name.name), location.start_line, location.end_line)]
    return []


def as_block(body: Stmt) -> Stmt:
    """The body of a branch, loop or scope, as a sequence only if it has several steps."""
    inner = body.seq
    return body if len(inner) > 1 else inner[0] if inner else _NOTHING


def with_body(statement: Stmt, body: Stmt) -> Stmt:
    """A `for` or a scope with another body."""
    s = statement
    if isinstance(s, AttrStmt):
        return AttrStmt(s.op, s.args, s.body_params, s.attrs, body, s.result_vars, s.loc)
    return For(s.var, s.begin, s.end, s.step, s.kind, body, s.annotations, s.loc)


def tile_operands(statement: Stmt) -> tuple[str, list[Buffer | None]]:
    """What a tile primitive does, and the buffer behind each operand, with the result first."""
    first, second, *_ = statement.value.args
    if not isinstance(first, ir.StringImm):  # a function that is applied to each element
        return "tile.ewise", [second.source]
    return f"ptx.{first.value}", [getattr(it, "source", None) for it in second.fields]


def thread_axis(statement: Stmt) -> tuple[str, Expr, Expr] | None:
    """The name, the variable and the extent of the thread axis that a statement opens."""
    if not nodes.is_attribute(statement, "tirx.launch_thread"):
        return None
    return str(statement.args[0].value), statement.body_params[0], statement.args[1]


def starts_kernel(statement: Stmt) -> bool:
    """Whether a scope's body is device code."""
    keys = (nodes.DEVICE_ENTRY, "tirx.device_scope")
    return any(nodes.is_attribute(statement, key) for key in keys)


def is_thread_id(statement: Stmt) -> bool:
    """False: ids are calls in this package, and no statement declares them."""
    return False


def launch_declaration(entry: Stmt, axes: str) -> Stmt | None:
    """The statement that declares the extents of "blockIdx" or "threadIdx"."""
    return entry if _launch(entry) else None


def declared_extents(entry: Stmt) -> dict[str, Expr]:
    """The extent of each axis of a kernel's `LaunchConfig`, such as "threadIdx.x"."""
    fields = ((*name.partition("."), value) for name, value in _launch(entry).items())
    return {f"{_AXES[name]}.{axis}": value for name, _, axis, value in fields if name in _AXES}


def declared_ids(entry: Stmt, threads: Any, block: Sequence[int]) -> dict[Expr, Any]:
    """The value of each call that tells threads apart, for an array of linear indices."""
    found = {}
    for call in nodes.nodes_in(entry, Call):
        name = nodes.call_name(call)
        if name == "tirx.cuda.thread_idx":
            axis = "xyz".index(call.args[0].value)
            found[call] = threads // math.prod(block[:axis]) % block[axis]
        elif name == "tirx.cuda.block_dim":
            found[call] = threads * 0 + block["xyz".index(call.args[0].value)]
        elif name in _IDS:
            unit, parent = _IDS[name]
            found[call] = (threads % parent if parent else threads) // unit
    return found


def declared_shared_bytes(entry: Stmt) -> Expr | None:
    """The dynamic shared memory that a kernel asks for, if it or its pool names a size."""
    return _launch(entry).get(_SHARED_BYTES, entry.attrs.get(_POOL_BYTES))


def with_shared_bytes(entry: Stmt, size_bytes: int) -> Stmt:
    """A kernel that is launched with this much dynamic shared memory."""
    s, launch = entry, _launch(entry)
    if not launch:
        return _with_allocation(entry, size_bytes)
    launch[_SHARED_BYTES] = const(size_bytes, "int64")
    attributes = {**dict(s.attrs.items()), _LAUNCH_FIELDS: list(launch)}
    return AttrStmt(s.op, [*launch.values()], s.body_params, attributes, s.body, None, s.loc)


def _with_allocation(entry: Stmt, size_bytes: int) -> Stmt:
    """A kernel without a `LaunchConfig` gets what it allocates, which it may do only once."""
    allocations = (it for it in nodes.walk(entry) if isinstance(it, AllocBuffer))
    own = next((it for it in allocations if nodes.scope_of(it.var) == "shared.dyn"), None)
    alignment = 0 if own is None else own.var.data_alignment
    room = Var("prof_shared", tirx.TensorType([size_bytes], "uint8", "shared.dyn", alignment))
    if own is not None:
        start = tirx.reinterpret(room.data, ty=own.var.data.ty)
        view = ir.Bind(own.var, Call("tirx.decl_tensor", [start], ty_args=[own.var.ty]), own.loc)
        entry = nodes.transform(entry, lambda it: view if it.same_as(own) else it)
    return nodes.inside_scopes(entry, lambda inner: nodes.sequence(AllocBuffer(room), inner))


def _launch(statement: Stmt) -> dict[str, Expr]:
    """The fields of a `T.device_entry`'s `LaunchConfig`; nothing for another statement."""
    if not nodes.is_attribute(statement, nodes.DEVICE_ENTRY):
        return {}
    return dict(zip(map(str, statement.attrs.get(_LAUNCH_FIELDS, ())), statement.args, strict=True))
