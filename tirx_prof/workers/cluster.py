"""Workers on a Ray cluster. Each is an actor that holds a core or a GPU, and runs a `Process`.

So a crash or a hang ends only that process, as on one machine, and an actor dies with its node.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from tirx_prof.support.errors import BenchError, Error
from tirx_prof.support.gpu import Gpu, require_gpu
from tirx_prof.workers.pool import NoWorkerError, Pool
from tirx_prof.workers.process import START_S, Process, StartError, WorkerLost, refuse_in_worker

NODE_LOST = "its node or actor was lost"
_CONNECT_S, _STOP_S = 5.0, 2.0
_TRUST_S = 0.5  # for which a worker that has answered is taken to be alive
_STRAGGLERS_S = 10.0  # for which further GPUs are awaited once one is free
_MOST_FAILED_STARTS = 3
_PUBLIC_ADDRESS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # read on import, and on Linux too


@functools.cache
def _ray() -> Any:
    # With this on, Ray would look up its route to a public name server, to replace 127.0.0.1.
    is_unset = _PUBLIC_ADDRESS not in os.environ
    os.environ.setdefault(_PUBLIC_ADDRESS, "0")
    try:
        import ray
    except ImportError:
        raise BenchError("a cluster needs Ray: pip install 'tirx-prof[ray]'") from None
    finally:
        if is_unset:
            del os.environ[_PUBLIC_ADDRESS]
    return ray


class _Actor:
    """What runs on a node. It loads neither torch nor TVM, and so passes results on unread."""

    def __init__(self, path: list[str], has_gpu: bool) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]
        self._has_gpu = has_gpu
        self._process: Process | None = None
        if not has_gpu:  # a builder must not disturb a measurement
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def describe(self) -> Gpu | None:
        return require_gpu(0) if self._has_gpu else None

    def call(self, service: bytes, request: bytes, limit_s: float) -> bytes | WorkerLost:
        process = self._process = self._process or Process(service)
        process.give(request, limit_s)
        try:
            while (answer := process.answer()) is None:
                Process.wait([process])
        except StartError as error:
            if error.lost.out_of_memory:  # it was killed, perhaps with its node
                return error.lost
            raise BenchError(f"on {socket.gethostname()}, {error}") from None
        return answer

    def stop(self) -> None:
        if self._process:
            self._process.stop()


class _RemoteWorker:
    """A `Worker` in an actor, which is made anew once lost. It takes only a GPU that it `suits`."""

    def __init__(self, suits: Callable[[Gpu], bool] | None = None) -> None:
        self.service = b""
        self.gpu: Gpu | None = None
        self.suits, self.is_retired = suits, False
        self._failed_starts = self._misfits = 0
        self._actor: Any = None
        self._starting: Any = None
        self._calling: Any = None
        self._heard_s = 0.0

    @property
    def is_running(self) -> bool:
        return self._actor is not None

    def is_ready(self) -> bool:
        ray = _ray()
        if self._actor is None and not self.is_retired:
            has_gpu = self.suits is not None
            needs = {"num_cpus": int(not has_gpu), "num_gpus": int(has_gpu)}
            actor = ray.remote(_Actor).options(**needs, scheduling_strategy="SPREAD")
            self._actor = actor.remote([os.path.abspath(it) for it in sys.path], has_gpu)
            self._starting = self._actor.describe.remote()
        elif self._is_idle() and time.monotonic() > self._heard_s + _TRUST_S:
            # Or each idle worker of a node that has died would use up one of a task's tries.
            self._starting = self._actor.describe.remote()
        if self._starting is not None and (found := self._result(self._starting)) is not None:
            (gpu,), self._starting = found, None
            self._failed_starts = self._failed_starts + 1 if isinstance(gpu, WorkerLost) else 0
            if self._failed_starts == _MOST_FAILED_STARTS:
                raise BenchError(f"a worker cannot start on the cluster: {gpu.detail}")
            if isinstance(gpu, Gpu) and self.suits and (gpu == self.gpu or self.suits(gpu)):
                self.gpu, self._misfits = gpu, 0
            elif isinstance(gpu, Gpu):  # the next actor may get another
                self._misfits += 1
                self.is_retired = self._misfits >= _MOST_FAILED_STARTS
                self.stop()
        return self._is_idle()

    def give(self, request: bytes, limit_s: float) -> None:
        self._calling = self._actor.call.remote(self.service, request, limit_s)

    def answer(self) -> bytes | WorkerLost | None:
        if (found := self._result(self._calling)) is None:
            return None
        answer: bytes | WorkerLost = found[0]
        self._calling = None
        if isinstance(answer, WorkerLost) and answer.out_of_memory:  # as a dying node's also are
            return dataclasses.replace(answer, with_node=True)
        return answer

    def stop(self) -> None:
        if self._is_idle():
            _ray().wait([self._actor.stop.remote()], timeout=_STOP_S)
        if self._actor is not None:
            _ray().kill(self._actor)
        self._actor = self._starting = self._calling = self.gpu = None

    @staticmethod
    def wait(workers: Sequence["_RemoteWorker"]) -> None:
        if pending := [it for w in workers for it in (w._starting, w._calling) if it is not None]:
            _ray().wait(pending, timeout=1)
        else:
            time.sleep(0.1)

    def _is_idle(self) -> bool:
        return self._actor is not None and self._starting is None and self._calling is None

    def _result(self, pending: Any) -> tuple[Any] | None:
        """What an actor's call gave, or a `WorkerLost` if the actor died; None until then."""
        ray = _ray()
        if not ray.wait([pending], timeout=0)[0]:
            return None
        self._heard_s = time.monotonic()
        try:
            return (ray.get(pending),)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), Error):
                raise cause from None
            self.stop()
            last = str(error).strip().splitlines()[-1][:200]
            return (WorkerLost("crashed", f"{NODE_LOST}: {last}", with_node=True),)


class Cluster(contextlib.ExitStack):
    """A connection to a running Ray cluster. Leaving it ends its workers.

    It never starts a cluster. A connection that the program has made itself is used, and kept.
    """

    is_remote = True

    def __init__(self, address: str) -> None:
        super().__init__()
        refuse_in_worker()
        self._on_gpus: list[_RemoteWorker] = []
        self._kind: str | None = None
        _require_listener(address)
        ray = _ray()
        if ray.is_initialized():
            joined = ray.get_runtime_context().gcs_address
            if address not in ("auto", joined):
                raise BenchError(f"Ray is already connected to {joined}; pass that, or 'auto'")
            return
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            cause = " ".join(str(error.__cause__ or error).split())[:400]
            raise BenchError(
                f"cannot join the Ray cluster at {address} from here: {cause}"
            ) from None
        self.callback(ray.shutdown)

    def cpu_count(self) -> int:
        """How many builders run by default: one for each core of the cluster."""
        return self._total("CPU")

    def reserve_gpus(self, name: str | None) -> Gpu:
        """Take the free GPUs of one kind for `runners`, and describe that kind.

        `name` is a part of its name, and is needed if the cluster has several.
        """
        workers = self._on_gpus = [_RemoteWorker(self._suits) for _ in range(self._total("GPU"))]
        for worker in workers:
            self.callback(worker.stop)
        deadline = time.monotonic() + START_S
        while waiting := [it for it in workers if not it.is_ready() and not it.is_retired]:
            if any(it.gpu and _is_named(it.gpu, name) for it in workers):
                deadline = min(deadline, time.monotonic() + _STRAGGLERS_S)
            if time.monotonic() > deadline:
                break
            _RemoteWorker.wait(waiting)
        if not (found := [it.gpu for it in workers if it.gpu]):
            raise NoWorkerError(f"the cluster has had no free GPU for {START_S:g} s")
        chosen = choose_kind(found, name)
        self._kind = kind_of(chosen)
        for worker in (it for it in workers if it.gpu and kind_of(it.gpu) != self._kind):
            worker.is_retired = True
            worker.stop()
        return chosen

    def builders(self, service: bytes, count: int) -> Pool:
        """That many workers, each for one core."""
        workers = [_RemoteWorker() for _ in range(min(count, self.cpu_count()))]
        return self._pool(workers, service, "CPU", lasting=False)

    def runners(self, service: bytes) -> Pool:
        """A worker for each reserved GPU."""
        return self._pool(self._on_gpus, service, f"GPU ({self._kind})", lasting=True)

    def _pool(
        self, workers: list[_RemoteWorker], service: bytes, needs: str, *, lasting: bool
    ) -> Pool:
        for worker in workers:
            worker.service = service
        pool = Pool(workers, needs, lasting=lasting)
        self.callback(pool.stop)
        return pool

    def _suits(self, gpu: Gpu) -> bool:
        """Two nodes on one machine may offer the same GPU, which must not measure twice at once."""
        is_taken = any(it.gpu and it.gpu.uuid == gpu.uuid for it in self._on_gpus)
        return not is_taken and self._kind in (None, kind_of(gpu))

    def _total(self, resource: str) -> int:
        count = int(_ray().cluster_resources().get(resource, 0))
        if not count:
            raise BenchError(f"no node of the cluster offers a {resource}")
        return count


def kind_of(gpu: Gpu) -> str:
    """The name of a kind of GPU. Only within one are times compared."""
    return f"{gpu.name}, {gpu.sm_count} SMs"


def choose_kind(gpus: Sequence[Gpu], name: str | None) -> Gpu:
    """A GPU of the one kind whose name contains `name`; a `BenchError` lists the kinds if not."""
    named = {kind_of(it): it for it in gpus if _is_named(it, name)}
    if len(named) == 1:
        return next(iter(named.values()))
    counts = collections.Counter(map(kind_of, gpus))
    kinds = "; ".join(f"{count} x {kind}" for kind, count in sorted(counts.items()))
    raise BenchError(
        f"times are compared on one kind of GPU, so pass gpu= with a part of its name"
        f"{f' other than {name!r}' if name else ''}; the cluster has {kinds}"
    )


def _is_named(gpu: Gpu, name: str | None) -> bool:
    return (name or "").casefold() in kind_of(gpu).casefold()


def _require_listener(address: str) -> None:
    """Refuse an address at once for which Ray would start a cluster, or would try for minutes."""
    if address == "auto":
        return
    host, _, port = str(address).rpartition(":")
    if not isinstance(address, str) or not host or "/" in host or not port.isdecimal():
        raise BenchError(f"cluster is a Ray head's HOST:PORT, or 'auto'; got {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except (OSError, OverflowError) as error:
        raise BenchError(f"no Ray cluster answers at {address}: {error}") from None
