"""Our `tvm_callback_cuda_compile`, as a context manager around `tvm.compile`."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import tvm_ffi

from tirx_prof.codegen import ir
from tirx_prof.codegen.compiler import Compilation, compile_cuda
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.codegen.dumps import Dumps
from tirx_prof.codegen.flags import LINE_FLAG
from tirx_prof.codegen.tvm_settings import TvmSettings, arch_in, settings_for_rebuild, settings_of
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import CompileError, CompileWarning, DeviceError, Error
from tirx_prof.support.files import StrPath
from tirx_prof.support.gpu import default_arch, find_gpu

_COMPILE = "tvm_callback_cuda_compile"
_POSTPROCESS = "tvm_callback_cuda_postproc"
_GENERATE = "target.build.cuda"
_EMPTY_KERNEL = '#include <cuda_bf16.h>\nextern "C" __global__ void empty() {}\n'
# TVM has one callback for the process, so threads take turns.
_lock = threading.RLock()
# Held only while the hooks change. A session needs that while the script holds the other lock.
_source_lock = threading.RLock()


class NvccCallback:
    """Within a `with` block, TVM compiles CUDA through tirx-prof's toolchain and cache.

    `compilations` lists what was built. The architecture is that of TVM's target. A callback inside
    another one uses the outer one's `lineinfo`, and its dumps unless it has its own. It serves
    `tvm` or `tvm_tirx`, whichever the program imports.

    Args:
        dump_ptx, dump_source, dump_sass, flags, ptxas_flags, lineinfo: As for `build`.
        dumps: The three dump files as one object.
        relocate: Rewrites the line information of each build that has some.
        warn: Give a `CompileWarning` for spills and the like.
    """

    _active: "NvccCallback | None" = None

    def __init__(
        self,
        *,
        dump_ptx: StrPath | None = None,
        dump_source: StrPath | None = None,
        dump_sass: StrPath | None = None,
        dumps: Dumps | None = None,
        flags: Sequence[str] = (),
        ptxas_flags: Sequence[str] = (),
        lineinfo: bool = False,
        relocate: Callable[[Compilation], Compilation] | None = None,
        warn: bool = True,
    ) -> None:
        self.lineinfo, self._relocate, self._warn = lineinfo, relocate, warn
        self.dumps = dumps or Dumps(source=dump_source, ptx=dump_ptx, sass=dump_sass)
        self.compilations: list[Compilation] = []
        self._settings = TvmSettings()
        self._flags, self._ptxas_flags = flags, ptxas_flags
        self._previous: dict[str, Any] = {}
        self._outer: NvccCallback | None = None
        self._postprocess: Any = None
        self._hook: Any = None
        self._arch: str | None = None
        self._config: str | None = None
        self._error: Error | None = None
        self._is_active = False

    @property
    def settings(self) -> TvmSettings:
        """What the environment, or a `backend_config`, asked of the last compilation."""
        return self._settings

    def install(self) -> None:
        """Register for the rest of the process, as a program's `--dump-ptx` does."""
        if self._is_active:
            raise Error("this callback is already active")
        self._is_active = True
        try:
            tvm_packages.when_loaded(self._register)
        except BaseException:
            self._is_active = False
            raise

    def _register(self) -> None:
        if self._previous or not self._is_active:  # its block has ended before TVM was imported
            return
        if find_gpu():
            ir.load_cuda_runtime()
        self._previous = {
            name: tvm_ffi.get_global_func(name, allow_missing=True)
            for name in (_COMPILE, _POSTPROCESS, _GENERATE)
        }
        self._outer, NvccCallback._active = NvccCallback._active, self
        self._postprocess = self._previous[_POSTPROCESS]
        if self._outer:
            self.dumps = self.dumps or self._outer.dumps
            self.lineinfo |= self._outer.lineinfo
            if self._postprocess is not None and self._postprocess.same_as(self._outer._hook):
                self._postprocess = self._outer._postprocess
        self._hook = tvm_ffi.convert(self._see_source)
        tvm_ffi.register_global_func(_POSTPROCESS, self._hook, override=True)
        tvm_ffi.register_global_func(_COMPILE, self._compile, override=True)
        tvm_ffi.register_global_func(_GENERATE, self._generate, override=True)

    def __enter__(self) -> "NvccCallback":
        _lock.acquire()
        try:
            with _source_lock:
                self.install()
        except BaseException:
            _lock.release()
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with _source_lock:
            for name, function in self._previous.items():
                _restore(name, function)
            if self._previous:
                NvccCallback._active = self._outer
            self._previous, self._is_active = {}, False
        _lock.release()
        error, self._error = self._error, None
        if raised is not None and error is not None and str(error) in str(raised):
            # A new error leaves behind the frames of TVM's way to the callback.
            raise type(error)(*error.args) from None

    def _generate(self, kernels: ir.IRModule, target: Any) -> Any:
        self._config = ir.backend_config(kernels)
        return self._previous[_GENERATE](kernels, target)

    def _see_source(self, code: str, target: Any) -> str:
        if self._postprocess is not None:
            code = self._postprocess(code, target)
        self._arch = _arch_of(target)
        if not ir.has_cuda_runtime():
            self._compile(code, self._config)  # TVM will not ask, but dumps and report are wanted
        return code

    def _compile(self, code: str, backend_config: str | None = None) -> Any:
        arch, self._arch = arch_in(backend_config) or self._arch or default_arch(), None
        try:
            with settings_of(backend_config).pinned():
                flags, self._settings = self._flags, settings_for_rebuild()
                result = compile_cuda(str(code), arch, flags=flags, ptxas_flags=self._ptxas_flags)
                if self.lineinfo:
                    result = self._with_lines(result)
            self.dumps.write(result)
        except Error as error:
            self._error = error
            raise
        self.compilations.append(result)
        for warning in result.resources.warnings if self._warn else ():
            warnings.warn(warning, CompileWarning, stacklevel=2)
        return ir.compiled(result.cubin)

    def _with_lines(self, plain: Compilation) -> Compilation:
        lined = compile_with_lines(plain.cuda, plain.arch, self._flags, self._ptxas_flags)
        lined = self._relocate(lined) if self._relocate else lined
        if kernel_code(lined.cubin) != kernel_code(plain.cubin):
            message = "line information changed this build's instructions; time it without"
            warnings.warn(message, CompileWarning, stacklevel=2)
        return lined


def compile_with_lines(
    source: str, arch: str, flags: Sequence[str], ptxas_flags: Sequence[str]
) -> Compilation:
    """`compile_cuda` with line information."""
    return compile_cuda(source, arch, flags=[*flags, LINE_FLAG], ptxas_flags=ptxas_flags)


def back_up_tvm_callback(say: Callable[[str], None]) -> None:
    """Let a script's own `tvm.compile` work where TVM finds no usable toolkit, as with wheels.

    TVM's callback still gets each source first. Ours takes over only if that cannot compile an
    empty kernel either, and `say` is then told once. A callback of the script's own is left alone,
    whether it was registered before or comes later. CUDA is not initialised.
    """
    with contextlib.suppress(DeviceError):  # without a driver, TVM only generates source
        ir.load_cuda_runtime()
    tvms_own = ir.stock_compile_callback()
    if not tvms_own.same_as(tvm_ffi.get_global_func(_COMPILE, allow_missing=True)):
        return
    say_once = functools.cache(say)

    def compile_source(code: str, *config: str) -> Any:
        try:
            return tvms_own(code, *config)
        except Exception:  # TVM raises built-in types of every kind
            fault = _fault_of(lambda source: tvms_own(source, *config))
            if fault is None:
                raise
        backend_config = config[0] if config else None
        arch = arch_in(backend_config) or _arch_of(ir.current_target()) or default_arch()
        with settings_of(backend_config).pinned():
            built = compile_cuda(str(code), arch)
        say_once(f"TVM cannot compile here ({fault}); using {built.compiler}")
        return ir.compiled(built.cubin)

    tvm_ffi.register_global_func(_COMPILE, compile_source, override=True)


def _fault_of(callback: Callable[[str], Any]) -> str | None:
    """Why a compile callback fails on an empty kernel, in one line; None if it does not."""
    try:
        callback(_EMPTY_KERNEL)
    except Exception as error:
        message = str(error).replace(_EMPTY_KERNEL, "")
        return " ".join(message.split())[:200] or type(error).__name__
    return None


def _arch_of(target: Any) -> str | None:
    return str(target.attrs["arch"]) if target is not None and "arch" in target.attrs else None


def generate_cuda(module: ir.IRModule, arch: str) -> str:
    """TVM's CUDA for a module, which is not compiled."""
    return source_of(ir.tirx_lowering(module, arch), module)


def source_of(lowering: ir.Lowering, module: ir.IRModule, *, postprocess: bool = False) -> str:
    """The CUDA that a lowering makes of a module, which is not compiled.

    With `postprocess`, the program's own `tvm_callback_cuda_postproc` is applied. The builds of
    other threads go on as they would.
    """
    sources: list[str] = []
    thread = threading.get_ident()

    def stop(code: str, target: Any) -> str:
        is_meant = not lowering.kernels or any(f" {it}(" in code for it in lowering.kernels)
        if threading.get_ident() != thread or not is_meant:
            return str(previous(code, target)) if previous is not None else code
        sources.append(str(own(code, target) if postprocess and own is not None else code))
        raise CompileError("only the source was wanted")

    with _source_lock:
        own = previous = tvm_ffi.get_global_func(_POSTPROCESS, allow_missing=True)
        if (active := NvccCallback._active) and own is not None and own.same_as(active._hook):
            own = active._postprocess
        tvm_ffi.register_global_func(_POSTPROCESS, stop, override=True)
        try:
            lowering.generate(module)
        except Exception as error:  # TVM raises built-in types of every kind
            if not sources:
                raise CompileError(f"TVM could not lower the kernel: {error!s:.2000}") from None
        finally:
            _restore(_POSTPROCESS, previous)
    return "".join(sources)


def _restore(name: str, function: Any) -> None:
    if function is None:
        tvm_ffi.remove_global_func(name)
    else:
        tvm_ffi.register_global_func(name, function, override=True)
