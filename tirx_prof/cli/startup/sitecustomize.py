"""What `tirx-prof run` has Python execute before the script.

It imports nothing that Python has not, and takes itself out of the environment. tirx-prof is loaded
only when the script has imported a GPU library, and so has set up its own path and environment.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_LIBRARY = os.path.dirname(os.__file__)
_GPU_LIBRARIES = {
    *("tvm", "tvm_tirx", "torch", "triton", "cupy", "jax", "tensorflow", "warp"),
    *("cuda.bindings", "numba.cuda", "pycuda", "tirx_kernels.tirx_lite"),
}
_OPTIONS, _PROCESS = os.environ.pop("TIRX_PROF_RUN"), os.getpid()


class _Profiler:
    """An import hook that starts the profiler after such an import, and ends it at exit."""

    def __init__(self) -> None:
        self._run: Any = None
        self._depth, self._has_news = 0, False

    def find_spec(self, name: str, *arguments: "Any") -> "Any":
        """What the other finders find, with a loader that then tells the profiler.

        That waits for the outermost of these imports and of our own, so that none is half done.
        """
        is_library = name in _GPU_LIBRARIES
        if not (is_library or name.startswith("tirx_prof.")) or os.getpid() != _PROCESS:
            return None
        others = (it.find_spec(name, *arguments) for it in sys.meta_path if it is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader and str(spec.origin).endswith(".py"):  # the loader is its own
            execute = spec.loader.exec_module

            def execute_and_tell(module: "Any") -> None:
                self._nested(lambda: execute(module))
                self._has_news |= is_library
                while self._has_news and not self._depth:
                    self._has_news = False
                    self._nested(lambda: _with_own_imports(lambda: self._load().notice_imports()))

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec

    def _nested(self, action: "Callable[[], None]") -> None:
        self._depth += 1
        try:
            action()
        finally:
            self._depth -= 1

    def finish(self) -> None:
        """Report; a forked child does not."""
        if os.getpid() == _PROCESS:
            self._nested(lambda: _with_own_imports(lambda: self._load().finish()))
        if getattr(sys, "last_type", None) is KeyboardInterrupt:
            # Python exits by SIGINT if the last source that it ran ended so; our imports ran more.
            try:  # noqa: SIM105
                exec("raise KeyboardInterrupt")
            except KeyboardInterrupt:
                pass

    def _load(self) -> "Any":
        import pickle

        from tirx_prof.cli.script import ScriptRun

        self._run = self._run or ScriptRun(pickle.loads(bytes.fromhex(_OPTIONS)))
        return self._run


def _with_own_imports(action: "Callable[[], None]") -> None:
    """Run our code with the standard library, though the script has a `secrets.py` of its own."""
    path = sys.path[:]
    # The folders that come before the standard library's.
    ahead = path[: next(i for i, it in enumerate([*path, _LIBRARY]) if it == _LIBRARY)]
    folders = [
        it or "." for it in ahead if os.path.isdir(it or ".") and os.access(it or ".", os.R_OK)
    ]
    files = {name.removesuffix(".py") for it in folders for name in os.listdir(it)}
    hidden = {name for name in files & sys.stdlib_module_names if not _is_standard(name)}

    def take_out() -> "dict[str, Any]":
        names = [name for name in list(sys.modules) if name.partition(".")[0] in hidden]
        return {name: sys.modules.pop(name) for name in names}

    scripts_own = take_out()
    sys.path[:] = [_LIBRARY, *path, os.path.join(_FOLDER, *[os.pardir] * 3)]
    try:
        action()
    finally:
        sys.path[:] = path
        take_out()
        sys.modules.update(scripts_own)


def _is_standard(name: str) -> bool:
    """Whether the standard library's module of this name is loaded already."""
    return name in sys.modules and (
        getattr(sys.modules[name], "__file__", None) or _LIBRARY
    ).startswith(_LIBRARY)


sys.path.remove(_FOLDER)
if inherited := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
    os.environ["PYTHONPATH"] = inherited
_profiler = _Profiler()
sys.meta_path.insert(0, _profiler)
atexit.register(_profiler.finish)  # runs after the script's threads and its own exit handlers
# Python goes on to the installation's own file of this name, or ignores that there is none.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
