"""`profile`: a kernel with probes, whose call gives a `Capture`."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from tirx_prof.capture.model import (
    Launch,
    Mode,
    ProbeOverhead,
    Slowdown,
    Trace,
)
from tirx_prof.capture.program import kernel_id
from tirx_prof.codegen import ir
from tirx_prof.codegen.artifact import Artifact, build_artifact
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.codegen.ir import IRModule, PrimFunc
from tirx_prof.cupti.activity import ActivityTrace
from tirx_prof.cupti.counters import count
from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.metrics import Metrics, check_metrics
from tirx_prof.cupti.presets import DEFAULT_PRESET
from tirx_prof.cupti.sampling import period_for, sample
from tirx_prof.probes.build import build
from tirx_prof.probes.options import Filter, ProbeOptions
from tirx_prof.probes.passes.placement import place_markers
from tirx_prof.probes.passes.refusal import naming_the_kernel
from tirx_prof.probes.passes.sites import make_filter
from tirx_prof.probes.probed import Probed, occupancy_flags, probe_overhead
from tirx_prof.probes.recorders.collector import Collector
from tirx_prof.probes.recorders.hangs import read_hang
from tirx_prof.probes.recorders.plan import KernelPlan
from tirx_prof.probes.recorders.sizing import check_blocks
from tirx_prof.report.capture import Capture
from tirx_prof.support.errors import CompileWarning, DeviceError, Error, MarkerError
from tirx_prof.support.gpu import Gpu, require_gpu
from tirx_prof.timing.runner import bench

_DLPACK_CUDA = 2


def profile(
    kernel: PrimFunc | IRModule,
    mode: Mode = "trace",
    auto: bool = False,
    arch: str | None = None,
    *,
    flags: Sequence[str] = (),
    ptxas_flags: Sequence[str] = (),
    include: Filter = None,
    exclude: Filter = None,
    lanes: Literal["warp"] | None = None,
    hang_timeout: float | None = None,
) -> "Profiled":
    """Build a kernel with probes. Calling the result runs it, and gives a `Capture`.

    Args:
        kernel: A `@T.prim_func`, `@T.function` or `@txl.kernel`, or a module.
        mode: "trace" records every marker; "summary" keeps only each region's total and count.
        auto: Also put regions around waits and tile primitives.
        arch, flags, ptxas_flags: As for `build`.
        include, exclude: Which automatic sites get probes: a kind of site, part of a name,
            "file:line", a list of those, or a function of a site's `Place`.
        lanes: With `auto`, "warp" records every warp, and not one thread of each role.
        hang_timeout: Seconds in one wait, after which the kernel ends with a `HangError`.

    Returns:
        The builds with and without probes.

    Raises:
        MarkerError: An option is wrong, or the kernel's markers cannot be used.
        CompileError: The kernel does not build.
    """
    options = ProbeOptions(mode, auto, include, exclude, lanes, hang_timeout)
    return Profiled(ir.as_module(kernel), mode, arch, flags, ptxas_flags, options)


class Profiled:
    """A kernel with probes: `artifact` is that build, and `plain` the one without.

    `places` says where each of its `regions` is, and `skipped` lists the sites that have no probes.
    """

    def __init__(
        self,
        module: IRModule,
        mode: Mode,
        arch: str | None,
        flags: Sequence[str],
        ptxas_flags: Sequence[str],
        options: ProbeOptions | None = None,
    ) -> None:
        placed = place_markers(module)
        self.mode, options = mode, dataclasses.replace(options or ProbeOptions(), mode=mode)
        make_filter(options.include, options.exclude)  # a wrong one fails before any build
        self.plain = build(module, arch, flags=flags, ptxas_flags=ptxas_flags)
        self._hang_timeout_s = options.hang_timeout
        with naming_the_kernel(module):
            self._probed = probed = Probed(placed, options, self.plain.resources)
            self.artifact = self._build(flags, ptxas_flags)
        self.regions = list(probed.instrumented.regions)
        self.places, self.skipped = probed.places, probed.skipped
        self.disturbance = {plan.name: self._compare(plan) for plan in probed.instrumented.kernels}
        for warning in probed.caveats(self.artifact.ptx):
            warnings.warn(warning, CompileWarning, stacklevel=3)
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
        """Run the kernel once with its probes.

        `slowdown`, `counters` and `stalls` each run the kernel several more times.

        Args:
            arguments: The kernel's own.
            blocks: The linear indices of the blocks to record; by default all.
            max_records: The most records that each lane keeps.
            slowdown: Also time the builds with and without probes.
            counters: Metrics or presets to collect from the build without probes; True for the
                default preset.
            stalls: Also take PC samples of the build without probes.

        Returns:
            What was recorded.

        Raises:
            DeviceError: There is no fitting GPU, or the kernel failed or hung.
            TraceError: The records do not fit in memory.
        """
        gpu = gpu_of(arguments)
        metrics = DEFAULT_PRESET if counters is True else counters or None
        if metrics is not None:
            metrics = list(metrics) if isinstance(metrics, Iterator) else metrics
            check_metrics(metrics)
        collector = self.collector(gpu, blocks, max_records)
        with ActivityTrace.scope(f"profiled {self._name}") as scope:
            self.run(collector, arguments)
        trace = self.decode(collector, gpu, max_records)
        if slowdown:
            trace = dataclasses.replace(trace, slowdown=self._time(collector, arguments))
        plain = functools.partial(self._of(self.plain), *arguments)
        scope.capture = Capture(add_readings(trace, plain, gpu.index, metrics, stalls))
        return scope.capture

    def run(self, collector: Collector, arguments: Sequence[Any]) -> Any:
        """Launch into a collector's buffers and wait for the GPU; returns the function's result."""
        try:
            with collector.active():
                returned = self._of(self.artifact)(*arguments)
            collector.wait()
        except (DeviceError, RuntimeError):
            timeout_s = self._hang_timeout_s if collector.launches else None
            watchdog = self._probed.watchdog
            if watchdog and timeout_s and (hang := read_hang(watchdog.watched, timeout_s)):
                raise hang from None
            raise
        return returned

    def decode(self, collector: Collector, gpu: Gpu, max_records: int | None) -> Trace:
        """Read the records of a finished `run` back from the GPU, as a trace."""
        code = kernel_code(self.plain.cubin)

        def described(launch: Launch) -> Launch:
            name = launch.kernel
            return dataclasses.replace(
                launch, disturbance=self.disturbance[name], kernel_id=kernel_id(name, code[name])
            )

        buffers = [
            dataclasses.replace(it, launch=described(it.launch)) for it in collector.collect()
        ]
        trace = self._probed.decode(buffers, gpu, collector.finished_ns, max_records)
        if max_records is None and trace.lanes.lost.any():
            self._expected_records = int((trace.lanes.records + trace.lanes.lost).max())
        return trace

    def launcher(self) -> Callable[..., None]:
        """A function for timing the probes: it launches into one buffer that is never read.

        All its calls must have the same grid.
        """
        return self._launcher(self.collector(require_gpu(), None, None))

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

    def collector(
        self, gpu: Gpu, blocks: Iterable[int] | None, max_records: int | None
    ) -> Collector:
        """The owner of one call's record buffers, to pass to `run` and then to `decode`."""
        if max_records is not None and (not isinstance(max_records, int) or max_records < 1):
            raise MarkerError(f"max_records must be a positive integer, not {max_records!r}")
        return Collector(
            self._probed.instrumented.kernels,
            gpu.index,
            blocks=check_blocks(blocks),
            max_records=max_records,
            expected_records=self._expected_records,
            hang_timeout_s=self._hang_timeout_s,
        )

    @property
    def _name(self) -> str:
        return self._function or self.artifact.default_function

    def _of(self, artifact: Artifact) -> Callable[..., Any]:
        return artifact[self._name]

    def _build(self, flags: Sequence[str], ptxas_flags: Sequence[str]) -> Artifact:
        """The build with probes, in the plain one's registers if it needs those and fits them."""
        instrumented, plain = self._probed.instrumented, self.plain

        def build_with(more: Sequence[str]) -> tuple[Artifact, list[ProbeOverhead]]:
            built = build_artifact(
                instrumented.module,
                plain.arch,
                flags=flags,
                ptxas_flags=[*ptxas_flags, *more],
                baseline=plain.resources,
            )
            return built, [self._overhead(plan, built) for plan in instrumented.kernels]

        built, overheads = build_with([])
        if len(plain.resources) == 1 and (more := occupancy_flags(overheads[0])):
            with warnings.catch_warnings(action="ignore", category=CompileWarning):
                tighter, overheads = build_with(more)
            return built if overheads[0].harms else tighter
        return built

    def _overhead(self, plan: KernelPlan, built: Artifact) -> ProbeOverhead:
        return probe_overhead(plan, self.plain.resources[plan.name], built.resources[plan.name])

    def _compare(self, plan: KernelPlan) -> ProbeOverhead:
        found = self._overhead(plan, self.artifact)
        before, after = found.plain, found.profiled
        crowded = (after.blocks_per_sm or 0) < (before.blocks_per_sm or 0)
        if found.fallback_reason or crowded:
            cost = "the probes' registers cost occupancy" if crowded else "expect a larger slowdown"
            warnings.warn(f"{plan.name}: {found}; {cost}", CompileWarning, stacklevel=5)
        return found


def add_readings(
    trace: Trace, run: Callable[[], Any], device: int, metrics: Metrics | None, stalls: bool
) -> Trace:
    """A trace with the counters and samples of further runs, or with a warning if CUPTI refuses."""
    wanted: dict[str, Callable[[], Any]] = {}
    if metrics is not None:
        wanted["counters"] = functools.partial(count, run, metrics, device=device)
    if stalls:
        lanes = trace.lanes
        span_ns = int(lanes.end_ns.max() - lanes.start_ns.min()) if len(lanes.end_ns) else 0
        period = period_for(span_ns * require_gpu(device).clock_khz / 1e6)
        wanted["samples"] = functools.partial(sample, run, period_cycles=period, device=device)
    for field, read in wanted.items():
        try:
            trace = dataclasses.replace(trace, **{field: read()})
        except CuptiError as error:
            trace = dataclasses.replace(trace, warnings=(*trace.warnings, f"no {field}: {error}"))
    return trace


def gpu_of(arguments: Sequence[Any]) -> Gpu:
    """The GPU of the first CUDA tensor among the arguments, or else the current one."""
    devices = (a.__dlpack_device__() for a in arguments if hasattr(a, "__dlpack_device__"))
    return require_gpu(next((index for kind, index in devices if kind == _DLPACK_CUDA), None))
