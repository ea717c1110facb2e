"""What the building blocks note about the statements that they emit, and how a rule complains."""

import re
import warnings
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tirx_prof.codegen import ir
from tirx_prof.codegen.ir import Buffer, Expr, Stmt
from tirx_prof.support.errors import CompileError, CompileWarning, Error
from tirx_prof.support.frames import full_path

_OWN_FOLDER = __file__.rpartition("checks")[0]


class Kind(Enum):
    """The use of a building block, or a statement that concerns an accumulator."""

    PIPELINE = auto()
    PUBLISH = auto()
    END = auto()
    ACQUIRE = auto()
    EXPECT = auto()
    LOAD = auto()
    WRITER_ADVANCE = auto()
    WAIT = auto()
    RELEASE = auto()
    READER_ADVANCE = auto()
    MMA = auto()
    PIN = auto()
    PACK = auto()
    FENCE = auto()
    COMMIT = auto()
    MMA_WAIT = auto()
    TOUCH = auto()
    JUMP = auto()
    STORE = auto()
    TAKE = auto()
    STORE_STEP = auto()
    STORE_WAIT = auto()
    REGISTERS = auto()
    ORDER = auto()


@dataclass(frozen=True, eq=False)
class Ring:
    """A pipeline's sizes and mbarriers."""

    stages: int
    consumers: int
    cluster: int
    full: Buffer
    empty: Buffer


@dataclass(frozen=True, eq=False)
class Bound:
    """A value that must be from 0 to below `limit`. The message has `{}` for one that is not."""

    value: Expr
    limit: int
    message: str


@dataclass(eq=False)
class Event:
    """One use of a building block. `subject` is what it concerns, such as a ring or a buffer."""

    kind: Kind
    subject: Any = None
    amount: Any = None  # bytes, registers or stages behind; for an MMA, whether it accumulates
    stage: Buffer = None  # the scalar in which this end of a pipeline keeps its stage
    tiles: tuple[Expr, ...] = ()  # the indices of the shared tiles that an MMA reads
    operands: tuple[tuple[Buffer, str], ...] = ()  # an MMA's buffers, and their type
    bounds: tuple[Bound, ...] = ()
    statements: tuple[Stmt, ...] = ()


def refusal(message: str) -> Error:
    """A `CompileError` that names the kernel's line which is being parsed."""
    return ir.kernel_error(CompileError, message)


def warn(message: str) -> None:
    """Give a `CompileWarning` that names the kernel's line which is being parsed."""
    _give(str(refusal(message)))


def at_line(where: Event | Stmt, message: str) -> str:
    """A message, after the line of the kernel's author that made an event or a statement."""
    statements = where.statements if isinstance(where, Event) else (where,)
    frames = next(filter(None, (ir.frames(it) for s in statements for it in ir.walk(s))), ())
    own = [it for it in frames if not full_path(it).startswith(_OWN_FOLDER)] or frames
    return f"{full_path(own[-1])}:{own[-1].line}: {message}" if own else message


def warn_at(event: Event, message: str) -> None:
    """Give a `CompileWarning` at an event's line."""
    _give(at_line(event, message))


def _give(message: str) -> None:
    """Warn so that Python shows the kernel's line, with which the message begins."""
    place = re.match(r"(.+?):(\d+): ", message)
    file, line = (place[1], int(place[2])) if place else ("kernel", 0)
    warnings.warn_explicit(message, CompileWarning, file, line)
