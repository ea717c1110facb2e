"""Runs our kernels on the CPU: their real host code, and their PTX in an emulator of Hopper.

A test that takes the fixture `device` runs twice, with "cpu" in the emulator and with "cuda" on a
GPU. docs/reference/architecture.md says what it finds, and what it cannot.
"""

import contextlib
import ctypes
import dataclasses
import functools
import re
import sys

import pytest
import torch
import tvm_ffi

import tirx_prof.kernels.attention
import tirx_prof.kernels.gemm
from tests.emulator import launching
from tirx_prof.codegen import artifact, ir
from tirx_prof.kernels import contract, operands, scratch
from tirx_prof.support.gpu import Gpu

GPU = Gpu(0, "emulator", 90, launching.SM_COUNT, 50 << 20, 1_700_000)
_TAGS = re.compile(rb"(?:blockIdx|threadIdx|clusterCtaIdx)\.x|tirx\.use_dyn_shared_memory")
_CUDA = 2  # DLPack's number for it
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_gpu(argument):
    """A CPU tensor that says it is on a GPU, as the host code demands."""
    if not isinstance(argument, torch.Tensor):
        return argument
    capsule = torch.utils.dlpack.to_dlpack(argument.detach())
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _CUDA
    return tvm_ffi.from_dlpack(capsule)


class _Executable:
    """Host code that has lost its device module, and so looks its kernels up among the globals."""

    def __init__(self, built):
        self._host, image = built.executable.mod, ir.packed_imports(built.executable.mod)
        names = [it.encode() for it in built.resources]
        parts = re.split(b"(%s)" % b"|".join(sorted(names, key=len, reverse=True)), image)
        self._kernels = {}
        for name in names:  # TVM saves a kernel's name twice, and then its tags
            text = parts[parts.index(name) + 3].split(built.cuda.encode()[:40])[0]
            tags = [it.decode() for it in _TAGS.findall(text)]
            self._kernels[name.decode()] = launching.Kernel(built.ptx, name.decode(), tags)
        self._host.clear_imports()

    def __getitem__(self, name):
        return functools.partial(self._call, self._host[name])

    def _call(self, function, *arguments):
        driver = {
            "runtime.cuTensorMapEncodeTiled": launching.encode_tensor_map,
            "__tvm_set_device": lambda *_: None,
        }
        with contextlib.ExitStack() as stack:
            for name, stand_in in (self._kernels | driver).items():
                if real := tvm_ffi.get_global_func(name, allow_missing=True):
                    stack.callback(tvm_ffi.register_global_func, name, real, override=True)
                else:
                    stack.callback(tvm_ffi.remove_global_func, name)
                tvm_ffi.register_global_func(name, stand_in, override=True)
            return function(*map(_on_gpu, arguments))


def build(kernel):
    """A kernel's build, which runs in the emulator."""
    built = tirx_prof.build(kernel, operands.ARCH)
    return dataclasses.replace(built, executable=_Executable(built))


@functools.cache
def _build_whole(make_kernel, config, *_):
    return build(make_kernel(config))


def _kernel_modules():
    return [it for name, it in sys.modules.items() if name.startswith("tirx_prof.kernels.")]


def _forget_builds():
    for thing in (it for module in _kernel_modules() for it in vars(module).values()):
        if isinstance(thing, contract.Launcher):
            thing._plans.clear()
        elif isinstance(thing, functools._lru_cache_wrapper) and thing is not _build_whole:
            thing.cache_clear()
    scratch.register_hooks()


@contextlib.contextmanager
def emulating():
    """In the block, our kernels take CPU tensors and run in the emulator."""
    held = []

    def take_scratch(size_bytes, device=0):
        held[:] = [torch.full((size_bytes,), 255, dtype=torch.uint8)]
        return held[0].data_ptr()

    def gpu_index(**tensors):
        operands.refuse_gradients(**tensors)
        return 0

    launching.schedules.seed(0)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for module in (*_kernel_modules(), artifact):
                for name, stand_in in (
                    ("build_whole", _build_whole),
                    ("require_gpu", lambda *_: GPU),
                ):
                    if hasattr(module, name):
                        patch.setattr(module, name, stand_in)
            patch.setattr(operands, "gpu_index", gpu_index)
            patch.setattr(scratch, "take", take_scratch)
            patch.setattr(scratch, "_take_for_function", take_scratch)
            _forget_builds()
            yield
    finally:
        _forget_builds()
