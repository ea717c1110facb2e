"""What the workers of a search do: several build, and one has each GPU."""

import dataclasses
import hashlib
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tirx_prof.codegen.arch import limits
from tirx_prof.codegen.artifact import Artifact
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.codegen.tvm_settings import TvmSettings
from tirx_prof.kernels import scratch
from tirx_prof.probes.build import build
from tirx_prof.support.errors import DataWarning, SharedMemoryError
from tirx_prof.timing.benchmark import Benchmark
from tirx_prof.timing.check import Check, WrongOutputError
from tirx_prof.timing.inputs import InputFactory, make_case
from tirx_prof.timing.monitor import gpu_warnings
from tirx_prof.timing.protocol import Protocol
from tirx_prof.tuning import store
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
    settings: TvmSettings  # the caller's, as a node has an environment of its own

    def start(self) -> None:
        """Do nothing; a builder needs no preparation."""

    def build(self, trial: Trial, config: Any, to_run: bool) -> tuple[Trial, bytes | None]:
        """Compile a config; returns its trial, and the pickled build if it may and is `to_run`."""
        trial, built = self._judge(trial, config)
        return trial, pickle.dumps(built) if to_run and built else None

    def _judge(self, trial: Trial, config: Any) -> tuple[Trial, Artifact | None]:
        try:
            with self.settings.pinned():
                built, code = build_config(self.make_kernel, config, self.arch)
        except Exception as error:  # the author's own, for a config that makes no sense
            too_large = isinstance(error, SharedMemoryError)
            return Failure.of("does not fit" if too_large else "failed", error).ending(trial), None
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
                return Failure("does not fit", why).ending(trial), None
            if kernel.spill_store_bytes and not self.allow_spills:
                spilled = f"{kernel.spill_store_bytes} bytes a thread"
                return Failure("spills", spilled).ending(trial), None
        return trial, built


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
    """The service of a worker that has a GPU: it checks and times builds."""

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

    def describe_case(self) -> str:
        """The types, shapes and strides of a case."""
        return store.describe_case(make_case(self.input_factory)[0])

    def time(
        self, builds: Mapping[str, tuple[Any, bytes]], rounds: int | None, idle: int
    ) -> Timing | Failure:
        """Time pickled builds side by side. `idle` processes of the search may hold contexts."""
        protocol, load = dataclasses.replace(self.protocol, rounds=rounds), self.protocol.load
        funcs = {name: self._bound(*build) for name, build in builds.items()}
        try:
            result = Benchmark(funcs, self.input_factory, check=self.check).run(protocol)
        except Exception as error:
            torch.cuda.synchronize()  # raises if a kernel has crashed
            if isinstance(error, WrongOutputError):
                return Failure("wrong", error.detail)
            return Failure.of("failed", error)
        gpu = result["gpu"] | {"processes": result["gpu"]["processes"] - idle}
        notes = [
            note for note in result["warnings"] if note not in gpu_warnings(result["gpu"], load)
        ]
        return Timing(result["impls"], warnings=(*notes, *gpu_warnings(gpu, load)))

    def _bound(self, config: Any, pickled: bytes) -> Callable[[Any], Any]:
        built = pickle.loads(pickled)
        return lambda case: self.call(built, config, case)
