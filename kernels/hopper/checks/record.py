"""Collecting a function's events while TVMScript parses it, and running the rules at its end."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm.script.ir_builder import IRBuilder

from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import WARP_THREADS
from tirx_prof.kernels.hopper.checks import accumulators, pipelines, resources
from tirx_prof.kernels.hopper.checks.events import Event, Kind, refusal
from tirx_prof.kernels.hopper.checks.kernel import Kernel
from tirx_prof.support.errors import CompileWarning, Error


class _Open(threading.local):
    """The function that this thread is parsing, and its events so far."""

    frame: Any = None
    events: list[Event]


_open = _Open()


@contextlib.contextmanager
def noted(kind: Kind, subject: Any = None, **facts: Any) -> Iterator[Event]:
    """Note the statements that the block emits as one event; `facts` are its other fields."""
    frames = list(IRBuilder.current().frames)
    event, first = Event(kind, subject, **facts), len(frames[-1].stmts)
    yield event
    opened = IRBuilder.current().frames[len(frames) :]  # a declared buffer opens a frame
    event.statements = (*frames[-1].stmts[first:], *(it for f in opened for it in f.stmts))
    if event.statements:
        _events_of(next(it for it in frames if type(it).__name__ == "PrimFuncFrame")).append(event)


def is_on_device() -> bool:
    """Whether the statement that is being parsed follows a kernel's ids, such as `T.cta_id`."""
    return any(isinstance(it, tvm.tirx.stmt.ScopeIdDefStmt) for it in _earlier())


def require_uncommitted(pool: Any) -> None:
    """Refuse the last allocation from a shared memory pool if its size was already fixed."""
    for it in _earlier():
        if ir.is_attribute(it, ir.DYNAMIC_SHARED_BYTES) and ir.constant(pool.max_offset > it.value):
            raise refusal(
                "this lies outside the block's shared memory; move pool.commit() below it"
            )


def _earlier() -> Iterator[ir.Stmt]:
    return (it for frame in IRBuilder.current().frames for it in getattr(frame, "stmts", ()))


def _events_of(function: Any) -> list[Event]:
    if _open.frame is None or not _open.frame.same_as(function):
        _open.frame, _open.events = function, []
        # A callback goes to the innermost frame, so the function's is made that of a spare builder.
        with IRBuilder():
            function.__enter__()
            function.add_callback(functools.partial(_check, _open.events))
    return _open.events


def _check(events: list[Event]) -> None:
    _open.frame, _open.events = None, []
    try:
        for entry in ir.device_entries("open", tvm.tirx.PrimFunc([], _open_body())):
            threads = ir.constant(entry.threads)
            if threads is not None and threads >= WARP_THREADS:
                kernel = Kernel(entry, threads, events)
                for rules in (resources, pipelines, accumulators):
                    rules.check(kernel)
    except (Error, CompileWarning) as error:  # a filter can make a warning an error
        raise _through_tvm(type(error))(*error.args) from None


def _open_body() -> ir.Stmt:
    """The function's body. The scopes that last to its end, such as the kernel, are still open."""
    body = ir.sequence()
    for frame in list(IRBuilder.current().frames)[::-1]:
        body, kind = ir.sequence(*getattr(frame, "stmts", ()), body), type(frame).__name__
        if kind == "AttrFrame":
            body = ir.AttrStmt(frame.node, frame.attr_key, frame.value, body)
        elif kind == "LaunchThreadFrame":
            body = ir.AttrStmt(frame.iter_var, "thread_extent", frame.extent, body)
    return body


def _through_tvm(kind: type[Exception]) -> type[Exception]:
    """A subclass that keeps its type through TVM's callback and through its parser."""
    own: type[Exception] = ir.parser_error(kind)
    tvm_ffi.register_error(f"tirx_prof.{kind.__name__}", own)
    return own
