"""GEMM on Hopper: `gemm` is `a @ b.T`, `matmul` is `a @ b`, and `grouped_gemm` serves experts."""

from tirx_prof.kernels.gemm.api import gemm, grouped_gemm, matmul, prepare
from tirx_prof.kernels.gemm.config import (
    CONSUMERS,
    H100_SM_COUNT,
    THREADS,
    TILE_K,
    TILE_M,
    Config,
    Form,
    Problem,
)
from tirx_prof.kernels.gemm.layer import linear
from tirx_prof.kernels.gemm.model import candidates, choose_config, estimate_us
from tirx_prof.kernels.gemm.precompiling import precompile
from tirx_prof.kernels.gemm.tiled_gemm import build_kernel, make_kernel
from tirx_prof.kernels.operands import ARCH, OperandError

__all__ = [
    "ARCH",
    "CONSUMERS",
    "H100_SM_COUNT",
    "THREADS",
    "TILE_K",
    "TILE_M",
    "Config",
    "Form",
    "OperandError",
    "Problem",
    "build_kernel",
    "candidates",
    "choose_config",
    "estimate_us",
    "gemm",
    "grouped_gemm",
    "linear",
    "make_kernel",
    "matmul",
    "precompile",
    "prepare",
]
