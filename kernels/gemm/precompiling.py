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
from tirx_prof.kernels.operands import DTYPES, OperandError, name_of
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
    out_dtype: torch.dtype | None = None,
    backward: bool = False,
    jobs: int | None = None,
    progress: bool = True,
) -> list[Config]:
    """Cache the builds that `linear` needs for these layers, at any number of rows.

    Args:
        layers: A module, for each `torch.nn.Linear` in it; or the `(N, K)` of layers without bias.
        dtype: The type of the calls; by default each weight's, or bfloat16 for shapes. A float32
            bias is taken to stay float32, as it does under autocast.
        activation, out_dtype: Those that the calls pass to `linear`.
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
    configs = configs_for(layers, dtype, activation, backward, out_dtype)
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
    layers: _Layers,
    dtype: torch.dtype | None,
    activation: str | None,
    backward: bool,
    out_dtype: torch.dtype | None = None,
) -> list[Config]:
    """All configs that `linear` can choose for the layers, each once."""
    configs: list[Config] = []
    for weight, bias in _weights(layers):
        name = name_of(dtype or weight.dtype)
        if name not in DTYPES:
            raise OperandError(f"pass dtype=torch.bfloat16 or torch.float16; got {name}")
        flipped = is_transposed(weight)
        if out_dtype not in (None, DTYPES[name], torch.float32):
            raise OperandError(f"out_dtype must be {DTYPES[name]} or torch.float32")
        is_wide = out_dtype == torch.float32
        plain = Form(False, flipped, out_dtype="float32" if is_wide else Form.out_dtype)
        if bias is not None:
            own = "float32" if bias.dtype == torch.float32 else name
            is_as_result = own == ("float32" if is_wide else name)
            plain = replace(plain, bias="columns", bias_dtype=None if is_as_result else own)
        forms = [replace(plain, activation=activation)]
        if backward:  # the unfused call, and the gradients of x and of the weight
            forms += [plain, Form(False, not flipped), Form(True, True)]
        configs += [config for form in forms for config in menu_for(name, form)]
    if not configs:
        raise OperandError("there is no torch.nn.Linear and no shape to precompile for")
    return list(dict.fromkeys(configs))


def _weights(layers: _Layers) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """Each layer's weight, and its bias if it has one."""
    if isinstance(layers, torch.nn.Module):
        found = (it for it in layers.modules() if isinstance(it, torch.nn.Linear))
        yield from ((it.weight, it.bias) for it in found)
        return
    for shape in layers if isinstance(layers, Iterable) else [layers]:
        match shape:
            case (int(n), int(k)) if n > 0 and k > 0:
                yield torch.empty(n, k, dtype=torch.bfloat16, device="meta"), None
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
