"""`build` and `profile`: a marked kernel without its probes, and with them."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tirx_prof.capture import Capture
from tirx_prof.codegen import tvm_compat
from tirx_prof.codegen.arch import Gpu, require_gpu
from tirx_prof.codegen.artifact import Artifact, build_artifact
from tirx_prof.codegen.dumps import Dumps
from tirx_prof.codegen.errors import CompileWarning, Error
from tirx_prof.codegen.files import StrPath
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.codegen.tvm_compat import IRModule, PrimFunc
from tirx_prof.cupti.activity import ActivityTrace
from tirx_prof.cupti.counters import count
from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.metrics import Metrics, check_metrics
from tirx_prof.cupti.presets import DEFAULT_PRESET
from tirx_prof.cupti.sampling import sample
from tirx_prof.errors import MarkerError
from tirx_prof.probes.collector import Collector
from tirx_prof.probes.early_reads import count_early_reads
from tirx_prof.probes.lowering import KernelPlan, check_placement, instrument
from tirx_prof.probes.markers import erase_markers
from tirx_prof.probes.regions import tag_with_regions
from tirx_prof.probes.sizing import check_blocks
from tirx_prof.timing.runner import bench
from tirx_prof.trace.clock import EARLIER_TICK_NS, HOPPER_TICK_NS, Timer
from tirx_prof.trace.managed import decode_managed
from tirx_prof.trace.model import Disturbance, Footprint, Slowdown, Trace

MODES = ("trace", "summary")
_DLPACK_CUDA = 2


def build(
    kernel: PrimFunc | IRModule,
    arch: str | None = None,
    *,
    dump_ptx: StrPath | None = None,
    dump_source: StrPath | None = None,
    dump_sass: StrPath | None = None,
    flags: Sequence[str] = (),
    ptxas_flags: Sequence[str] = (),
    lineinfo: bool = False,
) -> Artifact:
    """Build a kernel with its markers erased. `arch` is the GPU's, or sm_90a if there is none.

    With `lineinfo`, the cubin points tools such as Nsight Compute at the Python source.
    """
    module = tvm_compat.as_module(kernel)
    return build_artifact(
        erase_markers(module),
        arch,
        dumps=Dumps(source=dump_source, ptx=dump_ptx, sass=dump_sass),
        flags=flags,
        ptxas_flags=ptxas_flags,
        lineinfo=lineinfo,
        tag=lambda: tag_with_regions(module),
    )


def profile(
    kernel: PrimFunc | IRModule,
    mode: str = "trace",
    auto: bool = False,
    arch: str | None = None,
    *,
    flags: Sequence[str] = (),
    ptxas_flags: Sequence[str] = (),
) -> "Profiled":
    """Build a kernel with probes at its markers. Calling the result gives a `Capture`.

    "trace" records each marker; "summary" keeps only each region's total and count.
    """
    if mode not in MODES:
        raise MarkerError(f"mode is {' or '.join(map(repr, MODES))}, not {mode!r}")
    if auto:
        raise MarkerError("this release has no automatic regions; mark them with CudaProfiler")
    return Profiled(tvm_compat.as_module(kernel), mode, arch, flags, ptxas_flags)


class Profiled:
    """A kernel with probes: `artifact` is that build, and `plain` the one without."""

    def __init__(
        self,
        module: IRModule,
        mode: str,
        arch: str | None,
        flags: Sequence[str],
        ptxas_flags: Sequence[str],
    ) -> None:
        check_placement(module)
        self.mode = mode
        self.plain = build(module, arch, flags=flags, ptxas_flags=ptxas_flags)
        self._instrumented = instrument(module, mode, self.plain.resources)
        self.regions = list(self._instrumented.regions)
        self.artifact = build_artifact(
            self._instrumented.module, self.plain.arch, flags=flags, ptxas_flags=ptxas_flags
        )
        self.disturbance = {plan.name: self._compare(plan) for plan in self._instrumented.kernels}
        if count_early_reads(self.artifact.ptx):
            warnings.warn(
                "a marker directly follows a block or named barrier (bar.sync), and may read the "
                "clock before the wait. That wait then appears after the marker: in the gap or "
                "region that follows, not in a region that ends there",
                CompileWarning,
                stacklevel=3,
            )
        self._function: str | None = None
        self._expected_records = 0

    def __getitem__(self, name: str) -> "Profiled":
        """One function of a module that has several."""
        if name not in self.artifact.functions:
            raise Error(
                f"there is no function {name!r}; there are: {', '.join(self.artifact.functions)}"
            )
        chosen = copy.copy(self)
        chosen._function = name
        return chosen

    def __call__(
        self,
        *arguments: Any,
        blocks: Iterable[int] | None = None,
        max_records: int | None = None,
        slowdown: bool = False,
        counters: Metrics | bool = False,
        stalls: bool = False,
    ) -> Capture:
        """Run the kernel once, with the kernel's own arguments.

        `blocks` are the linear indices of the blocks to record, and `max_records` caps each lane.
        `slowdown=True` also times both builds, which runs the kernel many more times. So do
        `counters`, which are metrics or presets, and `stalls=True`, on the build without probes.
        """
        gpu = _gpu_of(arguments)
        metrics = DEFAULT_PRESET if counters is True else counters or None
        if metrics is not None:
            metrics = list(metrics) if isinstance(metrics, Iterator) else metrics
            check_metrics(metrics)
        collector = self._collector(gpu, blocks, max_records)
        name = self._function or self.artifact.default_function
        with ActivityTrace.scope(f"profiled {name}") as scope, collector.active():
            self._of(self.artifact)(*arguments)
        buffers = [
            dataclasses.replace(
                buffer,
                launch=dataclasses.replace(
                    buffer.launch, disturbance=self.disturbance[buffer.launch.kernel]
                ),
            )
            for buffer in collector.collect()
        ]
        trace = decode_managed(
            buffers,
            mode=self.mode,
            regions=self._instrumented.regions,
            roles=self._instrumented.roles,
            timer=Timer(
                HOPPER_TICK_NS if gpu.capability >= 90 else EARLIER_TICK_NS, 1e6 / gpu.clock_khz
            ),
            max_records=max_records,
            device=gpu.name,
        )
        if max_records is None and trace.lanes.lost.any():
            self._expected_records = int((trace.lanes.records + trace.lanes.lost).max())
        if slowdown:
            trace = dataclasses.replace(trace, slowdown=self._time(collector, arguments))
        plain = functools.partial(self._of(self.plain), *arguments)
        trace = add_readings(trace, plain, gpu.index, metrics, stalls)
        scope.capture = Capture(trace)
        return scope.capture

    def launcher(self) -> Callable[..., None]:
        """For timing: launches with the probes at work, into one buffer that is never read.

        All its calls must have the same grid.
        """
        return self._launcher(self._collector(require_gpu(), None, None))

    def _launcher(self, collector: Collector) -> Callable[..., None]:
        function = self._of(self.artifact)

        def launch(*arguments: Any) -> None:
            with collector.active():
                function(*arguments)

        return launch

    def _time(self, collector: Collector, arguments: Sequence[Any]) -> Slowdown:
        plain, profiled = self._of(self.plain), self._launcher(collector)
        calls = {"plain": lambda: plain(*arguments), "profiled": lambda: profiled(*arguments)}
        times_us = bench(calls, impls="all")["impls"]
        return Slowdown(times_us["plain"], times_us["profiled"])

    def _collector(
        self, gpu: Gpu, blocks: Iterable[int] | None, max_records: int | None
    ) -> Collector:
        if max_records is not None and (not isinstance(max_records, int) or max_records < 1):
            raise MarkerError(f"max_records must be a positive integer, not {max_records!r}")
        return Collector(
            self._instrumented.kernels,
            gpu.index,
            blocks=check_blocks(blocks),
            max_records=max_records,
            expected_records=self._expected_records,
        )

    def _of(self, artifact: Artifact) -> Callable[..., Any]:
        return artifact[self._function or artifact.default_function]

    def _compare(self, plan: KernelPlan) -> Disturbance:
        before, after = (_footprint(a.resources[plan.name]) for a in (self.plain, self.artifact))
        found = Disturbance(before, after, plan.storage, plan.fallback_reason)
        crowded = (after.blocks_per_sm or 0) < (before.blocks_per_sm or 0)
        if plan.fallback_reason or crowded:
            cost = "the probes' registers cost occupancy" if crowded else "expect a larger slowdown"
            warnings.warn(f"{plan.name}: {found}; {cost}", CompileWarning, stacklevel=5)
        return found


def add_readings(
    trace: Trace, run: Callable[[], Any], device: int, metrics: Metrics | None, stalls: bool
) -> Trace:
    """Where CUPTI refuses, the trace is kept, with the reason among its warnings."""
    wanted: dict[str, Callable[[], Any]] = {}
    if metrics is not None:
        wanted["counters"] = functools.partial(count, run, metrics, device=device)
    if stalls:
        wanted["samples"] = functools.partial(sample, run, device=device)
    for field, read in wanted.items():
        try:
            trace = dataclasses.replace(trace, **{field: read()})
        except CuptiError as error:
            trace = dataclasses.replace(trace, warnings=(*trace.warnings, f"no {field}: {error}"))
    return trace


def _footprint(kernel: KernelResources) -> Footprint:
    return Footprint(
        kernel.registers, kernel.spill_store_bytes, kernel.shared_bytes, kernel.blocks_per_sm
    )


def _gpu_of(arguments: Sequence[Any]) -> Gpu:
    devices = (a.__dlpack_device__() for a in arguments if hasattr(a, "__dlpack_device__"))
    return require_gpu(next((index for kind, index in devices if kind == _DLPACK_CUDA), None))
