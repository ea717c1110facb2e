"""`Observer`: what a session does at each call of the driver."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tirx_prof.capture.program import Cause
from tirx_prof.cupti.calls import Role, calling_library
from tirx_prof.cupti.driver import attempt, query, word_at
from tirx_prof.cupti.library import demangle
from tirx_prof.session.collectors import describe_failure
from tirx_prof.session.examiner import INTERRUPTED, Examiner, Services, Target
from tirx_prof.session.graphs import Graph
from tirx_prof.session.journal import Journal, SeenKernel, programs_line
from tirx_prof.session.launch_call import REGISTERS, CallParameters, as_function, attribute_of
from tirx_prof.session.recorder import Recorder
from tirx_prof.session.selection import Selection
from tirx_prof.session.watcher import LAUNCHES_AFTER_LOOKUP, Handler, Handling, Watcher
from tirx_prof.session.workbench import Workbench
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import DeviceError, Error
from tirx_prof.support.gpu import Gpu, require_gpu

if TYPE_CHECKING:  # these import TVM
    from tirx_prof.session.builds import Build, Builds
    from tirx_prof.session.watchdog import WatchedKernel

_OTHERS = "TVM did not compile it; --kernel names another library's kernel"
_UNSEEN = "another library's kernel, or a graph from before the session; --kernel names a kernel"


@dataclasses.dataclass
class _Function:
    """A handle that the program launches. Builds with the same code share their `kernel`."""

    kernel: SeenKernel
    module: int
    is_bound: bool = False  # whether the kernel has the correlation id of one of its launches
    watched: "WatchedKernel | None" = None


class Observer:
    """Tells kernels apart, counts their launches, and hands the chosen ones to its `examiner`."""

    def __init__(
        self,
        selection: Selection,
        recorder: Recorder,
        journal: Journal,
        say: Callable[[str], None],
        on_progress: Callable[[], None],
    ) -> None:
        self._selection, self._journal, self._on_progress = selection, journal, on_progress
        self._recorder = recorder
        self.builds: Builds | None = None
        self.unmatched = set(selection.kernels)
        services = Services(self._find_build, self._seeing_module, say)
        self.examiner = Examiner(selection, recorder, journal, services)
        self._functions: dict[int, _Function] = {}
        self._cubins: dict[int, bytes] = {}  # of TVM's modules
        self._graphs: dict[int, Graph] = {}  # by their executable
        self._pending: set[SeenKernel] = set()
        handlers: dict[Role, Handler] = {
            Role.LAUNCH: self._launch,
            Role.GRAPH_LAUNCH: self._launch_graph,
            Role.WAIT: self._wait,
            Role.BLOCKING_COPY: self._wait,
            Role.LOOKUP: lambda *_: self.watcher.arm(),
            Role.LOAD: self._load,
            Role.UNLOAD: self._unload,
            Role.BEGIN_CAPTURE: self._begin_capture,
            Role.END_CAPTURE: self._end_capture,
            Role.INSTANTIATE: self._instantiate,
            Role.CHANGE_GRAPH: self._change_graph,
            Role.EXPORT_ADDRESS: self._export,
            Role.IMPORT_ADDRESS: self._import,
            Role.SHARE_HANDLE: self._share,
        }
        self.watcher: Watcher = Watcher(
            self.examiner.gate, handlers, self._wants_launches, recorder.record_calls, self._fail
        )

    def explain(self, kernel: SeenKernel | None) -> str:
        """Why a kernel was not examined; None stands for one that no callback saw."""
        if not self._selection.replay:
            return "replay is switched off"
        if kernel is None:
            return "--kernel does not name it" if self._selection.kernels else _UNSEEN
        if not kernel.reason and self._selection.takes_launch(kernel.launches):
            return "the program ended while it was being examined"
        return kernel.reason or f"none of its {kernel.launches} launch(es) was a chosen one"

    def forget_graphs(self) -> None:
        """Free the clones of the program's graphs."""
        while self._graphs:
            self._graphs.popitem()[1].destroy()

    def forget_handles(self) -> None:
        """After a time without callbacks, any handle may have been given to something else."""
        self._functions.clear()
        self._cubins.clear()
        self._graphs.clear()

    def _fail(self, error: Exception) -> None:
        self._journal.warn(f"a call of the driver was not followed: {describe_failure(error)}")

    def _wants_launches(self) -> bool:
        return bool(self._pending or self._selection.probes.hang_timeout or self.unmatched)

    def _launch(self, name: str, data: Any) -> Handling | None:
        parameters = CallParameters(name, data.functionParams)
        function = self._functions.get(parameters.handle) or self._meet(parameters.handle, data)
        kernel = function.kernel
        if len(kernel.lines) < LAUNCHES_AFTER_LOOKUP:
            kernel.lines.append(programs_line())
        is_watched = kernel.by_tvm and self._selection.probes.hang_timeout
        if function.is_bound and not is_watched and kernel not in self._pending:
            return None
        if _is_capturing(parameters.stream):
            if not kernel.is_examined:
                kernel.reason = kernel.reason or "its graph was not launched in the session"
            return None
        if not function.is_bound:
            kernel.correlations.append(data.correlationId)
            function.is_bound = True
        return self._run(function, parameters, data.context, data.correlationId)

    def _run(
        self, function: _Function, parameters: CallParameters, context: int, correlation: int
    ) -> Handling:
        kernel, call = function.kernel, parameters.copy()
        with contextlib.ExitStack() as around:
            if watched := self._watch(function, parameters, context):
                around.enter_context(watched.in_place_of(parameters, call))
            if self._takes(kernel):
                kernel.correlations.append(correlation)
                around.enter_context(
                    self._examining([Target(kernel, call)], None, context, correlation)
                )
                if not kernel.cubin:
                    around.enter_context(self._seeing_module(kernel))
            if status := (yield):
                self.examiner.reject(f"the driver refused its launch with error {status}")

    def _launch_graph(self, _: str, data: Any) -> Handling:
        graph = self._graphs.get(word_at(data.functionParams))
        if not (graph and self._pending) or _is_capturing(word_at(data.functionParams + 8)):
            return
        nodes = ((self._functions.get(it.handle), it) for it in graph.kernels.values())
        targets: list[Target] = []
        for function, it in nodes:
            if function and self._takes(function.kernel, [it.kernel for it in targets]):
                function.kernel.correlations.append(data.correlationId)
                targets.append(Target(function.kernel, it.call, it.node))
        if targets:
            with self._examining(targets, graph, data.context, data.correlationId):
                if status := (yield):
                    self.examiner.reject(f"the driver refused its graph with error {status}")

    @contextlib.contextmanager
    def _examining(
        self, targets: list[Target], graph: Graph | None, context: int, correlation: int
    ) -> Iterator[None]:
        with (
            self.watcher.holding_other_threads(),
            self.examiner.around(targets, graph, context, correlation),
        ):
            yield
        for kernel in (it.kernel for it in targets):
            if kernel.is_owed:
                self._pending.add(kernel)
            elif not kernel.is_chosen:
                self._pending.discard(kernel)
        self._on_progress()

    def _takes(self, kernel: SeenKernel, beside: list[SeenKernel] | None = None) -> bool:
        """Count a launch, and tell whether it is examined. `beside` are about to be."""
        if kernel not in self._pending:
            return False
        selection, taken = self._selection, {*self.examiner.collectors, *(beside or ())}
        kernel.launches += 1
        is_taken = kernel.is_owed or selection.takes_launch(kernel.launches)
        kernel.is_owed, kernel.reason = False, None
        refusal = None
        if self.examiner.cancelled.is_set():
            refusal = INTERRUPTED
        elif kernel not in taken and len(taken) >= selection.max_kernels:
            refusal = f"{len(taken)} kernels were examined before it; raise --max-kernels"
        if refusal or not selection.takes_launch_after(kernel.launches):
            self._pending.discard(kernel)
            kernel.reason = refusal
        return is_taken and not refusal

    def _meet(self, handle: int, data: Any) -> _Function:
        """Identify a function at its first launch."""
        function, symbol = as_function(handle), data.symbolName or b"unnamed kernel"
        module = query("cuFuncGetModule", function)
        kernel = SeenKernel(
            demangle(symbol),
            symbol.decode(errors="replace"),
            attribute_of(function, REGISTERS),
            _is_tvms(calling_library()),
            self._cubins.get(module),
        )
        namesakes = (it for it in self._journal.kernels if it.name == kernel.name)
        if twin := next((it for it in namesakes if it.code and it.code == kernel.code), None):
            kernel = twin
        else:
            self._choose(kernel)
            self._journal.kernels.append(kernel)
        self._functions[handle] = _Function(kernel, module)
        return self._functions[handle]

    def _choose(self, kernel: SeenKernel) -> None:
        selection, names = self._selection, [kernel.name]
        if selection.kernels and kernel.by_tvm and self.builds:
            names += self.builds.functions_that_launch(kernel.symbol)
        patterns = selection.patterns_for(names)
        self.unmatched -= patterns
        kernel.is_chosen = bool(patterns) if selection.kernels else kernel.by_tvm
        if not kernel.is_chosen:
            kernel.reason = "--kernel does not name it" if selection.kernels else _OTHERS
        elif selection.replay:
            self._pending.add(kernel)

    def _watch(
        self, function: _Function, parameters: CallParameters, context: int
    ) -> "WatchedKernel | None":
        """The build that stands in for a chosen function under a hang timeout."""
        kernel, timeout_s = function.kernel, self._selection.probes.hang_timeout
        if timeout_s and kernel.by_tvm and kernel.is_chosen and not function.watched:
            from tirx_prof.session.watchdog import WatchedKernel

            gpu = require_gpu()
            try:
                with self._journal.pause(Cause.COMPILING):
                    if (build := self._find_build(kernel, gpu)) is None:
                        raise Error("its source is not known")
                    bench = Workbench(gpu, self._recorder.own_stream(context, gpu.index))
                    call = parameters.copy()
                    function.watched = WatchedKernel(bench, build, kernel.symbol, call, timeout_s)
            except Error as error:
                self._journal.warn(f"{kernel.name} runs without a hang timeout: {error}")
                return None
            self._journal.warn("under a hang timeout, TVM's kernels are timed with their watchdog")
            for wait in function.watched.unwatched:
                self._journal.warn(
                    f"the hang timeout cannot end this wait, which is not TIRx: {wait}"
                )
        return function.watched

    def _find_build(self, kernel: SeenKernel, gpu: Gpu) -> "Build | None":
        if not tvm_packages.loaded() or not kernel.code:
            return None
        from tirx_prof.session.builds import Builds

        self.builds = self.builds or Builds()
        return self.builds.find(kernel.symbol, kernel.code, gpu.arch)

    @contextlib.contextmanager
    def _seeing_module(self, kernel: SeenKernel) -> Iterator[None]:
        with self.watcher.seeing_modules(loaded=False) as cubins:
            yield
        holders = (it for it in cubins if dataclasses.replace(kernel, cubin=it).code)
        kernel.cubin = next(holders, None)

    def _wait(self, name: str, data: Any) -> None:
        self._journal.note_wait(name.partition("_")[0], data.correlationId)

    def _load(self, _: str, data: Any) -> Handling:
        if _is_tvms(calling_library()):
            answer = word_at(data.functionParams)
            with self.watcher.seeing_modules(loaded=True) as cubins:
                failed = yield
            if cubins and not failed:
                self._cubins[word_at(answer)] = cubins[-1]

    def _unload(self, name: str, data: Any) -> None:
        """The driver will use the handles again."""
        module = word_at(data.functionParams)
        self._cubins.pop(module, None)
        for handle, it in list(self._functions.items()):
            if it.module == module or ("Library" in name and not it.kernel.by_tvm):
                del self._functions[handle]

    def _begin_capture(self, *_: Any) -> Handling:
        self.examiner.gate.captures += 1
        if (yield):
            self._end_capture()

    def _end_capture(self, *_: Any) -> None:
        self.examiner.gate.captures = max(self.examiner.gate.captures - 1, 0)

    def _instantiate(self, _: str, data: Any) -> Handling:
        answer, graph = word_at(data.functionParams), word_at(data.functionParams + 8)
        if self._pending and not (yield):
            try:
                self._graphs[word_at(answer)] = Graph(graph)
            except DeviceError as error:  # as with nodes that allocate, or that branch
                for kernel in (it for it in self._pending if it.reason):
                    kernel.reason = f"its graph cannot be copied: {error}"

    def _change_graph(self, _: str, data: Any) -> None:
        if graph := self._graphs.pop(word_at(data.functionParams), None):
            graph.destroy()

    def _export(self, _: str, data: Any) -> None:
        self.examiner.shared.addresses.add(word_at(data.functionParams + 8))

    def _import(self, _: str, data: Any) -> Handling:
        answer = word_at(data.functionParams)
        if not (yield):
            self.examiner.shared.addresses.add(word_at(answer))

    def _share(self, *_: Any) -> None:
        self.examiner.shared.has_handles = True


def _is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    return bool(attempt("cuStreamIsCapturing", stream, ctypes.byref(status)) or status.value)


def _is_tvms(library: str) -> bool:
    return library.startswith("libtvm") and "ffi" not in library and "extra" not in library
