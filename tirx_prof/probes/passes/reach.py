"""Which threads of a block can come to each statement, from the conditions around it."""

import collections
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from tirx_prof.capture.model import Array
from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARP_THREADS, WARPGROUP_THREADS
from tirx_prof.codegen.ir import Expr, Stmt, thread_ids
from tirx_prof.probes.passes.regions import is_jump
from tirx_prof.probes.passes.statements import predicate_of
from tirx_prof.support.frames import Frame


class Unknown(Enum):
    """A value that is not known until the launch, by how much it can differ between threads."""

    UNIFORM = "the same in all threads"
    BY_WARPGROUP = "the same within each warpgroup"
    VARYING = "may differ between threads"


Value = Array | Unknown
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    "Mod": np.fmod,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
    "BitwiseXor": operator.xor,
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
}
_SHUFFLES = ("tirx.tvm_warp_shuffle", "tirx.cuda.__shfl_sync")
_OPAQUE = ("tirx.cuda.func_call", "tirx.call_extern", "tirx.call_pure_extern")


@dataclass(frozen=True)
class _Path:
    """The threads that may be at a statement. `doubts` are the unknown conditions on the way."""

    threads: Array
    doubts: dict[Stmt, bool]
    in_loop: bool

    def is_split_by(self, other: "_Path") -> bool:
        """Whether some of these threads may have taken the other path, and some not."""
        took = other.threads[self.threads]
        return bool(took.any() and not (took.all() and other.doubts.keys() <= self.doubts.keys()))


class Reach:
    """Which threads can reach each statement: `of[statement]` has a flag for each thread.

    A condition that is not known lets all through. `unsure` holds the statements under such a
    condition that may differ between threads, and for each whether that condition stands outside
    all loops, as one that divides roles does. Those that are also in `by_warpgroup` are unsure only
    in which whole warpgroups come there.
    """

    def __init__(self, entry: Stmt, threads: int) -> None:
        self.threads = np.arange(threads)
        self.of: dict[Stmt, Array] = {}
        self.unsure: dict[Stmt, bool] = {}
        self.by_warpgroup: set[Stmt] = set()
        self._by_warpgroup: set[Stmt] = set()  # the conditions behind those
        self._values: dict[Any, Value] = thread_ids(entry, self.threads)
        self._stores = collections.Counter(
            s.buffer for s in ir.walk(entry) if isinstance(s, ir.BufferStore)
        )
        self._paths: dict[Stmt, _Path] = {}
        self._written: dict[Any, dict[object, _Path]] = collections.defaultdict(dict)
        self._path = everyone = _Path(np.ones(threads, bool), {}, False)
        self._visit(entry, everyone)
        self._path = everyone

    def value(self, expression: Expr) -> Value:
        """The value of an integer expression in each thread, or how it varies if unknown."""
        if isinstance(expression, int):
            return np.full(len(self.threads), expression)
        with np.errstate(all="ignore"):
            found = self._evaluate(expression)
        if isinstance(found, Unknown):
            return found
        if not ir.is_integer(expression):
            return _join(found)
        bits = ir.dtype_of(expression).removeprefix("uint")
        mask = (1 << int(bits)) - 1 if bits in ("8", "16", "32") else -1
        return found.astype(np.int64) & mask

    def value_at(self, statement: Stmt, expression: Expr) -> Value:
        """The `value` of an expression as the threads that reach a statement see it."""
        everyone, self._path = self._path, self._paths[statement]
        found, self._path = self.value(expression), everyone
        return found

    def warps_by_line(self) -> dict[tuple[Frame, ...], Array]:
        """For each line of the source, with its callers, a mask of the warps that can reach it."""
        firsts = self.threads[::WARP_THREADS]
        found: dict[tuple[Frame, ...], Array] = {}
        for statement, here in self.of.items():
            if not isinstance(statement, ir.SeqStmt) and (frames := ir.frames(statement)):
                found[frames] = np.logical_or.reduceat(here, firsts) | found.get(frames, False)
        return found

    def _visit(self, statement: Stmt, path: _Path) -> Array:
        """Record who reaches a statement; returns the threads that surely jump out of it."""
        self._path = path
        predicate = predicate_of(statement)
        own = path if predicate is None else self._branches(statement, predicate, path)[0]
        self._paths[statement], self.of[statement] = own, own.threads
        if own.doubts:
            self.unsure[statement] = any(own.doubts.values())
            if own.doubts.keys() <= self._by_warpgroup:
                self.by_warpgroup.add(statement)
        self._define(statement)
        blocks, gone = ir.blocks_of(statement), path.threads & is_jump(statement)
        if isinstance(statement, ir.IfThenElse):
            branches = self._branches(statement, statement.condition, path)
            stays = [branch.threads for branch in branches]
            for index, block in enumerate(blocks):
                stays[index] = stays[index] & ~self._visit(block, branches[index])
            return np.asarray(path.threads & ~stays[0] & ~stays[1])
        if ir.is_loop(statement):
            self._visit(blocks[0], self._into_loop(statement, replace(path, in_loop=True)))
            return gone
        for block in blocks:
            gone = gone | self._visit(block, path)
            path = replace(path, threads=path.threads & ~gone)
            if any(is_jump(s) and self._paths[s].doubts != path.doubts for s in _nearest(block)):
                path = replace(path, doubts=path.doubts | {block: False})
        return gone

    def _branches(self, statement: Stmt, condition: Expr, path: _Path) -> list[_Path]:
        *outcomes, spread = self._outcomes(condition)
        varies = spread is not Unknown.UNIFORM
        if spread is Unknown.BY_WARPGROUP:
            self._by_warpgroup.add(statement)
        doubts = path.doubts | ({statement: not path.in_loop} if varies else {})
        return [_Path(path.threads & possible, doubts, path.in_loop) for possible in outcomes]

    def _into_loop(self, loop: Stmt, path: _Path) -> _Path:
        if isinstance(loop, ir.While):
            return path
        self._values[loop.loop_var] = _join(self.value(loop.min))
        return self._branches(loop, loop.extent > 0, path)[0]

    def _define(self, statement: Stmt) -> None:
        if isinstance(statement, ir.Bind):
            self._values[statement.var] = self.value(statement.value)
        elif isinstance(statement, ir.BufferStore):
            if self._is_followed(statement.buffer):
                self._store(statement.buffer, self.value(statement.value))
        elif (name := ir.op_name(statement)).startswith("tirx.ptx."):
            first = (
                getattr(statement.value.args[0], "source", None) if statement.value.args else None
            )
            if first is not None and "elect" not in name and not self._is_followed(first):
                return
            arguments = list(statement.value.args)
            targets = [getattr(argument, "source", None) for argument in arguments[:2]]
            if name == "tirx.ptx.elect_sync" and targets[1] is not None:
                self._store(targets[1], self._elected())
            elif name == "tirx.ptx.shfl_sync" and "idx" in (str(a).strip('"') for a in arguments):
                self._store(targets[0], self._shuffled(*arguments[1:3]))
            elif targets[0] is not None and ir.scope_of(targets[0]) == "local":
                known = self._values.get(targets[0], Unknown.UNIFORM)
                self._values[targets[0]] = _join(known, *map(self.value, arguments[1:]))

    def _is_followed(self, buffer: Any) -> bool:
        """Whether a store to it can tell anything. An array of floats is each thread's own data."""
        if buffer not in self._values and "float" in str(buffer.dtype) and not ir.is_scalar(buffer):
            self._values |= {buffer: Unknown.VARYING} if ir.scope_of(buffer) == "local" else {}
        return self._values.get(buffer) is not Unknown.VARYING

    def _store(self, buffer: Any, value: Value) -> None:
        """Track a store. A local scalar that is set once from the thread's index stays known."""
        if ir.scope_of(buffer) != "local":
            return
        self._written[buffer][self._path.threads.tobytes(), *self._path.doubts] = self._path
        is_once = buffer not in self._values and self._stores[buffer] <= 1
        if is_once and ir.is_scalar(buffer) and _join(value) is not Unknown.UNIFORM:
            self._values[buffer] = value
        else:
            self._values[buffer] = _join(self._values.get(buffer, Unknown.UNIFORM), value)

    def _outcomes(self, condition: Expr) -> tuple[Array, Array, Unknown]:
        """The threads in which a condition may hold and may fail, and how unknown parts vary."""
        kind = type(condition).__name__
        if kind == "Not":
            holds, fails, varies = self._outcomes(condition.a)
            return fails, holds, varies
        if kind in ("And", "Or", "BitwiseAnd", "BitwiseOr") and (ir.dtype_of(condition) == "bool"):
            a, b = self._outcomes(condition.a), self._outcomes(condition.b)
            if kind.endswith("And"):
                return a[0] & b[0], a[1] | b[1], _join(a[2], b[2])
            return a[0] | b[0], a[1] & b[1], _join(a[2], b[2])
        value = self.value(condition)
        if isinstance(value, Unknown):
            everyone = np.ones(len(self.threads), bool)
            return everyone, everyone, value
        return value != 0, value == 0, Unknown.UNIFORM

    def _evaluate(self, expression: Expr) -> Value:
        kind = type(expression).__name__
        if kind == "IntImm":
            return np.full(len(self.threads), int(expression.value))
        if kind == "Var" or (kind == "Call" and expression in self._values):
            return self._values.get(expression, Unknown.UNIFORM)
        if kind == "TensorLoad":
            stored = self._values.get(expression.source, Unknown.UNIFORM)
            writers = self._written.get(expression.source, {}).values()
            if isinstance(stored, Unknown) and any(map(self._path.is_split_by, writers)):
                return Unknown.VARYING
            indices = _join(*map(self.value, expression.indices))
            return stored if indices is Unknown.UNIFORM else _join(stored, indices)
        if kind == "Call" and hasattr(expression.op, "name"):
            return self._call(ir.call_name(expression), list(expression.args))
        if kind in _BINARY:
            return _apply(_BINARY[kind], self.value(expression.a), self.value(expression.b))
        if kind == "Not":
            return _apply(np.logical_not, self.value(expression.a))
        if kind == "Cast":
            is_bool = ir.dtype_of(expression) == "bool"
            return _apply(lambda a: a != 0 if is_bool else a, self.value(expression.value))
        if kind == "Select":
            parts = (expression.condition, expression.true_value, expression.false_value)
            return _apply(np.where, *map(self.value, parts))
        return Unknown.UNIFORM if kind.endswith("Imm") else Unknown.VARYING

    def _call(self, name: str, arguments: list[Expr]) -> Value:
        if name == "tirx.cuda.elect_sync":
            return self._elected()
        if name == "tirx.cuda.thread_rank":
            return self.threads
        if name == "tirx.filter":
            return self.value(arguments[-1])
        if name == "prim.if_then_else":
            return _apply(np.where, *map(self.value, arguments))
        if name in _SHUFFLES:
            return self._shuffled(*arguments[1:3])
        if name == "tirx.cuda.mov_sreg":
            register = str(arguments[-1].value)
            known = {"tid.x": self.threads, "laneid": self.threads % WARP_THREADS}
            varies = register.startswith(("tid", "lane", "warpid"))
            return known.get(register, Unknown.VARYING if varies else Unknown.UNIFORM)
        return Unknown.VARYING if name in _OPAQUE else _join(*map(self.value, arguments))

    def _elected(self) -> Array:
        """A mask of the threads that `elect.sync` picks: in hardware, each warp's first."""
        elected: Array = self.threads % WARP_THREADS == 0
        return elected

    def _shuffled(self, source: Expr, lane: Expr) -> Value:
        first = self.threads - self.threads % WARP_THREADS

        def fetch(values: Array, lanes: Array) -> Array:
            return np.asarray(values.take(first + lanes % WARP_THREADS, mode="clip"))

        return _apply(fetch, self.value(source), self.value(lane))


def _nearest(statement: Stmt) -> Iterator[Stmt]:
    """A statement, and those within it that are in no loop."""
    yield statement
    for block in () if ir.is_loop(statement) else ir.blocks_of(statement):
        yield from _nearest(block)


def _apply(function: Callable[..., Any], *values: Value) -> Value:
    if any(isinstance(value, Unknown) for value in values):
        return _join(*values)
    return np.asarray(function(*values))


def _join(*values: Value) -> Unknown:
    """How the result of an unknown operation on these values can vary between threads."""
    return max(map(_spread, values), key=list(Unknown).index, default=Unknown.UNIFORM)


def _spread(value: Value) -> Unknown:
    if isinstance(value, Unknown):
        return value
    if (value == value[0]).all():
        return Unknown.UNIFORM
    firsts = value[::WARPGROUP_THREADS].repeat(WARPGROUP_THREADS)[: len(value)]
    return Unknown.BY_WARPGROUP if (value == firsts).all() else Unknown.VARYING
