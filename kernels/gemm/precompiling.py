"""Building ahead what `linear` needs for a model's layers."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from tirx_prof.kernels.builds import is_cached
from tirx_prof.kernels.gemm.config import Config, Form
from tirx_prof.kernels.gemm.menu import menu_for
from tirx_prof.kernels.gemm.padding import is_transposed
from tirx_prof.kernels.gemm.tiled_gemm import build_kernel, make_kernel
from tirx_prof.kernels.operands import DTYPES, OperandError
from tirx_prof.support.errors import CompileError
from tirx_prof.workers.hosts import Machine
from tirx_prof.workers.packing import pack
from tirx_prof.workers.pool import answers
from tirx_prof.workers.process import WorkerLost

_Layers = torch.nn.Module | Iterable[tuple[int, int]]
_BUILD_LIMIT_S = 600.0


def precompile(
    layers: _Layers,
    *,
    dtype: torch.dtype | None = None,
    activation: str | None = None,
    backward: bool = False,
    jobs: int | None = None,
    progress: bool = True,
) -> list[Config]:
    """Cache the builds that `linear` needs for these layers, at any number of rows.

    Args:
        layers: A module, for each `torch.nn.Linear` in it; or the `(N, K)` of layers without bias.
        dtype: The type of the calls; by default each weight's, or bfloat16 for shapes.
        activation: The one that the calls pass to `linear`.
        backward: Also build for gradients.
        jobs: How many build at once; by default one for each core.
        progress: Print each finished build to stderr.

    Returns:
        All their configs.

    Raises:
        Error: A layer is not supported, or a build failed.
    """
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise OperandError(f"jobs must be a positive integer, not {jobs!r}")
    configs = configs_for(layers, dtype, activation, backward)
    missing = [config for config in configs if not is_cached(make_kernel, config)]
    if progress:
        print(f"GEMM builds: {len(configs)}, to compile: {len(missing)}", file=sys.stderr)
    for done, config in enumerate(_build_all(missing, jobs), 1):
        if progress:
            print(
                f"[{done}/{len(missing)}] {config.tile_m}x{config.tile_n}",
                file=sys.stderr,
                flush=True,
            )
    for config in configs:
        build_kernel(config)  # a hit, or else it warns that the cache is of no use
    return configs


def configs_for(
    layers: _Layers, dtype: torch.dtype | None, activation: str | None, backward: bool
) -> list[Config]:
    """All configs that `linear` can choose for the layers, each once."""
    configs: list[Config] = []
    for weight, has_bias in _weights(layers):
        name = str(dtype or weight.dtype).removeprefix("torch.")
        if name not in DTYPES:
            raise OperandError(f"pass dtype=torch.bfloat16 or torch.float16; got {name}")
        flipped = is_transposed(weight)
        plain = Form(False, flipped, "columns" if has_bias else None)
        forms = [replace(plain, activation=activation)]
        if backward:  # the unfused call, and the gradients of x and of the weight
            forms += [plain, Form(False, not flipped), Form(True, True)]
        configs += [config for form in forms for config in menu_for(name, form)]
    if not configs:
        raise OperandError("there is no torch.nn.Linear and no shape to precompile for")
    return list(dict.fromkeys(configs))


def _weights(layers: _Layers) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each layer's weight, and whether it has a bias."""
    if isinstance(layers, torch.nn.Module):
        found = (it for it in layers.modules() if isinstance(it, torch.nn.Linear))
        yield from ((it.weight, it.bias is not None) for it in found)
        return
    for shape in layers if isinstance(layers, Iterable) else [layers]:
        match shape:
            case (int(n), int(k)) if n > 0 and k > 0:
                yield torch.empty(n, k, dtype=torch.bfloat16, device="meta"), False
            case _:
                raise OperandError(f"layers is a module, or a list of (N, K); got {shape!r}")


class _Builder:
    """The service of a worker process, whose builds reach others through the disk cache."""

    def start(self) -> None:
        """Unpacking this class has imported all that it needs."""

    def build(self, config: Config) -> None:
        build_kernel(config)


def _build_all(configs: list[Config], jobs: int | None) -> Iterator[Config]:
    """Each config, once a worker has built it."""
    with Machine() as machine:
        count = min(jobs or machine.cpu_count(), len(configs))
        pool = machine.builders(pack(_Builder(), "the GEMM's builder"), count)
        for config in configs:
            pool.submit(config, _BUILD_LIMIT_S, "build", config)
        for _, config, answer in answers([pool]):
            if isinstance(answer, WorkerLost):
                raise CompileError(f"{config} did not build: {answer.detail}")
            yield config
