"""The GPU and the software that a result was measured with."""

import contextlib
import functools
import importlib.metadata
import platform
from typing import Any

import torch

from tirx_prof import __version__
from tirx_prof.support.gpu import driver_version, require_gpu
from tirx_prof.timing.runner import bench

_PACKAGES = (
    "apache-tvm",
    "apache-tvm-tirx",
    "torch",
    "triton",
    "nvidia-cublas",
    "nvidia-cudnn-cu13",
    "flashinfer-python",
)
_GEMM_SIZE = 8192
_COPY_BYTES = 1 << 29


def describe_environment() -> dict[str, Any]:
    """The GPU, the driver and the libraries' versions, for a report."""
    gpu = require_gpu()
    versions = {"tirx-prof": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "card": gpu.name,
        "sm_count": gpu.sm_count,
        "l2_bytes": gpu.l2_bytes,
        "driver": _driver_release(),
        "cuda": driver_version(),
        "versions": versions,
    }


@functools.cache
def measure_ceilings() -> dict[str, float]:
    """The TFLOP/s of a large bf16 GEMM and the GB/s of a large copy, by torch, in bursts."""
    shape = (_GEMM_SIZE, _GEMM_SIZE)
    a, b, c = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    source, target = (torch.randn(_COPY_BYTES // 4, device="cuda") for _ in range(2))
    calls = {"gemm": lambda: torch.mm(a, b.T, out=c), "copy": lambda: target.copy_(source)}
    times_us = bench(calls, timer="event", cache="warm", rounds=4, impls="all")["impls"]
    return {
        "tflop_per_s": 2 * _GEMM_SIZE**3 / times_us["gemm"] / 1e6,
        "gb_per_s": 2 * _COPY_BYTES / times_us["copy"] / 1e3,
    }


def _driver_release() -> str | None:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        release = str(nvml.nvmlSystemGetDriverVersion())
        nvml.nvmlShutdown()
    except nvml.NVMLError:
        return None
    return release
