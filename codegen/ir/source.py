"""The Python source behind statements, and errors raised while a kernel's body is being built."""

import functools
from pathlib import Path

from tirx_prof.codegen.ir import lite
from tirx_prof.codegen.ir.adapter import adapter
from tirx_prof.codegen.ir.nodes import Expr, Stmt
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import Error
from tirx_prof.support.frames import Frame, frame_at

_PROBES_FOLDER = Path(tvm_packages.__file__).parents[1] / "probes"


def in_kernel() -> bool:
    """Whether TVMScript is building a function right now."""
    return bool(tvm_packages.loaded() and adapter.IRBuilder.is_in_scope())


def kernel_error(kind: type[Error], message: str) -> Error:
    """An error to raise from a kernel's body, with the line that is being parsed."""
    if not in_kernel():
        return kind(message)
    here = adapter.located_here(adapter.Var("here", "int32") + 1)
    error: Error = adapter.parser_error(kind)(f"{place(here)}: {message}")
    return error


def place(statement: Stmt | Expr) -> str:
    """The file and line of the Python source behind a statement, in its innermost helper."""
    places = _places(statement)
    return "{}:{}".format(*places[-1]) if places else "an unknown line"


def frames(statement: Stmt) -> tuple[Frame, ...]:
    """A statement's Python source, from the kernel into its helpers; TVM's own are left out."""
    return tuple(frame_at(*it) for it in _places(statement))


def all_lines(statement: Stmt) -> tuple[tuple[str, int, int], ...]:
    """The file, first and last line of each call that has led to a statement, TVM's too."""
    return tuple(adapter.source_ranges(statement))


def _places(statement: Stmt | Expr) -> list[tuple[str, int, int]]:
    places = adapter.source_ranges(statement)
    own = [it for it in places if not it[0].startswith(_machinery()) and lite.FOLDER not in it[0]]
    return own or list(places)


@functools.cache
def _machinery() -> tuple[str, ...]:
    """The folders of TVM, and of the code that emits markers, which a line tracer sees too."""
    folders = (Path(adapter.tvm.__file__).parent, Path(__file__).parent, _PROBES_FOLDER)
    return tuple(f"{folder}/" for folder in folders)
