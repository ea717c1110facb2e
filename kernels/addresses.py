"""Buffers that are passed by address, which takes the host less time than a view of a tensor."""

import torch
from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr, as_integer
from tirx_prof.codegen.library import RELEASE_HOOK, TAKE_HOOK
from tirx_prof.kernels.scratch import register_hooks


def buffer_at(address: Expr, shape: tuple[Expr, ...], dtype: str = "float32") -> Buffer:
    """A global buffer that starts at an int64 address. Call it before `T.device_entry()`."""
    pointer = T.handle(dtype, "global").ty
    return T.decl_buffer(shape, dtype, data=T.Bind(T.reinterpret(pointer, address)), align=4)


@T.meta_class
class Scratch:
    """A `buffer` of `count` floats in global memory, which a function's host code allocates.

    Create it on the host before the first kernel, and `release` it after the last.
    """

    def __init__(self, count: Expr) -> None:
        register_hooks()
        count = as_integer(count, "int64")
        address = T.Bind(T.call_intrin("int64", "tirx.tvm_call_packed", TAKE_HOOK, 4 * count))
        self.buffer = buffer_at(address, (count,))

    def release(self) -> None:
        """Give the buffer back, once the kernels that use it are launched."""
        T.evaluate(T.call_packed(RELEASE_HOOK))


class HeldAddress(int):
    """A tensor's address, as an integer that keeps the tensor alive."""

    def __new__(cls, tensor: torch.Tensor) -> "HeldAddress":
        """The address of the tensor's first element."""
        address = super().__new__(cls, tensor.data_ptr())
        vars(address)["tensor"] = tensor
        return address
