"""The one interface to TVM's IR and internals, which change from release to release.

Nothing outside this package imports TVM, except kernels, which are written in its script. Importing
this one loads no TVM: on first use, `adapter` takes the package that the program has imported.
Nodes, such as `ir.For`, come from the adapter, and have the names and fields of apache-tvm 0.27.
"""

from typing import Any

from tirx_prof.codegen.ir.adapter import adapter as _adapter
from tirx_prof.codegen.ir.builds import *  # noqa: F403
from tirx_prof.codegen.ir.entries import *  # noqa: F403
from tirx_prof.codegen.ir.modules import *  # noqa: F403
from tirx_prof.codegen.ir.nodes import *  # noqa: F403
from tirx_prof.codegen.ir.open_kernel import OpenKernel as OpenKernel
from tirx_prof.codegen.ir.open_kernel import describe_open_kernel as describe_open_kernel
from tirx_prof.codegen.ir.source import *  # noqa: F403

_FROM_THE_ADAPTER = {
    *("AllocBuffer", "AttrStmt", "Bind", "Break", "BufferStore", "Continue", "DeclBuffer"),
    *("Evaluate", "For", "ForKind", "IfThenElse", "Return", "SeqStmt", "TilePrimitiveCall"),
    *("While", "Call", "EQ", "ExprNode", "GE", "IntImm", "Max", "Or", "TensorLoad", "Var"),
    *("call_intrin", "call_packed", "const", "decl_buffer", "is_buffer_var", "script"),
    *("TVM_VERSION", "alloc_local", "emit_if", "is_thread_id", "store", "tile_operands"),
    "parser_error",
}


def __getattr__(name: str) -> Any:
    if name not in _FROM_THE_ADAPTER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(_adapter, name)
    return found
