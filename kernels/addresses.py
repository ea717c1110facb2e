"""Buffers that are passed by address, which takes the host less time than a view of a tensor."""

import torch
from tvm.script import tirx as T

from tirx_prof.codegen.tvm_compat import Buffer, Expr


def buffer_at(address: Expr, shape: tuple[Expr, ...], dtype: str = "float32") -> Buffer:
    """In a kernel, before `T.device_entry()`."""
    pointer = T.handle(dtype, "global").ty
    return T.decl_buffer(shape, dtype, data=T.Bind(T.reinterpret(pointer, address)), align=4)


class HeldAddress(int):
    """A tensor's, which keeps the tensor alive."""

    def __new__(cls, tensor: torch.Tensor) -> "HeldAddress":
        """Of its first element."""
        address = super().__new__(cls, tensor.data_ptr())
        vars(address)["tensor"] = tensor
        return address
