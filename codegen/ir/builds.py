"""Seeing what TVM builds, and having it generate CUDA for changed copies of that."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi

from tirx_prof.codegen.ir import modules
from tirx_prof.codegen.ir.adapter import adapter
from tirx_prof.codegen.ir.nodes import IRModule

_PACK_IMPORTS = "runtime.ModulePackImportsToTensor"


@dataclass(frozen=True)
class Lowering:
    """A module, and how TVM goes from it, or from a changed copy, to CUDA.

    With the TIRx pipeline, `module` is the author's. Other pipelines start from blocks and loops
    that are no kernel yet, so for them it is the module of kernels that the code generator got.
    If TVM makes several CUDA modules of it, `kernels` are those of the one that is meant.
    """

    module: IRModule
    arch: str
    generate: Callable[[IRModule], object]
    kernels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    """One CUDA module that TVM made. `image` holds its machine code, unless that is compressed.

    `backend_config` has its compiler's settings as JSON, unless the environment decides those.
    """

    cuda: str
    image: bytes
    lowering: Lowering | None
    backend_config: str | None = None


class _Thread(threading.local):
    generated: list[tuple[IRModule, Any, str]] | None = None


@contextlib.contextmanager
def observing_builds(
    around: Callable[[], contextlib.AbstractContextManager[object]], see: Callable[[Built], None]
) -> Iterator[None]:
    """In the block, each of TVM's builds runs in `around()`, and shows `see` its CUDA modules."""
    steps, thread = adapter.steps, _Thread()
    own_build, own_generate = getattr(adapter.tirx, adapter.BUILD), getattr(steps, adapter.GENERATE)

    def generate(module: IRModule, target: Any) -> Any:
        built = own_generate(module, target)
        if thread.generated is not None and target.kind.name == "cuda":
            thread.generated.append((module, target, str(built.inspect_source("cuda"))))
        return built

    @functools.wraps(own_build)
    def build(mod: Any, target: Any = None, pipeline: Any = "default") -> Any:
        generated = thread.generated = []
        try:
            with around():
                built = own_build(mod, target, pipeline)
        finally:
            thread.generated = None
        for kernels, device, cuda in generated:
            if adapter.starts_from_kernels(pipeline):
                lowering = tirx_lowering(modules.named_module(mod), device, pipeline)
            else:
                lowering = _device_lowering(kernels, device, own_generate)
            if len(generated) > 1:
                lowering = replace(lowering, kernels=tuple(modules.functions(kernels)))
            image = _image(getattr(built, "mod", built))
            see(Built(cuda, image, lowering, adapter.backend_config(kernels)))
        return built

    def install(build: Callable[..., Any], generate: Callable[..., Any]) -> None:
        setattr(adapter.tirx, adapter.BUILD, build)
        setattr(steps, adapter.GENERATE, generate)

    install(build, generate)
    try:
        yield
    finally:
        install(own_build, own_generate)


def tirx_lowering(module: IRModule, target: Any, pipeline: Any = "tirx") -> Lowering:
    """The TIRx pipeline for a target, or an architecture's name, in the present pass context."""
    if isinstance(target, str):
        target = modules.cuda_target(target)
    context = adapter.tvm.transform.PassContext.current()

    def generate(changed: IRModule) -> object:
        with context, target:
            return getattr(adapter.steps, adapter.BUILD)(changed, target, pipeline)

    return Lowering(module, str(target.attrs.get("arch", "")), generate)


def backend_config(kernels: IRModule) -> str | None:
    """The compiler's settings as JSON, in a module that TVM's code generator gets.

    It is "" for the package's defaults, and None if the package takes them from the environment.
    """
    config: str | None = adapter.backend_config(kernels)
    return config


def compiled(cubin: bytes) -> Any:
    """A cubin, in the form that TVM expects of its compile callback."""
    return adapter.compiled(cubin)


def packed_imports(host: Any) -> bytes:
    """The device modules of a host module, as TVM saves them."""
    return bytes(tvm_ffi.get_global_func(_PACK_IMPORTS)(host).numpy().tobytes())


def live_builds() -> list[Built]:
    """The CUDA modules of this process that Python still refers to, without their IR."""
    return [
        Built(cuda, _image(host), None, backend_config(adapter.tvm.IRModule()))
        for host in _live(tvm_ffi.Module)
        for it in host.imports
        if it.kind == "cuda" and (cuda := str(it.inspect_source("cuda")))
    ]


def live_modules() -> list[IRModule]:
    """The functions and modules of this process that Python still refers to, each as a module."""
    return [*map(modules.named_module, _live(adapter.Function)), *_live(adapter.tvm.IRModule)]


def _live(kind: type) -> list[Any]:
    # Not isinstance, which would wake every lazy proxy of the process.
    return [it for it in gc.get_objects() if issubclass(type(it), kind) and it.__chandle__()]


def _device_lowering(kernels: IRModule, target: Any, code_generator: Any) -> Lowering:
    context = adapter.tvm.transform.PassContext.current()

    def generate(changed: IRModule) -> object:
        with context, target:
            return code_generator(adapter.tirx.transform.LowerIntrin()(changed), target)

    return Lowering(kernels, str(target.attrs.get("arch", "")), generate)


def _image(host: Any) -> bytes:
    """A module's imports as TVM would save them; empty if one of them cannot be saved."""
    try:
        return packed_imports(host)
    except RuntimeError:
        return b""
