"""Values and checks in a kernel's host code, which is what precedes `T.device_entry()`."""

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr

TMA_ALIGNMENT_BYTES = 16
_ANY_VALUE = 15  # TVM's kTVMFFIAnyUnionValue: the 64 bits that hold a pointer or an integer


def on_host(value: Expr) -> Expr:
    """A pointer or an int64 expression, as an int64 that the host computes.

    It goes through the host's stack. TVM would move a plain expression into the kernel, and its
    host code has no cast from a pointer. The host's compiler trusts a buffer's declared alignment,
    so a buffer whose address is to be checked needs `align=1`.
    """
    slot = T.Bind(T.tvm_stack_alloca("tvm_ffi_any", 1))
    T.evaluate(T.tvm_struct_set(slot, 0, _ANY_VALUE, value))
    return T.Bind(T.tvm_struct_get(slot, 0, _ANY_VALUE, "int64"))


def require(condition: Expr, message: str) -> None:
    """Have the function refuse its arguments with a `ValueError` unless the condition holds."""
    with T.Assert(condition, message, error_kind="ValueError"):
        pass
