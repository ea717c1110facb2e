"""A PrimFunc or module built into something that can be read and called."""

import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tirx_prof.codegen import ir
from tirx_prof.codegen.callback import NvccCallback, compile_with_lines
from tirx_prof.codegen.compiler import Compilation
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.codegen.dumps import Dumps
from tirx_prof.codegen.ir import device_entries
from tirx_prof.codegen.library import link
from tirx_prof.codegen.lines import (
    Origin,
    Tagged,
    instruction_lines,
    map_lines,
    point_at_python,
    tag_statements,
)
from tirx_prof.codegen.resources import Resources
from tirx_prof.codegen.tvm_settings import TvmSettings
from tirx_prof.support.errors import ArgumentError, CompileError, CompileWarning, DeviceError, Error
from tirx_prof.support.files import StrPath, check_output
from tirx_prof.support.gpu import capability, require_gpu

_built: "weakref.WeakValueDictionary[int, Artifact]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass(frozen=True, repr=False)
class Artifact(Compilation):
    """A built kernel, to call as `artifact(*arguments)` or `artifact[name](*arguments)`.

    It also holds each stage of the build: `cuda`, `ptx`, `cubin` and `sass`, and its `resources`.
    """

    executable: Any
    functions: tuple[str, ...]
    _tag: Callable[[], Tagged] | None = dataclasses.field(default=None, compare=False)
    _own_flags: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    _settings: TvmSettings = dataclasses.field(default_factory=TvmSettings)
    _recipe: str = ""  # which of our own kernels it is, if it is one

    def __call__(self, *arguments: Any) -> Any:
        """Launch on torch's current stream, or TVM's."""
        return self._only_function(*arguments)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self.functions:
            raise Error(f"there is no function {name!r}; there are: {', '.join(self.functions)}")
        require_gpu().check_runs(self.arch)
        function = self.executable[name]

        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (TypeError, ValueError, RuntimeError) as error:
                raise call_error(name, error) from None

        return call

    def export(self, path: StrPath) -> None:
        """Write a shared library that `tvm.runtime.load_module` loads without any compiler.

        Args:
            path: The file to write, whose name ends in `.so`.

        Raises:
            Error: The file cannot be written, or the build has probes.
            ToolchainError: There is no C++ compiler to link with.
        """
        if not str(path).endswith(".so"):
            raise Error(f"TVM loads a library only if its name ends in .so, which {path} does not")
        check_output(path)
        link(self.executable, self).export_library(path)

    @property
    def default_function(self) -> str:
        """The function that a plain call runs."""
        if len(self.functions) == 1:
            return self.functions[0]
        if "main" in self.functions:
            return "main"
        raise Error(f"choose a function with [name]; there are: {', '.join(self.functions)}")

    @functools.cached_property
    def origins(self) -> dict[int, Origin]:
        """The Python statement behind each line of `cuda`, by the number of that line."""
        return map_lines(self.cuda, self._tag(), self.arch) if self._tag else {}

    def cuda_lines(self, kernel: str) -> dict[int, int]:
        """The line of `cuda` behind each of a kernel's instructions, by its offset."""
        lined = self._lined
        if kernel_code(lined.cubin)[kernel] != kernel_code(self.cubin)[kernel]:
            raise CompileError(
                "line information changes its instructions; build with lineinfo=True"
            )
        return instruction_lines(lined, kernel)

    @property
    def settings(self) -> TvmSettings:
        """TVM's compiler settings at the time of this build."""
        return self._settings

    @functools.cached_property
    def _lined(self) -> Compilation:
        with self._settings.pinned():
            lined = compile_with_lines(self.cuda, self.arch, *self._own_flags)
        return point_at_python(lined, {})

    @functools.cached_property
    def _only_function(self) -> Callable[..., Any]:
        return self[self.default_function]

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel to another process as a library, and without the IR."""
        fields = {it.name: getattr(self, it.name) for it in dataclasses.fields(self)}
        sent = fields | {"executable": link(self.executable, self), "_tag": None}
        return Artifact, tuple(sent.values())

    def __repr__(self) -> str:
        return f"<Artifact {', '.join(self.functions)} for {self.arch}>"


def call_error(function: str, error: Exception) -> Error:
    """Our error for what a built function raised: it refused its arguments, or a launch failed."""
    if isinstance(error, TypeError | ValueError):
        return ArgumentError(f"{function}: {error}")
    # TVM appends the whole CUDA source to a failed launch.
    return DeviceError(f"{function}: {str(error).split('// func_name=')[0]}")


def live_artifacts() -> list[Artifact]:
    """The artifacts of this process that are still referenced, the newest first."""
    return list(_built.values())[::-1]


def register(artifact: Artifact) -> Artifact:
    """Count a new artifact among the live ones, and warn of what costs it speed."""
    for warning in artifact.resources.warnings:
        warnings.warn(warning, CompileWarning, stacklevel=4)
    _built[next(_numbers)] = artifact
    return artifact


def build_artifact(
    module: ir.IRModule,
    arch: str | None = None,
    *,
    dumps: Dumps | None = None,
    flags: Sequence[str] = (),
    ptxas_flags: Sequence[str] = (),
    lineinfo: bool = False,
    tag: Callable[[], Tagged] | None = None,
    baseline: Resources | None = None,
) -> Artifact:
    """Lower and compile a module through the callback.

    `tag` stands in for `tag_statements`. For an instrumented module, `baseline` describes the plain
    build, so that each build warns of its own costs.
    """
    arch = ir.arch_for(module, arch)
    capability(arch)
    tagged = tag or functools.partial(tag_statements, module)
    with NvccCallback(
        dumps=dumps,
        flags=flags,
        ptxas_flags=ptxas_flags,
        lineinfo=lineinfo,
        warn=False,
        relocate=lambda lined: point_at_python(lined, map_lines(lined.cuda, tagged(), lined.arch)),
    ) as callback:
        executable = ir.lower(module, arch)
    if len(callback.compilations) != 1:
        raise CompileError(
            f"expected one CUDA module, but TVM made {len(callback.compilations)}; "
            + (
                "all kernels need the same target and backend_config"
                if callback.compilations
                else "device code starts at T.device_entry()"
            )
        )
    (compilation,) = callback.compilations
    functions = ir.functions(module)
    kernels = dict(compilation.resources)
    for name, function in functions.items():
        for entry in device_entries(name, function):
            if entry.name in kernels:
                kernels[entry.name] = dataclasses.replace(
                    kernels[entry.name],
                    threads=ir.constant(entry.threads),
                    dynamic_shared_bytes=ir.constant(entry.dynamic_shared_bytes),
                    baseline=baseline.get(entry.name) if baseline else None,
                )
    fields = {f.name: getattr(compilation, f.name) for f in dataclasses.fields(compilation)}
    fields["resources"] = Resources(kernels)
    artifact = Artifact(
        **fields,
        executable=executable,
        functions=tuple(sorted(n for n, f in functions.items() if "global_symbol" in f.attrs)),
        _tag=tagged,
        _own_flags=(tuple(flags), tuple(ptxas_flags)),
        _settings=callback.settings,
    )
    return register(artifact)
