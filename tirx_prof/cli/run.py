"""`tirx-prof run`: a script as Python would run it, with its TIRx kernels profiled."""

import argparse
import atexit
import dataclasses
import functools
import importlib.abc
import importlib.util
import os
import runpy
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tirx_prof import text
from tirx_prof.capture import Capture
from tirx_prof.codegen.errors import Error
from tirx_prof.codegen.files import check_writable
from tirx_prof.errors import DataWarning, HangError
from tirx_prof.selection import Selection, parse_ranges
from tirx_prof.terminal import INTERRUPTED
from tirx_prof.trace.capture_file import save_trace
from tirx_prof.trace.merge import merge_traces
from tirx_prof.trace.model import MAX_LANES, Trace

if TYPE_CHECKING:
    from tirx_prof.interception import Interceptor


_MOST_NAMED = 8


def add_commands(commands: Any) -> None:
    """Add it to the command's parser."""
    run = commands.add_parser(
        "run",
        help="profile the TIRx kernels of an unmodified script",
        usage="tirx-prof run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        allow_abbrev=False,
    )
    run.add_argument("-o", "--output", metavar="OUT", help="default: SCRIPT's name with .tirxprof")
    run.add_argument("--kernel", action="append", metavar="NAME", help="or a pattern: 'gemm*'")
    run.add_argument("--launch", default="1", metavar="N", help="of each kernel: 3, 1-4,10 or all")
    run.add_argument("--blocks", metavar="N", help="such as 0-131; default: all")
    run.add_argument("--mode", choices=("trace", "summary"), default="trace")
    sites = "a kind of site, part of its name, or FILE:LINE"
    run.add_argument("--include", action="append", metavar="SITE", help=sites)
    run.add_argument("--exclude", action="append", metavar="SITE")
    run.add_argument("--lanes", choices=("warp",), help="default: one for each role of a warpgroup")
    run.add_argument("--hang-timeout", type=float, metavar="SECONDS", help="end a wait this long")
    run.add_argument("--counters", metavar="PRESET", help="or metrics; from the next launch")
    run.add_argument("--stalls", action="store_true", help="PC samples, from the next launch")
    run.add_argument("--quiet", action="store_true", help="print no findings")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(run=lambda arguments: arguments.programs.append(Program(arguments)))


class Program:
    """Bad options fail here. Calling it runs the script, and gives the script's exit code."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._is_module = arguments.module is not None
        # argparse ends a flag's remainder at "--", and hands the rest to the positional one.
        self._argv = [*(arguments.module or ()), *arguments.script]
        self._argv = self._argv[self._argv[:1] == ["--"] :]
        if not self._argv:
            raise Error("name a script, or a module after -m")
        if not self._is_module and not Path(self._argv[0]).exists():
            raise Error(f"there is no script {self._argv[0]}")
        self._selection, self._quiet = _selection(arguments), arguments.quiet
        name = self._argv[0] if self._is_module else Path(self._argv[0]).resolve().stem
        output = Path(arguments.output or f"{name}.tirxprof").absolute()
        rank = os.environ.get("RANK", "")
        self._rank = int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else None
        if self._rank is not None:
            output = output.with_name(f"{output.stem}.rank{self._rank}{output.suffix}")
        check_writable(output)
        if output.resolve() == Path(self._argv[0]).resolve():
            raise Error(f"{output} is the script; choose another name")
        self._output, self._process = output, os.getpid()
        self._interceptor: Interceptor | None = None
        self._has_hung = False

    def __call__(self) -> int:
        """`SystemExit` passes through."""
        _after_import("tvm", self._install)
        atexit.register(self._finish)  # after the script's threads, and its own exit handlers
        sys.argv = self._argv
        sys.path[:1] = [
            str(Path().absolute() if self._is_module else Path(sys.argv[0]).resolve().parent)
        ]
        try:
            if self._is_module:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                _run_script(Path(sys.argv[0]).absolute())
        except HangError as error:
            self._say(str(error))
            self._has_hung = True
            return 1
        except (Exception, KeyboardInterrupt) as error:
            _show_as_python_would(error)
            return 1 if isinstance(error, Exception) else INTERRUPTED
        return 0

    def _install(self) -> None:
        """`tvm.compile` and `tvm.build` both call this function."""
        tirx = importlib.import_module("tvm.tirx")
        original = tirx.build
        compiler = functools.partial(
            sys.modules["tvm"].get_global_func, "tvm_callback_cuda_compile", allow_missing=True
        )
        tvms_own = compiler()

        def is_tvms_callback() -> bool:
            return tvms_own is None or tvms_own.same_as(compiler())

        @functools.wraps(original)
        def build(*arguments: Any, **options: Any) -> Any:
            from tirx_prof.interception import Interceptor  # not while TVM is being imported

            built = original(*arguments, **options)
            self._interceptor = self._interceptor or Interceptor(
                self._selection, self._say, self._save_now_and_then, is_tvms_callback
            )
            if os.getpid() == self._process:
                self._interceptor.watch(built, *arguments, **options)
            return built

        tirx.build = build  # type: ignore[attr-defined]

    def _save_now_and_then(self) -> None:
        """So that a script that is killed leaves at least half of its launches."""
        if self._interceptor and len(self._interceptor.traces).bit_count() == 1:
            self._save(self._interceptor.traces)

    def _save(self, traces: list[Trace]) -> Trace | None:
        try:
            trace = merge_traces(traces)
            launches = tuple(dataclasses.replace(it, rank=self._rank) for it in trace.launches)
            trace = dataclasses.replace(trace, launches=launches)
            save_trace(trace, self._output)
        except Error as error:
            self._say(f"error: {error}")
            return None
        return trace

    def _finish(self) -> None:
        if os.getpid() != self._process:
            return
        kernels = self._interceptor.kernels if self._interceptor else []
        for kernel in (kernel for kernel in kernels if kernel.owed):
            self._say(
                f"{kernel.name} has no {' or '.join(kernel.owed)}: each takes one more launch, "
                "with tensors of the same shapes"
            )
        if self._interceptor and (others := list(dict.fromkeys(self._interceptor.other_pipelines))):
            names = ", ".join(others[:_MOST_NAMED]) + ", ..." * (len(others) > _MOST_NAMED)
            self._say(f'not profiled, as they were built without tir_pipeline="tirx": {names}')
        if not (self._interceptor and self._interceptor.traces):
            seen = ", ".join(dict.fromkeys(f"{it.name} x{it.launches}" for it in kernels))
            why = f"kernels and their launches: {seen}" if seen else "it compiled no TIRx kernel"
            self._say("" if self._has_hung else f"nothing was profiled in this process; {why}")
        elif trace := self._save(self._interceptor.traces):
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                capture = Capture(trace)
            notes = [f"warning: {warning}" for warning in capture.warnings]
            self._say("\n".join([*([] if self._quiet else [str(capture.diagnose())]), *notes]))
            self._say(f"wrote {self._output}; see more with: tirx-prof report FILE [--html OUT]")

    def _say(self, message: str) -> None:
        if message and sys.__stderr__:
            rank = "" if self._rank is None else f" (rank {self._rank})"
            lines = "\n".join(map(text.printable, message.split("\n")))
            print(f"tirx-prof{rank}: {lines}", file=sys.__stderr__, flush=True)


def _selection(arguments: argparse.Namespace) -> Selection:
    timeout, blocks = arguments.hang_timeout, None
    if timeout is not None and not 0 < timeout < 1e9:
        raise Error(f"--hang-timeout is a positive number of seconds, not {timeout}")
    if "" in (*(arguments.include or ()), *(arguments.exclude or ())):
        raise Error("--include and --exclude take a kind of site, part of its name, or FILE:LINE")
    if arguments.blocks is not None:
        ranges = parse_ranges(arguments.blocks, "--blocks", 0)
        if len(ranges) > 1 and sum(map(len, ranges)) > MAX_LANES:
            raise Error(f"--blocks names more than {MAX_LANES} blocks")
        blocks = ranges[0] if len(ranges) == 1 else [block for part in ranges for block in part]
    return Selection(
        kernels=arguments.kernel or (),
        launches=parse_ranges(arguments.launch, "--launch", 1),
        blocks=blocks,
        mode=arguments.mode,
        include=arguments.include,
        exclude=arguments.exclude,
        lanes=arguments.lanes,
        hang_timeout=timeout,
        counters=arguments.counters,
        stalls=arguments.stalls,
    )


def _run_script(path: Path) -> None:
    """runpy would change `sys.argv[0]`, and take `__main__` from the script's threads."""
    if path.is_dir():
        runpy.run_path(str(path), run_name="__main__")
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(main))


def _after_import(name: str, then: Callable[[], None]) -> None:
    """The script imports TVM itself, when it has set up its path and its environment."""

    def execute(original: Callable[[Any], None], module: Any) -> None:
        original(module)
        then()

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, fullname: str, *_: Any) -> Any:
            if fullname != name or self not in sys.meta_path:
                return None
            sys.meta_path.remove(self)
            spec: Any = importlib.util.find_spec(name)
            sys.meta_path.insert(0, self)
            if spec and spec.loader:
                spec.loader.exec_module = functools.partial(execute, spec.loader.exec_module)
            return spec

    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, Finder())


def _show_as_python_would(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
