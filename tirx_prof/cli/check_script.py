"""Runs a script for `tirx-prof check`, to find the kernels that it builds or defines."""

import contextlib
import re
import sys
import tokenize
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tirx_prof.codegen import ir
from tirx_prof.codegen.callback import back_up_tvm_callback
from tirx_prof.session.builds import Build, Builds
from tirx_prof.session.check import build_of
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import CompileError, DeviceError, Error
from tirx_prof.support.gpu import DEFAULT_ARCH, find_gpu

_ABOUT_THE_GPU = re.compile(r"cuda|gpu|nvidia", re.IGNORECASE)
_TVMS_GUESS = "sm_50"  # where a target names no architecture, and there is no GPU


@dataclass
class ScriptKernels:
    """A script's builds, and whether it failed for another reason than that there is no GPU."""

    builds: list[Build] = field(default_factory=list)
    failed: bool = False


def kernels_of(argv: Sequence[str], arch: str | None, say: Callable[[str], None]) -> ScriptKernels:
    """Run a script as `__main__`. Kernels among its globals count too, if it has not built them.

    `arch` serves for those, and for targets that name none. The script's output goes to stderr.
    """
    seen, found, main = Builds(), ScriptKernels(), types.ModuleType("__main__")
    building: list[None] = []

    @contextlib.contextmanager
    def around_build() -> Iterator[None]:
        building.append(None)
        yield
        building.pop()  # not after a failure, which is then the script's own

    def follow_tvm() -> None:
        back_up_tvm_callback(say)
        following.enter_context(seen.recording(arch or DEFAULT_ARCH, around_build))

    with _as_main(main, argv):
        try:
            with contextlib.ExitStack() as following, tokenize.open(argv[0]) as file:
                tvm_packages.when_loaded(follow_tvm)
                exec(compile(file.read(), argv[0], "exec", dont_inherit=True), vars(main))
        except (Exception, SystemExit) as error:
            if not building and _wants_gpu(error):
                reason = " ".join(str(error).split())[:160]
                say(
                    f"the script stopped for want of a GPU, which does not fail the check: {reason}"
                )
            elif not isinstance(error, SystemExit) or error.code not in (None, 0):
                found.failed = True
                below = error.__traceback__.tb_next if error.__traceback__ else None
                traceback.print_exception(type(error), error, below)
    found.builds = [it for it in seen.seen if not it.has_probes]
    for build in (it for it in found.builds if it.arch == _TVMS_GUESS):
        build.arch = arch or DEFAULT_ARCH
    built = {name for it in found.builds for name in it.signatures}
    for name, module in _defined(main).items():
        kernels = {
            it.name for pair in ir.functions(module).items() for it in ir.device_entries(*pair)
        }
        if kernels and kernels.isdisjoint(built):
            try:
                found.builds.append(build_of(module, arch or ir.declared_arch(module)))
            except Error as error:
                found.failed = True
                say(f"error: {name} was not checked: {error}")
    return found


def _defined(main: types.ModuleType) -> dict[str, ir.IRModule]:
    found = {}
    for name, it in vars(main).items():
        # Other objects may act on any attribute access.
        if type(it).__module__.startswith(("tvm", "tirx_kernels.")):
            with contextlib.suppress(Error):
                found[name] = ir.as_module(it)
    return found


def _wants_gpu(error: BaseException) -> bool:
    if isinstance(error, CompileError | NameError | SyntaxError | TypeError) or find_gpu():
        return False
    return isinstance(error, DeviceError) or bool(_ABOUT_THE_GPU.search(str(error)))


@contextlib.contextmanager
def _as_main(main: types.ModuleType, argv: Sequence[str]) -> Iterator[None]:
    before = sys.argv, sys.path[:], sys.modules["__main__"]
    main.__file__ = argv[0]
    sys.argv, sys.modules["__main__"] = list(argv), main
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = before
