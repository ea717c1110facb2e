"""Global memory for the length of one call, and the hooks by which compiled host code asks for it.

It comes from torch's allocator, so each stream and graph has its own, but without a tensor, which
would take the host three times as long.
"""

import functools
import threading
from typing import Any

import torch
import tvm_ffi

from tirx_prof.codegen.library import RELEASE_HOOK, TAKE_HOOK

_native: Any = torch._C  # what torch.cuda.caching_allocator_alloc calls, after slower steps


class _Held(threading.local):
    address = 0


_held = _Held()


def take(size_bytes: int, device: int) -> int:
    """The address of new scratch for work on torch's current stream of that GPU.

    A thread holds one piece at a time, so this releases what a failed call left behind.
    """
    if device != _native._cuda_getDevice():
        with torch.cuda.device(device):
            return take(size_bytes, device)
    return _take_on(size_bytes, _native._cuda_getCurrentRawStream(device))


def release() -> None:
    """Give back this thread's scratch, if it holds any. Work that is queued may still use it."""
    if address := _held.address:
        _held.address = 0
        _native._cuda_cudaCachingAllocator_raw_delete(address)


@functools.cache
def register_hooks() -> None:
    """Let compiled host code of this process take and release scratch."""
    tvm_ffi.register_global_func(TAKE_HOOK, _take_for_function, override=True)
    tvm_ffi.register_global_func(RELEASE_HOOK, release, override=True)


def _take_for_function(size_bytes: int) -> int:
    """On the GPU and the stream that TVM has made current, as the operands need not be torch's."""
    torch.cuda.init()
    return _take_on(size_bytes, tvm_ffi.get_raw_stream(_tvm_device(_native._cuda_getDevice())))


def _take_on(size_bytes: int, stream: int) -> int:
    if _held.address:
        release()
    address: int = _native._cuda_cudaCachingAllocator_raw_alloc(size_bytes, stream)
    _held.address = address
    return address


@functools.cache
def _tvm_device(index: int) -> Any:
    return tvm_ffi.device("cuda", index)
