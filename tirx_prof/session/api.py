"""`session`: the whole program's GPU work, with each of TVM's kernels examined by replay."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Self

from tirx_prof.capture.model import Mode
from tirx_prof.capture.program import Cause, Process
from tirx_prof.capture.recording import Recording
from tirx_prof.cupti import buffers, library
from tirx_prof.cupti.driver import has_driver
from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.metrics import check_metrics
from tirx_prof.probes.options import Filter, ProbeOptions
from tirx_prof.probes.recorders.sizing import check_blocks
from tirx_prof.report.capture import Capture
from tirx_prof.session.assembly import assemble
from tirx_prof.session.gate import IDLE_TIMEOUT_S, OwnThread, finishes, synchronize
from tirx_prof.session.interrupts import passing_on_exceptions
from tirx_prof.session.journal import Journal
from tirx_prof.session.observer import Observer
from tirx_prof.session.recorder import Recorder
from tirx_prof.session.selection import DEFAULT_MAX_KERNELS, Selection
from tirx_prof.session.watcher import Watcher
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import DeviceError, Error
from tirx_prof.support.gpu import find_gpu
from tirx_prof.support.job import rank_of_job, say_on_stderr
from tirx_prof.support.ranges import parse_ranges

_NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
_COLLECT_PERIOD_S = 1.0
# Without a lookup, nothing announces a kernel that the program had launched before the session.
_LAUNCHES_OF_A_LATE_START = 10_000


def session(
    *,
    kernels: str | Iterable[str] = (),
    launches: int | str = 1,
    blocks: Iterable[int] | None = None,
    mode: Mode = "trace",
    include: Filter = None,
    exclude: Filter = None,
    lanes: Literal["warp"] | None = None,
    counters: str | Iterable[str] | None = None,
    replay: bool = True,
    experiments: bool = True,
    force_replay: bool = False,
    max_kernels: int = DEFAULT_MAX_KERNELS,
    max_overhead: float | None = None,
    quiet: bool = False,
) -> "Session":
    """What `tirx-prof run` does, around the code of a `with` block; afterwards, see `capture`.

    Args:
        kernels: Names or patterns of the kernels to examine, any library's; by default all TVM's.
        launches: Which launches of each, counted from 1: such as 3, "1-4,10" or "all".
        blocks, mode, include, exclude, lanes: What the probes record, as for `profile`.
        counters: Presets or metrics to count beside those that the diagnosis needs.
        replay: False only records the program, and runs each launch once.
        experiments: False leaves gains estimated, and saves the time of measuring them.
        force_replay: Also replay a kernel that talks to the host or to another GPU.
        max_kernels: The most kernels to examine.
        max_overhead: The slowdown that probes may cause, such as 0.02. Beyond it, a kernel gets no
            timeline, and its sites are summed in one replay or several. By default it is 0.15 for
            probes that spill or cost occupancy, and others have no limit.
        quiet: Show no progress on stderr.

    Returns:
        The session, to enter.

    Raises:
        Error: An argument is wrong. On entry, a `DeviceError` if there is no driver, or a
            `CuptiError` if CUPTI is missing or another tool holds it.
    """
    selection = Selection(
        (kernels,) if isinstance(kernels, str) else tuple(kernels),
        parse_ranges(str(launches), "launches", 1),
        check_blocks(blocks),
        ProbeOptions(mode, True, include, exclude, lanes),
        counters if counters is None or isinstance(counters, str) else tuple(counters),
        replay,
        experiments,
        force_replay,
        max_kernels,
        max_overhead,
    )
    if selection.counters is not None:
        check_metrics(selection.counters)
    return Session(selection, (lambda _: None) if quiet else say_on_stderr)


class Session:
    """Records all GPU work of the process while its `with` block runs; `session` makes one.

    `on_progress` is called about once a second, and after each examined launch.
    """

    def __init__(
        self,
        selection: Selection,
        say: Callable[[str], None],
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._selection, self._say, self._on_progress = selection, say, on_progress
        self._cleanup: contextlib.ExitStack | None = None
        self._recording: Recording | None = None

    def __enter__(self) -> Self:
        self.start(is_late=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @functools.cached_property
    def capture(self) -> Capture:
        """What was recorded, once the `with` block has ended."""
        if self._recording is None:
            raise Error("a session has its capture only after its block has ended")
        return Capture(self._recording)

    def start(self, *, is_late: bool) -> None:
        """Begin. If it `is_late`, CUDA may be in use already; otherwise it is not initialised."""
        if self._cleanup:
            raise Error("this session is already running")
        if not has_driver():
            raise DeviceError("no GPU: the CUDA driver (libcuda.so.1) was not found")
        vars(self).pop("capture", None)
        self._recording, self._is_late, self._is_aside = None, is_late, False
        self._recorder, self._journal = Recorder(), Journal()
        self._process = Process(Path(sys.argv[0]).name or "python", rank_of_job(), time.time_ns())
        self._observer = Observer(
            self._selection, self._recorder, self._journal, self._say, self._on_progress
        )
        with contextlib.ExitStack() as cleanup:
            library.claim_in_background(self, "another session")
            cleanup.callback(library.release_background, self)
            cleanup.enter_context(passing_on_exceptions(Watcher.dispatch, buffers.lend_buffer))
            if _NVTX_VARIABLE not in os.environ:  # read at a library's first NVTX call
                os.putenv(_NVTX_VARIABLE, library.library_path())
                cleanup.callback(os.unsetenv, _NVTX_VARIABLE)
            cleanup.callback(self._switch_off)
            self._switch_on()
            ended = threading.Event()
            cleanup.callback(ended.set)
            OwnThread(functools.partial(self._collect_until, ended)).start()
            self._cleanup = cleanup.pop_all()
        self._wrapped: set[str] = set()
        self.notice_imports()

    def notice_imports(self) -> None:
        """Follow TVM's builds, and give way to torch.profiler, if those are loaded by now."""
        assert self._cleanup
        if tvm_packages.loaded() and "tvm" not in self._wrapped:
            from tirx_prof.session.builds import Builds

            self._observer.builds = builds = Builds()
            pause = functools.partial(self._journal.pause, Cause.COMPILING)
            self._cleanup.enter_context(builds.recording(around=pause))
            self._wrapped.add("tvm")
        if "torch" in sys.modules.keys() - self._wrapped:
            profile = sys.modules["torch"].autograd.profiler.profile
            prepare = profile._prepare_trace

            def give_way(*arguments: Any) -> Any:
                self.step_aside("torch.profiler, and all that followed,")
                return prepare(*arguments)

            profile._prepare_trace = give_way
            self._cleanup.callback(setattr, profile, "_prepare_trace", prepare)
            self._wrapped.add("torch")

    def stop(self) -> Recording:
        """End, after the GPU has finished what it was given."""
        cleanup, self._cleanup = self._cleanup, None
        assert cleanup
        cleanup.close()
        for pattern in sorted(self._observer.unmatched):
            self._journal.warn(f"no kernel that was launched matches {pattern!r}")
        self._recording = self.recording(is_complete=True)
        return self._recording

    def recording(self, *, is_complete: bool = False) -> Recording:
        """All that CUPTI has delivered so far."""
        streams = list(self._recorder.decoder.streams)
        gpu = find_gpu() if streams else None
        process = dataclasses.replace(
            self._process, device=gpu.name if gpu else None, is_complete=is_complete
        )
        return assemble(self._recorder, self._journal, process, self._observer.explain)

    @property
    def progress(self) -> tuple[int, int]:
        """How many launches are recorded and how many examined."""
        return sum(map(len, self._recorder.work)), len(self._journal.traces)

    def step_aside(self, what: str) -> None:
        """Let go of CUPTI, which has one user at a time."""
        if not self._is_aside:
            self._journal.warn(f"the launches during {what} are not recorded")
            self._pause = contextlib.ExitStack()
            self._pause.enter_context(self._journal.pause(Cause.EXAMINING))
            self._switch_off()

    def come_back(self) -> None:
        """Take CUPTI again."""
        self._pause.close()
        self._is_late = True
        self._observer.forget_handles()
        try:
            self._switch_on()
        except CuptiError as error:
            self._journal.warn(f"recording ended early: {error}")

    def _switch_on(self) -> None:
        self._observer.watcher.start(_LAUNCHES_OF_A_LATE_START * self._is_late)
        self._recorder.start()
        self._is_aside = False

    def _switch_off(self) -> None:
        if self._is_aside:
            return
        self._is_aside, observer = True, self._observer
        with observer.examiner.gate.closed():  # after any examining in another thread
            observer.watcher.stop()
        if not observer.examiner.gate.captures and not finishes(synchronize, threading.Event()):
            self._journal.warn(f"the GPU was still busy {IDLE_TIMEOUT_S} s after the end")
        self._recorder.stop()
        observer.forget_graphs()
        observer.examiner.hardware.close()

    def _collect_until(self, ended: threading.Event) -> None:
        while not ended.wait(_COLLECT_PERIOD_S):
            with contextlib.suppress(CuptiError):  # as after a kernel's fault; the end says more
                self._recorder.collect()
            self._on_progress()
