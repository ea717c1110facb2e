"""Modules and their functions, and TVM's compiler and CUDA runtime, in either TVM package."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

from tirx_prof.codegen.ir import lite
from tirx_prof.codegen.ir.adapter import adapter
from tirx_prof.codegen.ir.nodes import IRModule, PrimFunc, Stmt
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import CompileError, DeviceError, Error
from tirx_prof.support.gpu import DEFAULT_ARCH, find_gpu


def as_module(kernel: PrimFunc | IRModule) -> IRModule:
    """A function, or a `Kernel` of TIRx-lite, wrapped in a module; a module as it is."""
    function = kernel.func if lite.is_kernel(kernel) else kernel
    if tvm_packages.loaded():
        if isinstance(function, adapter.Function):
            return adapter.tvm.IRModule({"main": function})
        if isinstance(function, adapter.tvm.IRModule):
            return function
    hint = "; call .specialize() on a @T.jit function" if hasattr(kernel, "specialize") else ""
    raise Error(
        "expected a @T.prim_func, a @T.function, a @txl.kernel or an IRModule, "
        f"not {type(kernel).__name__}{hint}"
    )


def named_module(kernel: PrimFunc | IRModule) -> IRModule:
    """The module that TVM's `compile` makes of its argument."""
    is_function = isinstance(kernel, adapter.Function)
    return adapter.tvm.IRModule.from_expr(kernel) if is_function else kernel


def functions(module: IRModule) -> dict[str, PrimFunc]:
    """A module's PrimFuncs, by the names that they are called with."""
    return {
        _symbol(variable, function): function
        for variable, function in module.functions.items()
        if _is_defined(function)
    }


def map_functions(module: IRModule, rewrite: Callable[[str, PrimFunc], Stmt]) -> IRModule:
    """A module in which each PrimFunc has the body `rewrite(name, function)`."""
    rewritten = {
        variable: function.with_body(rewrite(_symbol(variable, function), function), function.span)
        if _is_defined(function)
        else function
        for variable, function in module.functions.items()
    }
    return adapter.tvm.IRModule(rewritten, attrs=module.attrs)


def filter_functions(module: IRModule, keep: Callable[[str], bool]) -> IRModule:
    """A module of the PrimFuncs with whose names `keep` is true."""
    kept = {
        variable: function
        for variable, function in module.functions.items()
        if _is_defined(function) and keep(_symbol(variable, function))
    }
    return adapter.tvm.IRModule(kept, attrs=module.attrs)


def arch_for(module: IRModule, chosen: str | None) -> str:
    """The chosen architecture, or else the GPU's, or else the module's `declared_arch`."""
    if chosen is not None:
        return chosen
    return gpu.arch if (gpu := find_gpu()) else declared_arch(module)


def declared_arch(module: IRModule) -> str:
    """The architecture that a TIRx-lite kernel names; for other modules, the default one."""
    return next(filter(None, map(lite.declared_arch, functions(module).values())), DEFAULT_ARCH)


def cuda_target(arch: str) -> Any:
    """TVM's target for an architecture."""
    return adapter.tvm.target.Target({"kind": "cuda", "arch": arch})


def current_target() -> Any:
    """The target of the innermost `with target:`, or None."""
    return adapter.tvm.target.Target.current(allow_none=True)


def lower(module: IRModule, arch: str) -> Any:
    """Compile a module for `arch` with TVM's TIRx pipeline, or raise a `CompileError`."""
    try:
        with cuda_target(arch) as target:
            return adapter.compile_module(module, target)
    except Error:
        raise
    except Exception as error:  # TVM raises built-in types of every kind
        message = str(error).strip()
    raise CompileError(f"TVM could not lower the kernel: {message[:2000]}")


def stock_compile_callback() -> Any:
    """The `tvm_callback_cuda_compile` that TVM registers when it is imported."""
    return adapter.nvcc.tvm_callback_cuda_compile


def has_cuda_runtime() -> bool:
    """Whether TVM can load modules on a GPU; only then does it call the compile callback."""
    return tvm_ffi.get_global_func("ffi.Module.create.cuda", allow_missing=True) is not None


@functools.cache
def load_cuda_runtime() -> None:
    """Load TVM's CUDA runtime, which its import skips if libcudart is only in a pip wheel."""
    if has_cuda_runtime():
        return
    import ctypes

    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = Path(adapter.tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"
    try:
        load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(str(library))
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"TVM's CUDA runtime does not load: {error}") from None


def _is_defined(function: Any) -> bool:
    return isinstance(function, adapter.Function) and function.body is not None


def _symbol(variable: Any, function: PrimFunc) -> str:
    return str(function.attrs.get("global_symbol") or variable.name_hint)
