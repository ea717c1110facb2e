"""Which threads of a block can come to each statement, from the conditions around it."""

import collections
import operator
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np
from tvm import tirx

from tirx_prof.codegen import tvm_compat
from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.codegen.entries import thread_ids
from tirx_prof.codegen.tvm_compat import Expr, Stmt
from tirx_prof.trace.model import Array


class Unknown(Enum):
    """A value that only the launch decides."""

    UNIFORM = "the same in all threads"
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


class Reach:
    """`of[statement]` has a flag for each thread. A condition that is not known lets all through.

    `unsure` holds the statements under such a condition that may differ between threads, and for
    each whether that condition stands outside all loops, as one that divides roles does.
    """

    def __init__(self, entry: Stmt, threads: int) -> None:
        self.threads = np.arange(threads)
        self.of: dict[Stmt, Array] = {}
        self.unsure: dict[Stmt, bool] = {}
        self._values: dict[Any, Value] = thread_ids(entry, self.threads)
        self._stores = collections.Counter(
            s.buffer for s in tvm_compat.walk(entry) if isinstance(s, tirx.BufferStore)
        )
        self._visit(entry, np.ones(threads, bool), None, False)

    def value(self, expression: Expr) -> Value:
        """An integer expression in each thread."""
        if isinstance(expression, int):
            return np.full(len(self.threads), expression)
        with np.errstate(all="ignore"):
            found = self._evaluate(expression)
        if isinstance(found, Unknown):
            return found
        if not tvm_compat.is_integer(expression):
            return _join(found)
        bits = tvm_compat.dtype_of(expression).removeprefix("uint")
        mask = (1 << int(bits)) - 1 if bits in ("8", "16", "32") else -1
        return found.astype(np.int64) & mask

    def _visit(self, statement: Stmt, here: Array, unsure: bool | None, in_loop: bool) -> None:
        self.of[statement] = here
        if unsure is not None:
            self.unsure[statement] = unsure
        self._define(statement)
        blocks = tvm_compat.blocks_of(statement)
        if isinstance(statement, tirx.IfThenElse):
            *outcomes, varies = self._outcomes(statement.condition)
            unsure = unsure or not in_loop if varies else unsure
            for block, possible in zip(blocks, outcomes, strict=False):
                self._visit(block, here & possible, unsure, in_loop)
            return
        for block in blocks:
            self._visit(block, here, unsure, in_loop or tvm_compat.is_loop(statement))

    def _define(self, statement: Stmt) -> None:
        if isinstance(statement, tirx.Bind):
            self._values[statement.var] = self.value(statement.value)
        elif isinstance(statement, tirx.BufferStore):
            self._store(statement.buffer, self.value(statement.value))
        elif (name := tvm_compat.op_name(statement)).startswith("tirx.ptx."):
            arguments = list(statement.value.args)
            targets = [getattr(argument, "source", None) for argument in arguments[:2]]
            if name == "tirx.ptx.elect_sync" and targets[1] is not None:
                self._store(targets[1], self._elected())
            elif name == "tirx.ptx.shfl_sync" and "idx" in (str(a).strip('"') for a in arguments):
                self._store(targets[0], self._shuffled(*arguments[1:3]))
            elif targets[0] is not None and targets[0].scope() == "local":
                known = self._values.get(targets[0], Unknown.UNIFORM)
                self._values[targets[0]] = _join(known, *map(self.value, arguments[1:]))

    def _store(self, buffer: Any, value: Value) -> None:
        """A local scalar that is set once from the thread's index is as good as that."""
        if buffer.scope() != "local":
            return
        is_scalar = [tvm_compat.constant(extent) for extent in buffer.shape] == [1]
        is_once = buffer not in self._values and self._stores[buffer] <= 1
        if is_scalar and is_once and _join(value) is Unknown.VARYING:
            self._values[buffer] = value
        else:
            self._values[buffer] = _join(self._values.get(buffer, Unknown.UNIFORM), value)

    def _outcomes(self, condition: Expr) -> tuple[Array, Array, bool]:
        """Where it may hold, where it may not, and whether an unknown part varies."""
        kind = type(condition).__name__
        if kind == "Not":
            holds, fails, varies = self._outcomes(condition.a)
            return fails, holds, varies
        if kind in ("And", "Or", "BitwiseAnd", "BitwiseOr") and (
            tvm_compat.dtype_of(condition) == "bool"
        ):
            a, b = self._outcomes(condition.a), self._outcomes(condition.b)
            if kind.endswith("And"):
                return a[0] & b[0], a[1] | b[1], a[2] or b[2]
            return a[0] | b[0], a[1] & b[1], a[2] or b[2]
        value = self.value(condition)
        if isinstance(value, Unknown):
            everyone = np.ones(len(self.threads), bool)
            return everyone, everyone, value is Unknown.VARYING
        return value != 0, value == 0, False

    def _evaluate(self, expression: Expr) -> Value:
        kind = type(expression).__name__
        if kind == "IntImm":
            return np.full(len(self.threads), int(expression.value))
        if kind == "Var":
            return self._values.get(expression, Unknown.UNIFORM)
        if kind == "TensorLoad":
            stored = self._values.get(expression.source, Unknown.UNIFORM)
            indices = _join(*map(self.value, expression.indices))
            return stored if indices is Unknown.UNIFORM else indices
        if kind == "Call":
            return self._call(expression.op.name, list(expression.args))
        if kind in _BINARY:
            return _apply(_BINARY[kind], self.value(expression.a), self.value(expression.b))
        if kind == "Not":
            return _apply(np.logical_not, self.value(expression.a))
        if kind == "Cast":
            is_bool = tvm_compat.dtype_of(expression) == "bool"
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
        if name == "tirx.if_then_else":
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
        """PTX leaves the choice open; the hardware takes a warp's first thread."""
        elected: Array = self.threads % WARP_THREADS == 0
        return elected

    def _shuffled(self, source: Expr, lane: Expr) -> Value:
        first = self.threads - self.threads % WARP_THREADS

        def fetch(values: Array, lanes: Array) -> Array:
            return np.asarray(values.take(first + lanes % WARP_THREADS, mode="clip"))

        return _apply(fetch, self.value(source), self.value(lane))


def _apply(function: Callable[..., Any], *values: Value) -> Value:
    if any(isinstance(value, Unknown) for value in values):
        return _join(*values)
    return np.asarray(function(*values))


def _join(*values: Value) -> Unknown:
    """All that is left of some values after an operation that is not known."""
    varies = (
        value is Unknown.VARYING if isinstance(value, Unknown) else (value != value[0]).any()
        for value in values
    )
    return Unknown.VARYING if any(varies) else Unknown.UNIFORM
