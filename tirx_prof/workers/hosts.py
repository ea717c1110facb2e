"""Where workers run: on this machine, or on the cluster at an address."""

import contextlib
import os

from tirx_prof.support.errors import BenchError
from tirx_prof.support.gpu import Gpu, require_torch_gpu
from tirx_prof.workers.cluster import Cluster
from tirx_prof.workers.pool import Pool
from tirx_prof.workers.process import Process

_MOST_JOBS = 16  # by default; each takes up to 1 GB, and one GPU cannot keep up with more


class Machine(contextlib.ExitStack):
    """This machine, with the interface of a `Cluster`. Leaving it ends its workers."""

    is_remote = False

    def cpu_count(self) -> int:
        """How many builders run by default."""
        return min(len(os.sched_getaffinity(0)), _MOST_JOBS)

    def reserve_gpus(self, name: str | None) -> Gpu:
        """The GPU on which `runners` will work."""
        if name is not None:
            raise BenchError("gpu chooses among a cluster's GPUs; here, use torch.cuda.set_device")
        return require_torch_gpu()

    def builders(self, service: bytes, count: int) -> Pool:
        """That many workers, each for one core."""
        pool = Pool([Process(service) for _ in range(count)], "CPU", lasting=False)
        self.callback(pool.stop)
        return pool

    def runners(self, service: bytes) -> Pool:
        """The worker that has the GPU."""
        pool = Pool([Process(service)], "GPU", lasting=True)
        self.callback(pool.stop)
        return pool


Host = Machine | Cluster


def host_at(address: str | None) -> Host:
    """The Ray cluster at an address, or this machine if there is none."""
    return Machine() if address is None else Cluster(address)
