import contextlib
import gc
import inspect
import os
from pathlib import Path

import pytest

from tests.support.gpu_lock import holding_gpu
from tirx_prof.support.gpu import find_gpu

_MOST_WORKERS = 8
# Other workers keep their CUDA contexts while they wait for the lock, and NVML counts those.
_IDLE_WORKERS = pytest.mark.filterwarnings("ignore:.*other process:tirx_prof.DataWarning")


def _folder_of_all_workers(config):
    """Under xdist, the folder above each worker's own temporary one; otherwise None."""
    return Path(config.option.basetemp).parent if hasattr(config, "workerinput") else None


def pytest_xdist_auto_num_workers(config):
    """For a single file, workers would take longer to start than they save."""
    if len(config.args) == 1 and ".py" in config.args[0]:
        return 0
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def pytest_sessionstart():
    """xdist's frames have no module, which slows TVM's parser as codegen/ir/apache.py tells."""
    for it in inspect.stack(0):
        if inspect.getmodule(it.frame) is None:
            inspect.modulesbyfile[it.filename] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    gpu = find_gpu()
    for item in items:
        smoke = item.get_closest_marker("smoke")
        if smoke and any(item.callspec.params[n] != value for n, value in smoke.kwargs.items()):
            item.own_markers.remove(smoke)
        if item.get_closest_marker("gpu") and (gpu is None or gpu.capability != 90):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
        if item.get_closest_marker("alone") and _folder_of_all_workers(config):
            item.add_marker(_IDLE_WORKERS)
    # Last, so that they do not hold up the tests that can run side by side.
    items.sort(key=lambda item: item.get_closest_marker("alone") is not None)
    gc.freeze()  # or each full collection walks through all of torch and TVM


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports what is still frozen at exit as leaked


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Holds the GPU's lock around a test and its fixtures."""
    folder = _folder_of_all_workers(item.config)
    if folder is None or find_gpu() is None:
        return (yield)
    with holding_gpu(folder, alone=item.get_closest_marker("alone") is not None):
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(pytestconfig, tmp_path_factory):
    """Workers and runs share one cache of builds. `--cache-clear` empties it."""
    if hasattr(pytestconfig, "cache"):
        folder = pytestconfig.cache.mkdir("builds")
    else:
        folder = (_folder_of_all_workers(pytestconfig) or tmp_path_factory.getbasetemp()) / "builds"
    with pytest.MonkeyPatch.context() as patch:
        if "TIRX_PROF_CACHE" not in os.environ:
            patch.setenv("TIRX_PROF_CACHE", str(folder))
        patch.delenv("TIRX_BENCH_IMPLS", raising=False)
        patch.delenv("TIRX_BENCH_JSON", raising=False)
        yield


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.compiler, id="emulator"),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Where to put a kernel's tensors. With "cpu", our kernels run in tests/emulator."""
    from tests.emulator import emulating

    with emulating() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def short_menu(device, monkeypatch):
    """In the emulator, `linear` has one tiling to choose from, which spares most builds."""
    if device == "cpu":
        from tirx_prof.kernels.gemm import Config, menu

        monkeypatch.setattr(menu, "_TILINGS", [Config(tile_m=64, tile_n=48)])
