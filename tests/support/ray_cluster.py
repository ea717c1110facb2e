"""A real Ray cluster of two nodes on 127.0.0.1, which talks to no other address.

Run as a program, it prints its address, kills its second node at the line "kill", and ends with its
input. `running` starts that program.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from unittest import mock

from tests.support.commands import ROOT, environment

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # no look-up of the route to a public address
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "0",
}
_TOKEN = secrets.token_hex(16)  # or Ray would keep one in the home folder


class Nodes:
    def __init__(self, process):
        self._process = process
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    def kill_second(self):
        print("kill", file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "killed\n"


@contextlib.contextmanager
def running(cpus=1, gpus=0):
    """Each node offers that many CPUs and GPUs."""
    with (
        tempfile.TemporaryDirectory(prefix="ray") as folder,  # short, as it holds sockets
        mock.patch.dict(os.environ, RAY_AUTH_TOKEN=_TOKEN),
    ):
        command = [sys.executable, "-m", __name__, str(cpus), str(gpus)]
        variables = environment(**_PRIVATE, RAY_TMPDIR=folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:
            yield Nodes(process)


def _serve(cpus, gpus):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, the head's API server would query the cloud
    # metadata addresses, and report to Ray's makers that statistics are off. Nothing here needs it.
    assert Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    node = {"num_cpus": cpus, "num_gpus": gpus, "node_ip_address": "127.0.0.1"}
    node |= {"resources": {"TPU": 0}, "include_log_monitor": False}  # a TPU is described there too
    head = node | {"include_dashboard": False, "no_monitor": True}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    os.environ["SECOND_NODE"] = "1"
    second = cluster.add_node(**node)
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
        print("killed", flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
