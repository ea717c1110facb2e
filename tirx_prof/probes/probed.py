"""`Probed`: a module with probes, and all that is needed to read what they record."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tirx_prof.capture.clock import EARLIER_TICK_NS, HOPPER_TICK_NS, GlobalTimer
from tirx_prof.capture.managed import LaunchBuffer, decode_managed
from tirx_prof.capture.model import DeviceInfo, Footprint, ProbeOverhead, Trace
from tirx_prof.capture.places import SiteKind
from tirx_prof.codegen.ir import IRModule
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.probes.options import ProbeOptions
from tirx_prof.probes.passes.automatic import add_markers
from tirx_prof.probes.passes.early_reads import count_early_reads
from tirx_prof.probes.passes.lowering import instrument
from tirx_prof.probes.passes.marked_regions import describe_regions
from tirx_prof.probes.passes.sites import make_filter
from tirx_prof.probes.passes.watchdog import Watchdog
from tirx_prof.probes.recorders.plan import KernelPlan
from tirx_prof.support.frames import sources_of
from tirx_prof.support.gpu import Gpu


class Probed:
    """The passes' result for a module from `place_markers`; `plain` describes it without probes.

    `places` says where each region is, and `skipped` lists the sites that have no probes.
    """

    def __init__(
        self,
        placed: IRModule,
        options: ProbeOptions,
        plain: Mapping[str, KernelResources],
        *,
        for_replay: bool = False,
    ) -> None:
        self.options, mode = options, options.mode
        self.watchdog = None if options.hang_timeout is None else Watchdog()
        places, marked = describe_regions(placed), None
        if options.auto:
            wanted, each_warp = (
                make_filter(options.include, options.exclude),
                options.lanes == "warp",
            )
            marked = add_markers(placed, wanted, arrivals=mode == "trace", each_warp=each_warp)
            placed, places = marked.module, [*places, *marked.places]
        self.instrumented = instrument(
            placed, mode, plain, marked, self.watchdog, for_replay=for_replay, share=options.share
        )
        self.places = [place for place in places if not place.skipped]
        self.skipped = [place for place in places if place.skipped]
        self._sources = sources_of(frame for place in places for frame in place.frames)

    def caveats(self, ptx: str) -> Iterator[str]:
        """What the probes miss or may misplace, given the PTX that they were compiled to."""
        if count_early_reads(ptx):
            yield (
                "a marker directly follows a barrier that the pass cannot see, and may read the "
                "clock before the wait, which then appears after the marker"
            )
        if self.skipped:
            yield "\n  ".join(["some sites have no probes:", *map(str, self.skipped)])
        if self.options.include is not None and not any(
            place.automatic or place.kind == SiteKind.IKET
            for place in self.places
            if place.kind != SiteKind.KERNEL
        ):
            yield "include and exclude leave no automatic region"
        if self.watchdog and self.watchdog.unwatched:
            names = map(str, self.watchdog.unwatched)
            yield "\n  ".join(["hang_timeout cannot end these waits, which are not TIRx:", *names])

    def decode(
        self, buffers: Sequence[LaunchBuffer], gpu: Gpu, finished_ns: int, max_records: int | None
    ) -> Trace:
        """The trace of launches that the host saw end at `finished_ns`."""
        tick_ns = HOPPER_TICK_NS if gpu.capability >= 90 else EARLIER_TICK_NS
        trace = decode_managed(
            buffers,
            mode=self.options.mode,
            regions=self.instrumented.regions,
            roles=self.instrumented.roles,
            timer=GlobalTimer(tick_ns, 1e6 / gpu.clock_khz),
            max_records=max_records,
            device=gpu.name,
        )
        offset_ns = finished_ns - trace.origin_ns - int(trace.lanes.end_ns.max())
        return dataclasses.replace(
            trace,
            places=(*self.places, *self.skipped),
            sources=self._sources,
            card=DeviceInfo(gpu.uuid, gpu.sm_count, offset_ns),
        )


def probe_overhead(
    plan: KernelPlan, plain: KernelResources, probed: KernelResources
) -> ProbeOverhead:
    """What the probes of a kernel take of an SM."""
    before, after = (
        Footprint(it.registers, it.spill_store_bytes, it.shared_bytes, it.blocks_per_sm)
        for it in (plain, probed)
    )
    return ProbeOverhead(before, after, plan.encoding.storage, plan.encoding.fallback_reason)


def occupancy_flags(overhead: ProbeOverhead) -> list[str]:
    """The flags with which ptxas tries to give back the occupancy that probes take, if they do."""
    wanted, left = overhead.plain.blocks_per_sm or 0, overhead.profiled.blocks_per_sm or 0
    return [f"--minnctapersm={wanted}"] if left < wanted else []
