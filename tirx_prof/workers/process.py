"""A process that may crash or hang without harm to the one that gives it work."""

import contextlib
import json
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import connection
from typing import Literal

from tirx_prof.support.errors import BenchError
from tirx_prof.workers.packing import unpack

START_S = 600.0
OUT_OF_MEMORY = "out of memory"  # CUDA's error string; torch and TVM give that error no type
_IN_WORKER = "TIRX_PROF_WORKER"
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import serve; serve(int(sys.argv[2]), int(sys.argv[3]))"
)


@dataclass(frozen=True)
class WorkerLost:
    """Stands for the answer of a worker that died, or was killed for taking too long."""

    status: Literal["crashed", "hung"]
    detail: str
    timeout_s: float | None = None
    out_of_memory: bool = False
    with_node: bool = False  # its node may have died, so the task may be free of blame


class StartError(BenchError):
    """A worker's process ended before its service was ready."""

    def __init__(self, lost: WorkerLost) -> None:
        super().__init__(f"a worker cannot start: {lost.detail}")
        self.lost = lost


def first_line(error: BaseException) -> str:
    """An exception in one line, with its type unless it is one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    detail = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])[:300]
    is_ours = type(error).__module__.startswith("tirx_prof")
    return detail if is_ours else f"{type(error).__name__}: {detail}"


def refuse_in_worker() -> None:
    """Raise if this process is a worker, whose own workers would multiply without end."""
    if os.environ.get(_IN_WORKER):
        raise BenchError(
            "a worker imports the module that defines the kernel, and that starts a search "
            "itself; move the search into a function or another module"
        )


class Process:
    """Calls a packed object's methods in a process that starts when needed, and again once lost.

    The object's `start` runs first, outside any request's time limit. Its failure is an error.
    """

    def __init__(self, service: bytes) -> None:
        refuse_in_worker()
        self._service = service
        self._process: subprocess.Popen[bytes] | None = None
        self._started = False
        self._request: bytes | None = None

    @property
    def is_running(self) -> bool:
        """Whether the worker has a process."""
        return self._process is not None

    def is_ready(self) -> bool:
        """True, as a request can wait for the process to start."""
        return True

    def give(self, request: bytes, limit_s: float) -> None:
        """Start a call: `request` is a method's name and its arguments, packed."""
        self._request, self._limit_s = request, limit_s
        self._start()
        if self._started:
            self._send(request, limit_s)

    def answer(self) -> bytes | WorkerLost | None:
        """The call's pickled result, or why there is none; None while it still runs."""
        result: bytes | WorkerLost
        try:
            if self._pipe.poll():
                result = self._pipe.recv()
            elif time.monotonic() < self._deadline:
                return None
            else:
                limit_s = self._limit_s if self._started else START_S
                result = WorkerLost("hung", f"no answer in {limit_s:g} s", timeout_s=limit_s)
        except (EOFError, OSError):
            result = self._cause_of_death()
        if isinstance(result, WorkerLost):
            self.stop()
        if not self._started:
            if isinstance(result, WorkerLost):
                raise StartError(result)
            self._started = True
            self._send(self._request or b"", self._limit_s)
            return None
        self._request = None
        return result

    @staticmethod
    def wait(workers: Sequence["Process"]) -> None:
        """Wait until a busy one of these workers has something to say, or its time is up."""
        busy = [worker for worker in workers if worker._request is not None]
        left_s = min((worker._deadline for worker in busy), default=math.inf) - time.monotonic()
        connection.wait([worker._pipe for worker in busy], min(max(left_s, 0), 60))

    def stop(self) -> None:
        """End the process with all that it started, and so any kernel that it runs."""
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
            self._pipe.close()
            self._log.close()
            self._scratch.cleanup()

    def _start(self) -> None:
        if self._process is not None:
            return
        self._pipe, theirs = multiprocessing.Pipe()
        self._log, self._started = tempfile.TemporaryFile(), False  # noqa: SIM115
        self._scratch = tempfile.TemporaryDirectory(prefix="tirx-prof-", ignore_cleanup_errors=True)
        path = json.dumps([str(folder) for folder in sys.path])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, path, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | {_IN_WORKER: "1", "TMPDIR": self._scratch.name},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send(self._service, START_S)

    def _send(self, message: bytes, limit_s: float) -> None:
        with contextlib.suppress(OSError):  # `answer` finds it dead
            self._pipe.send_bytes(message)
        self._deadline = time.monotonic() + limit_s

    def _cause_of_death(self) -> WorkerLost:
        code = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process and self._process.wait(5)
        if code and code < 0:
            detail = f"its process ended ({signal.strsignal(-code)})"
            # Linux ends a process with SIGKILL when the host's memory runs out.
            return WorkerLost("crashed", detail, out_of_memory=code == -signal.SIGKILL)
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 300, 0))
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        detail = "; ".join([f"its process ended (exit code {code})", *last])
        return WorkerLost("crashed", detail, out_of_memory=OUT_OF_MEMORY in detail)


def serve(descriptor: int, parent: int) -> None:
    """The main loop of a worker process. An exception ends it, as CUDA may be beyond repair."""
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    pipe = connection.Connection(descriptor)
    try:
        service = unpack(pipe.recv_bytes())
        service.start()
        pipe.send(b"")
        while True:
            method, arguments = unpack(pipe.recv_bytes())
            pipe.send(pickle.dumps(getattr(service, method)(*arguments)))
    except Exception as error:
        detail = first_line(error)
        pipe.send(WorkerLost("crashed", detail, out_of_memory=OUT_OF_MEMORY in detail))


def _end_with(parent: int) -> None:
    """Kill this worker once its parent is gone, even if it waits for a hung kernel."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
