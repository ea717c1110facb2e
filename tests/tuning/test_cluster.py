"""Searches and sweeps on a real Ray cluster."""

import functools
import inspect
import linecache
import os
import runpy
import socket
import threading
import time

import pytest
import torch

import tirx_prof as tp
from bench.workloads import gemm as gemm_workload
from tests.support import ray_cluster
from tests.tuning import subjects
from tirx_prof.bench import Workload, sweep
from tirx_prof.kernels import gemm
from tirx_prof.support.gpu import Gpu, require_gpu
from tirx_prof.tuning import screen
from tirx_prof.tuning.services import build_config
from tirx_prof.workers.cluster import choose_kind
from tirx_prof.workers.packing import pack, unpack


@pytest.mark.compiler
def test_a_node_that_dies_loses_no_config(tmp_path):
    def make(cycles):
        """The second node builds one config, and then stalls. The first waits for that."""
        node = "second" if "SECOND_NODE" in os.environ else "first"
        (tmp_path / f"{node}-{cycles}").touch()
        while (len(list(tmp_path.glob("second-*"))) < 2) == (node == "first"):
            time.sleep(0.05)
        return subjects.double("kills the compiler" if cycles == 4 else "", cycles)

    def kill(nodes):
        while len(list(tmp_path.glob("second-*"))) < 2:
            time.sleep(0.05)
        nodes.kill_second()

    with ray_cluster.running() as nodes:
        threading.Thread(target=kill, args=(nodes,), daemon=True).start()
        trials = screen(make, range(5), "sm_90a", cluster=nodes.address, build_timeout_s=120)
        with pytest.raises(tp.BenchError, match="no node of the cluster offers a GPU"):
            tp.autotune(make, [1], print, check=None, cluster=nodes.address)
    assert [it.status for it in trials] == ["built"] * 4 + ["failed"]
    assert "Segmentation fault" in trials[4].detail
    assert trials[0].code == build_config(lambda _: subjects.double(), 0, "sm_90a")[1]
    first, second = ({it.name[-1] for it in tmp_path.glob(f"{n}-*")} for n in ("first", "second"))
    assert (len(second), len(first & second)) == (2, 1)  # only the unfinished one was built again


def test_a_bad_address_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        silent = f"127.0.0.1:{unused.getsockname()[1]}"
        for address, message in (("local", "HOST:PORT"), (6379, "HOST:PORT"), (silent, "answers")):
            with pytest.raises(tp.BenchError, match=message):
                screen(subjects.double, [""], "sm_90a", cluster=address)
    with pytest.raises(tp.BenchError, match="a cluster's GPUs"):
        sweep([], gpu="H100")


def test_one_kind_of_gpu_is_chosen_or_asked_for():
    kinds = [("NVIDIA H100 80GB HBM3", 132), ("NVIDIA H100 PCIe", 114), *[("NVIDIA H200", 132)] * 2]
    gpus = [Gpu(0, name, 90, sm_count, 0, 0) for name, sm_count in kinds]
    assert choose_kind(gpus[2:], None) == choose_kind(gpus, "h200") == gpus[2]
    assert choose_kind(gpus, "114 SMs") == gpus[1]
    for name in (None, "H100", "B200"):
        with pytest.raises(tp.BenchError, match="PCIe, 114 SMs; 2 x NVIDIA H200"):
            choose_kind(gpus, name)


def test_a_script_travels_with_its_source(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("def make():\n    return 1\n")
    packed = pack(runpy.run_path(str(script))["make"], "make")
    script.unlink()
    linecache.cache.pop(str(script))
    assert inspect.getsource(unpack(packed)) == "def make():\n    return 1\n"


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.filterwarnings("ignore::tirx_prof.DataWarning")
def test_a_search_outlives_a_hang_and_finds_the_fastest(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRX_PROF_CACHE", str(tmp_path))
    right = [{"cycles": cycles} for cycles in (200_000, 100_000, 102_000)]
    space = [*right, {"fault": "wrong"}, {"fault": "hangs"}]
    with ray_cluster.running(cpus=3, gpus=1) as nodes:  # both offer the one GPU
        arguments = {"check": subjects.CHECK, "timeout_s": 6, "cluster": nodes.address}
        tuned = tp.autotune(subjects.double, space, subjects.inputs, **arguments)
    print(tuned)
    assert [it.status for it in tuned.results.trials.values()] == [*["timed"] * 3, "wrong", "hung"]
    assert (tuned.config, len(tuned.results.final_us)) == (right[1], 2)
    assert tuned.results.card.startswith(require_gpu().name)
    (a, b), _ = subjects.inputs()
    tuned.kernel(a, b)
    assert torch.equal(b, 2 * a)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.filterwarnings("ignore::tirx_prof.DataWarning")
def test_a_sweep_builds_on_cpus_and_outlives_a_crash():
    problem = gemm.Problem(256, 256, 256)
    config = gemm.choose_config(problem)

    def ours(case):
        assert gemm.build_kernel(config)._tag is None  # it has come from another process
        gemm.gemm(case[0], case[1], out=case[2], config=config)

    good = gemm_workload.workload(problem, {"tirx": ours}, gemm_workload.references(problem))
    good = Workload(**vars(good) | {"build": functools.partial(gemm.build_kernel, config)})
    crash = Workload("crash", {"tirx": lambda _: os.abort()}, subjects.inputs)
    with ray_cluster.running(gpus=1) as nodes:
        report = sweep([good, crash], cluster=nodes.address, rounds=2)
    print(report)
    assert report.failures == {"crash": "crashed: its process ended (Aborted)"}
    assert ([it.name for it in report.entries], report.complete) == ([good.name], True)
