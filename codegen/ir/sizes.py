"""The values of symbolic extents, given those of their variables by name."""

import collections
import threading
from collections.abc import Callable, Mapping
from typing import Any

import tvm_ffi

from tirx_prof.codegen.ir import modules, nodes
from tirx_prof.codegen.ir.adapter import adapter
from tirx_prof.codegen.ir.nodes import Expr, IRModule, PrimFunc
from tirx_prof.support.errors import Error

_splitting = threading.Lock()


def variable_names(extent: Expr) -> set[str]:
    """The names of the variables on which an extent depends."""
    return {str(it.name) for it in _variables(extent)}


def evaluate(extent: Expr, sizes: Mapping[str, int]) -> int | None:
    """An extent's value, or None if the sizes do not decide it.

    Raises:
        Error: A size does not fit its variable's type, or makes the extent divide by zero.
    """
    if isinstance(extent, int):
        return extent
    values = {}
    for it in _variables(extent):
        if it.name in sizes:
            size, bits = sizes[it.name], tvm_ffi.dtype(str(it.ty)).bits
            least = 0 if str(it.ty).startswith("u") else -(1 << bits - 1)
            if not least <= size < least + (1 << bits):
                raise Error(f"the size {it.name} is of the type {it.ty}, which cannot hold {size}")
            values[it] = adapter.IntImm(str(it.ty), size)
    try:
        value = adapter.tvm.sym.Analyzer().simplify(_substitute(extent, values))
    except (RuntimeError, ValueError) as error:
        raise Error(f"{extent} has no value with the sizes {dict(sizes)}: {error}") from None
    return int(value.value) if isinstance(value, adapter.IntImm) else None


def host_integers(lower: Callable[[], object], kernel: str) -> dict[str, Expr] | None:
    """The integers of the host code that launches a kernel, in terms of its sizes and arguments.

    TVM computes some of a kernel's expressions on the host, and passes them as further arguments.
    A size or argument stands for itself. What passes through memory, or shares its name with
    another variable, is left out. The result is None if `lower` makes no host code for the kernel.
    """
    steps, thread = adapter.steps, threading.get_ident()
    hosts: list[PrimFunc] = []

    def split(module: IRModule) -> Any:
        host, devices = own_split(module)
        if threading.get_ident() == thread:
            hosts.extend(modules.functions(host).values())
        return host, devices

    with _splitting:
        own_split = getattr(steps, adapter.SPLIT)
        setattr(steps, adapter.SPLIT, split)
        try:
            lower()
        finally:
            setattr(steps, adapter.SPLIT, own_split)
    return next((_integers(it) for it in hosts if _launches(it, kernel)), None)


def _launches(function: PrimFunc, kernel: str) -> bool:
    calls = (it.value for it in nodes.walk(function.body) if nodes.op_name(it))
    return any(it.args and getattr(it.args[0], "value", None) == kernel for it in calls)


def _integers(function: PrimFunc) -> dict[str, Expr]:
    binds = [it for it in nodes.walk(function.body) if isinstance(it, adapter.Bind)]
    values = {it: it for it in function.params if _is_integer(it)}
    for it in (it for it in binds if _is_integer(it.var)):
        if _is_argument(it.value):
            values[it.var] = it.var
        elif all(variable in values for variable in _variables(it.value)):
            values[it.var] = _substitute(it.value, values)
    counts = collections.Counter(str(it.var.name) for it in binds)
    return {
        str(variable.name): value
        for variable, value in values.items()
        if all(counts[name] <= 1 for name in (str(variable.name), *variable_names(value)))
    }


def _substitute(expression: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return tvm_ffi.structural_map(expression, (adapter.Var, lambda it: values.get(it, it)))


def _is_integer(variable: Expr) -> bool:
    return str(variable.ty).startswith(("int", "uint"))


def _is_argument(value: Expr) -> bool:
    """Whether it is read from the packed call: a scalar, or a tensor's extent or stride."""
    return any(
        nodes.call_name(it) == adapter.READ_FIELD for it in nodes.nodes_in(value, adapter.Call)
    )


def _variables(extent: Expr) -> list[Expr]:
    return [] if isinstance(extent, int) else list(adapter.tirx.analysis.undefined_vars(extent))
