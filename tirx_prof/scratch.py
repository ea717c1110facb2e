"""Global memory for the length of one call, and the hooks by which compiled host code asks for it.

It comes from torch's allocator, so each stream and graph has its own, but without a tensor, which
would take the host three times as long.
"""

import functools
from typing import Any

import torch
import tvm_ffi

TAKE_HOOK, RELEASE_HOOK = "tirx_prof.take_scratch", "tirx_prof.release_scratch"
_native: Any = torch._C  # what torch.cuda.caching_allocator_alloc calls, after slower steps


def take(size_bytes: int, device: int) -> int:
    """An address for work on torch's current stream of that GPU."""
    if device != _native._cuda_getDevice():
        with torch.cuda.device(device):
            return take(size_bytes, device)
    return _take_on(size_bytes, _native._cuda_getCurrentRawStream(device))


def release(address: int) -> None:
    """Work that is already queued on its stream may still use it."""
    _native._cuda_cudaCachingAllocator_raw_delete(address)


@functools.cache
def register_hooks() -> None:
    """Any process that runs such host code needs them."""
    tvm_ffi.register_global_func(TAKE_HOOK, _take_for_function, override=True)
    tvm_ffi.register_global_func(RELEASE_HOOK, release, override=True)


def _take_for_function(size_bytes: int) -> int:
    """On the GPU and the stream that TVM has made current, as the operands need not be torch's."""
    torch.cuda.init()
    return _take_on(size_bytes, tvm_ffi.get_raw_stream(_tvm_device(_native._cuda_getDevice())))


def _take_on(size_bytes: int, stream: int) -> int:
    address: int = _native._cuda_cudaCachingAllocator_raw_alloc(size_bytes, stream)
    return address


@functools.cache
def _tvm_device(index: int) -> Any:
    return tvm_ffi.device("cuda", index)
