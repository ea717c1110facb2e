"""Tasks, and the workers of one service that take them in turn."""

import collections
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tirx_prof.support.errors import BenchError
from tirx_prof.workers.packing import pack
from tirx_prof.workers.process import START_S, WorkerLost

_MOST_TRIES = 3
_QUIET_S = 15.0


class NoWorkerError(BenchError):
    """Tasks are waiting, and a cluster has no place for any of their workers."""


class Worker(Protocol):
    """A process on this machine or on a cluster, which answers one request at a time."""

    @property
    def is_running(self) -> bool:
        """Whether the worker has a process."""

    def is_ready(self) -> bool:
        """Whether it can be given a request; if not, it is being started."""

    def give(self, request: bytes, limit_s: float) -> None:
        """Start on a request."""

    def answer(self) -> bytes | WorkerLost | None:
        """The pickled result, or why there is none; None while it still works."""

    def stop(self) -> None:
        """End the process. The next request starts another."""

    @staticmethod
    def wait(workers: Sequence[Any]) -> None:
        """Wait until one of these workers may have an answer, or may be ready."""


@dataclass
class _Task:
    name: Any
    limit_s: float
    call: tuple[str, tuple[Any, ...]]
    tries: int = 0


class Pool:
    """Gives each task to the next free worker, and to another if that one's node is lost.

    `needs` names what a worker takes, for messages. Workers that are not `lasting` end when no task
    is waiting.
    """

    def __init__(self, workers: Sequence[Worker], needs: str, *, lasting: bool) -> None:
        self.workers, self._needs, self._lasting = list(workers), needs, lasting
        self._waiting = collections.deque[_Task]()
        self._busy: dict[Worker, _Task] = {}
        self._stalled_at: float | None = None
        self._has_told = False

    def __len__(self) -> int:
        return len(self._waiting) + len(self._busy)

    def submit(self, name: Any, limit_s: float, method: str, *arguments: Any) -> None:
        """Queue a call of the service's `method`. `name` comes back with the answer."""
        self._waiting.append(_Task(name, limit_s, (method, arguments)))

    def call(self, limit_s: float, method: str, *arguments: Any) -> Any:
        """The result of one call, or a `WorkerLost`. No other task may be under way."""
        self.submit(None, limit_s, method, *arguments)
        return next(answers([self]))[2]

    def stop(self) -> None:
        """End all workers."""
        for worker in self.workers:
            worker.stop()

    def _dispatch(self) -> None:
        for worker in (it for it in self.workers if it not in self._busy):
            if self._waiting and worker.is_ready():
                task = self._busy[worker] = self._waiting.popleft()
                worker.give(pack(task.call, "a config or a workload"), task.limit_s)
            elif not self._waiting and not self._lasting:
                worker.stop()
        if self._busy or not self._waiting:
            self._stalled_at = None
            return
        self._stalled_at = self._stalled_at or time.monotonic()
        stalled_s = time.monotonic() - self._stalled_at
        if stalled_s > START_S:
            raise NoWorkerError(f"the cluster has had no free {self._needs} for {START_S:g} s")
        if stalled_s > _QUIET_S and not self._has_told:
            print(f"waiting for a free {self._needs} of the cluster", file=sys.stderr, flush=True)
            self._has_told = True

    def _collect(self) -> Iterator[tuple[Any, Any]]:
        for worker in list(self._busy):
            if (answer := worker.answer()) is not None:
                task = self._busy.pop(worker)
                task.tries += 1
                if not isinstance(answer, WorkerLost):
                    yield task.name, pickle.loads(answer)
                elif answer.with_node and task.tries < _MOST_TRIES:
                    self._waiting.appendleft(task)
                else:
                    yield task.name, answer

    def _awaited(self) -> list[Worker]:
        return self.workers if self._waiting else list(self._busy)


def answers(pools: Sequence[Pool]) -> Iterator[tuple[Pool, Any, Any]]:
    """Each task's pool, name and result or `WorkerLost`, until no pool has a task left.

    More tasks may be submitted meanwhile.

    Raises:
        BenchError: A service cannot start, or a cluster has no place for its workers.
    """
    while True:
        for pool in pools:
            pool._dispatch()
        if not any(pools):
            return
        awaited = [worker for pool in pools for worker in pool._awaited()]
        awaited[0].wait(awaited)
        for pool in pools:
            yield from ((pool, *it) for it in pool._collect())
