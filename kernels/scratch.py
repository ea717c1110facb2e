"""Global memory for the length of one call.

It comes from torch's allocator, so each stream and graph has its own, but without a tensor, which
would take the host three times as long.
"""

from typing import Any

import torch
import tvm_ffi
from tvm.script import tirx as T

from tirx_prof.codegen.tvm_compat import Expr, as_integer
from tirx_prof.kernels.addresses import buffer_at

_TAKE, _RELEASE = "tirx_prof.take_scratch", "tirx_prof.release_scratch"
_native: Any = torch._C  # what torch.cuda.caching_allocator_alloc calls, after slower steps


def take(size_bytes: int, device: int | None = None) -> int:
    """An address for work on the current stream of that GPU, or of the current one."""
    current = _native._cuda_getDevice()
    if device is not None and device != current:
        with torch.cuda.device(device):
            return take(size_bytes)
    stream = _native._cuda_getCurrentRawStream(current)
    address: int = _native._cuda_cudaCachingAllocator_raw_alloc(size_bytes, stream)
    return address


def release(address: int) -> None:
    """Work that is already queued on that stream may still use it."""
    _native._cuda_cudaCachingAllocator_raw_delete(address)


@T.meta_class
class Scratch:
    """A `buffer` of `count` floats that a function takes for itself.

    Create it on the host before the first kernel, and `release` it after the last.
    """

    def __init__(self, count: Expr) -> None:
        count = as_integer(count, "int64")
        self._address = T.Bind(T.call_intrin("int64", "tirx.tvm_call_packed", _TAKE, 4 * count))
        self.buffer = buffer_at(self._address, (count,))

    def release(self) -> None:
        """Once the kernels are launched."""
        T.evaluate(T.call_packed(_RELEASE, self._address))


def _take_for_function(size_bytes: int) -> int:
    """TVM has made the operands' GPU the current one; they need not be torch's."""
    torch.cuda.init()
    return take(size_bytes)


tvm_ffi.register_global_func(_TAKE, _take_for_function, override=True)
tvm_ffi.register_global_func(_RELEASE, release, override=True)
