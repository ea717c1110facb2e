"""What the workers of a search do: several build, and one has the GPU."""

import dataclasses
import hashlib
import importlib
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

from tirx_prof.codegen import ir
from tirx_prof.codegen.arch import limits
from tirx_prof.codegen.artifact import Artifact
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.kernels import scratch
from tirx_prof.probes.build import build
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import DataWarning, SharedMemoryError
from tirx_prof.timing.benchmark import Benchmark
from tirx_prof.timing.check import Check, WrongOutputError
from tirx_prof.timing.inputs import InputFactory, make_case
from tirx_prof.timing.monitor import gpu_warnings
from tirx_prof.timing.protocol import Protocol
from tirx_prof.tuning.results import Failure, Trial
from tirx_prof.tuning.space import kernel_for

Call = Callable[[Artifact, Any, Any], Any]
_MOST_THREADS = 1024


def build_config(make_kernel: Callable[..., Any], config: Any, arch: str) -> tuple[Artifact, str]:
    """The build, and a digest of its PTX and of its TIRx, which holds the host's part."""
    kernel = kernel_for(make_kernel, config)
    built = build(kernel, arch)
    return built, hashlib.sha256((built.ptx + kernel.script()).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Builder:
    """The service of a build worker: it compiles a config, and rejects one that cannot run well."""

    make_kernel: Callable[..., Any]
    arch: str
    allow_spills: bool

    def start(self) -> None:
        """Do nothing; a builder needs no preparation."""

    def build(self, trial: Trial, config: Any, target: Path | None) -> Trial:
        """Compile a config and return its trial. A build that may run is written to `target`."""
        try:
            built, code = build_config(self.make_kernel, config, self.arch)
        except Exception as error:  # the author's own, for a config that makes no sense
            too_large = isinstance(error, SharedMemoryError)
            return Failure.of("does not fit" if too_large else "failed", error).ending(trial)
        kernels = list(built.resources.values())
        trial = dataclasses.replace(
            trial,
            status="built",
            registers=max(kernel.registers for kernel in kernels),
            shared_bytes=max(kernel.shared_bytes for kernel in kernels),
            code=code,
        )
        for kernel in kernels:
            if why := _misfit(kernel):
                return Failure("does not fit", why).ending(trial)
            if kernel.spill_store_bytes and not self.allow_spills:
                return Failure("spills", f"{kernel.spill_store_bytes} bytes a thread").ending(trial)
        if target is not None:
            built.executable.export_library(str(target))
            rest = dataclasses.replace(built, executable=None, _tag=None)
            target.with_suffix(".rest").write_bytes(pickle.dumps((tvm_packages.loaded(), rest)))
        return trial


def _misfit(kernel: KernelResources) -> str | None:
    sm = limits(kernel.arch)
    if sm and kernel.shared_bytes > (most := sm.shared_bytes_per_block(1)):
        return f"{kernel.shared_bytes} bytes of shared memory, of {most}"
    if kernel.threads and (kernel.threads > _MOST_THREADS or kernel.blocks_per_sm == 0):
        return f"{kernel.threads} threads of {kernel.registers} registers"
    return None


@dataclass(frozen=True)
class Timing:
    """The runner's answer: microseconds by config, and what is doubtful about them."""

    times_us: dict[str, float]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Runner:
    """The service of the worker that has the GPU: it checks and times builds."""

    gpu_index: int
    input_factory: InputFactory
    call: Call
    check: Check | None
    protocol: Protocol

    def start(self) -> None:
        """Load CUDA and try the inputs, so that what would fail for all configs fails now."""
        warnings.simplefilter("ignore", DataWarning)  # results hold them
        scratch.register_hooks()  # this process loads builds, and may never import their source
        torch.cuda.set_device(self.gpu_index)
        case, _ = make_case(self.input_factory)
        if self.check:
            self.check.expected(case)
        trivial = Benchmark({"ones": lambda _: torch.ones(1, device="cuda")})
        trivial.run(dataclasses.replace(self.protocol, repeat=1))

    def time(
        self, builds: Mapping[str, tuple[Any, Path]], rounds: int | None, builders: int = 0
    ) -> Timing | Failure:
        """Time builds side by side. `builders` processes of the search may also hold contexts."""
        protocol, load = dataclasses.replace(self.protocol, rounds=rounds), self.protocol.load
        funcs = {name: self._bound(*build) for name, build in builds.items()}
        try:
            result = Benchmark(funcs, self.input_factory, check=self.check).run(protocol)
        except Exception as error:
            torch.cuda.synchronize()  # raises if a kernel has crashed
            if isinstance(error, WrongOutputError):
                return Failure("wrong", error.detail)
            return Failure.of("failed", error)
        gpu = result["gpu"] | {"processes": result["gpu"]["processes"] - 1 - builders}
        notes = [
            note for note in result["warnings"] if note not in gpu_warnings(result["gpu"], load)
        ]
        return Timing(result["impls"], warnings=(*notes, *gpu_warnings(gpu, load)))

    def _bound(self, config: Any, library: Path) -> Callable[[Any], Any]:
        package, rest = pickle.loads(library.with_suffix(".rest").read_bytes())
        importlib.import_module(package.module)  # the one that built it
        ir.load_cuda_runtime()
        built = dataclasses.replace(rest, executable=tvm_ffi.load_module(str(library)))
        return lambda case: self.call(built, config, case)
