"""All that is collected of one launch, in the order that CUPTI and the compiler allow."""

import dataclasses
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, TypeVar

from tirx_prof.analysis.diagnosis import wanted_experiments
from tirx_prof.capture.examination import Examination, LoadWait, SampledWait
from tirx_prof.capture.model import Lanes, Launch, Trace
from tirx_prof.capture.samples import Samples
from tirx_prof.codegen.cubin import disassemble
from tirx_prof.codegen.kernel_code import KernelCode
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.cupti.pc_sampler import RawSamples
from tirx_prof.cupti.sampling import describe_samples
from tirx_prof.session import launch_call
from tirx_prof.session.accesses import measure_accesses
from tirx_prof.session.experiments import run_experiments
from tirx_prof.session.hardware import Hardware
from tirx_prof.session.journal import SeenKernel
from tirx_prof.session.launch_call import LaunchCall, attribute_of
from tirx_prof.session.load_waits import find_load_waits, is_pipelined
from tirx_prof.session.reach import NotReplayableError
from tirx_prof.session.replay import Replay
from tirx_prof.session.selection import Selection
from tirx_prof.support.errors import Error
from tirx_prof.support.frames import Frame, sources_of
from tirx_prof.support.gpu import Gpu

if TYPE_CHECKING:  # these import TVM
    from tirx_prof.session.builds import Build
    from tirx_prof.session.splitting import Probes

ResultT = TypeVar("ResultT")
_LOG = logging.getLogger("tirx_prof")
_MOST_LOST = 0.1  # of the samples; a smaller loss leaves their shares as they are


class Collectors:
    """Examines the launches of one kernel. Its further builds compile while the GPU replays it.

    `build` is its source, where that is known and may be run in another build.
    """

    def __init__(
        self, kernel: SeenKernel, build: "Build | None", selection: Selection, hardware: Hardware
    ) -> None:
        self._kernel, self._build = kernel, build
        self._selection, self._hardware = selection, hardware
        self._probed: dict[tuple[int, int], Future[Probes]] = {}
        self._notes: list[str] = []

    def examine(self, replay: Replay, context: int) -> Trace:
        """Times, samples, counters, accesses, probes and experiments. A failure is noted."""
        kernel, hardware, self._notes = self._kernel, self._hardware, []
        plain = resources_of(replay.original, kernel.symbol, replay.bench.gpu)
        with ThreadPoolExecutor(3, "tirx-prof") as pool:
            compiling = [pool.submit(getattr, self._build, "cubin")] if self._build else []
            self._start_probes(pool, plain)
            (time_ns,) = replay.time([replay.original])
            ceilings = self._try("the GPU's ceilings", hardware.ceilings, replay)
            code = self._try("lines, accesses and gains", self._code, compiling)
            if code and self._build:  # nvdisasm is slow to start, and its output is cached
                compiling = [pool.submit(self._build.cuda_lines, kernel.symbol)]
            copy = kernel.symbol, code.lined.cubin if code else None
            raw = self._try("PC samples", hardware.sample, replay, context, time_ns, *copy)
            counters = self._try("counters", hardware.count, replay, context, kernel.name)
            tracks = counters and self._try("counter tracks", hardware.tracks, replay, time_ns)
            wait(compiling)
            samples = raw and self._try("PC samples", self._describe, replay, code, *raw)
            waits = samples and self._try("waits for loads", self._load_waits, code, samples)
            facts = code and self._try("accesses and branches", measure_accesses, replay, code)
            trace = code and self._try("waits and blocks", self._probe, replay, plain)
            sampled = (
                trace and samples and self._try("the probes' error", self._sampled, plain, samples)
            )
        accesses, branches, unjudged = facts or ((), (), ())
        load_waits, pipelined = waits or ((), True)
        entry = self._build.entry(kernel.symbol) if self._build else None
        examination = Examination(
            replay.shape,
            plain.arch,
            replay.bench.gpu.sm_count,
            plain.registers,
            plain.static_shared_bytes,
            plain.stack_bytes,
            time_ns,
            ceilings,
            accesses,
            branches,
            load_waits=load_waits,
            is_pipelined=pipelined,
            tracks=tracks or None,
            sampled_waits=sampled or (),
            block_frames=entry.block_frames if entry else (),
            shared_frames=entry.shared_frames if entry else (),
        )
        trace = dataclasses.replace(
            trace or self._without_lanes(replay, entry.grid_frames if entry else ()),
            counters=counters,
            samples=samples,
            examination=examination,
        )
        if code and self._selection.experiments:
            wanted = self._try("gains", wanted_experiments, trace)
            done = wanted and self._try("gains", run_experiments, replay, code, accesses, wanted)
            examination = dataclasses.replace(examination, experiments=tuple(done or ()))
        located: list[Any] = [*accesses, *branches, *load_waits, *trace.launches]
        frames = [frame for it in located for frame in it.frames]
        frames += [*examination.block_frames, *examination.shared_frames]
        return dataclasses.replace(
            trace,
            examination=dataclasses.replace(examination, not_judged=(*self._notes, *unjudged)),
            sources=tuple(dict.fromkeys([*trace.sources, *sources_of(frames)])),
        )

    def trace(self, replay: Replay) -> Trace:
        """Only the probes' records, for a further launch."""
        plain = resources_of(replay.original, self._kernel.symbol, replay.bench.gpu)
        if self._build is None:
            raise NotReplayableError("further launches get only probes, which need its source")
        with ThreadPoolExecutor(1, "tirx-prof") as pool:
            self._start_probes(pool, plain)
            return self._probe(replay, plain)

    def _try(self, what: str, step: Callable[..., ResultT], *arguments: Any) -> ResultT | None:
        started = time.monotonic()
        try:
            return step(*arguments)
        except Exception as error:  # a fault of ours must not cost the other steps
            self._notes.append(f"{what}: {describe_failure(error)}")
            return None
        finally:
            _LOG.debug("%s: %s took %.2f s", self._kernel.name, what, time.monotonic() - started)

    def _start_probes(self, pool: ThreadPoolExecutor, plain: KernelResources) -> None:
        if self._build and _size(plain) not in self._probed:
            from tirx_prof.session.splitting import Probes

            options = dataclasses.replace(self._selection.probes, hang_timeout=None)
            self._probed[_size(plain)] = pool.submit(Probes, self._build, plain, options)

    def _code(self, compiling: list[Future[Any]]) -> KernelCode:
        if self._build is None:
            raise Error(self._kernel.reason or "its source is not known to this process")
        for it in compiling:
            it.result()
        code = self._build.code(self._kernel.symbol)
        if not self._build.is_compiled_as(self._kernel.symbol, self._kernel.code):
            self._notes.append(
                "the lines of the very binary that ran: another compiler or other flags made it, "
                "so samples, accesses, probes and gains are of our build of its CUDA"
            )
        return code

    def _describe(
        self, replay: Replay, code: KernelCode | None, raw: RawSamples, period: int
    ) -> Samples:
        cubins = filter(None, [self._kernel.cubin, code.lined.cubin if code else None])
        builds = [self._build] if code and self._build else []
        samples = describe_samples(raw, cubins, builds, replay.bench.gpu.name, period)
        if (lost := 1 - samples[0].samples / raw.total) > _MOST_LOST:
            self._notes.append(
                f"{lost:.0%} of the PC samples, which CUPTI dropped or did not place"
            )
        return dataclasses.replace(samples, warnings=())

    def _load_waits(
        self, code: KernelCode | None, samples: Samples
    ) -> tuple[tuple[LoadWait, ...], bool]:
        """The waits for each line's loads, and whether the kernel is pipelined."""
        symbol, cubin = self._kernel.symbol, code.lined.cubin if code else self._kernel.cubin
        if not (cubin and samples[0].instructions[0].sass):
            raise Error("its machine code is not known")
        lines = self._build.cuda_lines(symbol) if code and self._build else {}
        frames = {at: code.frames.get(line, ()) for at, line in lines.items() if code}
        listing = disassemble(cubin, symbol)
        return find_load_waits(listing, samples[0], frames), is_pipelined(listing)

    def _probe(self, replay: Replay, plain: KernelResources) -> Trace:
        assert self._build
        probes, selection = self._probed[_size(plain)].result(), self._selection
        caveats = probes.whole.probed.caveats(probes.whole.compilation.ptx)
        self._notes += [" ".join(it.split()) for it in caveats]
        return probes.record(replay, selection.blocks, selection.max_overhead)

    def _sampled(self, plain: KernelResources, samples: Samples) -> tuple[SampledWait, ...]:
        return self._probed[_size(plain)].result().whole.sampled_waits(samples[0])

    def _without_lanes(self, replay: Replay, frames: tuple[Frame, ...]) -> Trace:
        launch = Launch(self._kernel.name, replay.shape.blocks, "block", frames=frames)
        mode, device = self._selection.probes.mode, replay.bench.gpu.name
        return Trace("managed", mode, (), (launch,), Lanes.of(0), device=device)


def resources_of(call: LaunchCall, symbol: str, gpu: Gpu) -> KernelResources:
    """What the driver says that a launch takes of an SM. It cannot tell spills from arrays."""
    attributes = (launch_call.REGISTERS, launch_call.STATIC_SHARED, launch_call.LOCAL_BYTES)
    registers, static_bytes, local_bytes = (attribute_of(call.function, it) for it in attributes)
    return KernelResources(
        symbol,
        gpu.arch,
        registers,
        static_bytes,
        local_bytes,
        spill_store_bytes=0,
        spill_load_bytes=0,
        dynamic_shared_bytes=call.shape.dynamic_shared_bytes,
        threads=call.shape.threads,
    )


def describe_failure(error: Exception) -> str:
    """An error in one line. One that is not ours is a fault of ours, and keeps its type."""
    _LOG.debug("a step of a session failed", exc_info=error)
    message = " ".join(str(error).split())[:400]
    return (
        message
        if isinstance(error, Error)
        else f"tirx-prof failed ({type(error).__name__}: {message})"
    )


def _size(plain: KernelResources) -> tuple[int, int]:
    return plain.threads or 0, plain.dynamic_shared_bytes or 0
