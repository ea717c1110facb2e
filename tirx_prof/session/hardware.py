"""The GPU's own view of a replay: its counters, its PC and PM samples, and the GPU's ceilings."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

from tirx_prof.capture.counters import CounterRange, Counters, Metric
from tirx_prof.capture.examination import Ceilings, CounterTracks
from tirx_prof.cupti.hardware import check_support
from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.metrics import Catalog, chip_of
from tirx_prof.cupti.pc_sampler import PcSampler, RawSamples
from tirx_prof.cupti.pm_sampler import PmSampler, Sample, counter_availability
from tirx_prof.cupti.presets import DEFAULT_PRESET
from tirx_prof.cupti.range_profiler import RangeProfiler
from tirx_prof.cupti.structs import invoke
from tirx_prof.session.recorder import Recorder
from tirx_prof.session.replay import Replay
from tirx_prof.session.workbench import VECTOR_BYTES

_SAMPLES_PER_SM, _SHORTEST_PERIOD = 2000, 512  # with a shorter one, the GPU drops samples
_RANGE_PROFILING = 0  # CUpti_Profiler_API
_DRAM_MULTIPLE, _L2_PART, _L2_ROUNDS = 8, 3, 64  # of L2's size
TRACK_METRICS = {
    unit: f"{metric}.avg.pct_of_peak_sustained_elapsed"
    for unit, metric in {
        "active SMs": "sm__cycles_active",
        "tensor cores": "sm__pipe_tensor_cycles_active_realtime",
        "DRAM": "dram__throughput",
        "L2": "lts__t_sectors",
    }.items()
}
_TRACK_SAMPLES, _SHORTEST_INTERVAL_NS = 400, 1000
_TRACK_TOLERANCE = 0.25
_MOST_TRACK_SAMPLES = 20_000  # with those while the host launches and waits


class Hardware:
    """Reads replays through CUPTI, and keeps what all kernels share until `close`.

    `needed` labels the metrics to count where the chip has them; `wanted` are the user's.
    """

    def __init__(
        self, recorder: Recorder, needed: Mapping[str, str], wanted: Sequence[str]
    ) -> None:
        self._recorder, self._needed, self._wanted = recorder, needed, wanted
        self._catalogs: dict[int, tuple[Catalog, tuple[Metric, ...]]] = {}
        self._track_catalogs: dict[int, Catalog] = {}
        self._ceilings: dict[int, Ceilings] = {}
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        """Leave CUPTI's profiler as it was found."""
        self._catalogs.clear()
        self._track_catalogs.clear()
        with contextlib.suppress(CuptiError):
            self._cleanup.close()

    def sample(
        self, replay: Replay, context: int, time_ns: float, symbol: str, cubin: bytes | None
    ) -> tuple[RawSamples, int]:
        """The PC samples of one replay that takes about this long, and their period in cycles.

        A process must sample before it first counts, or it never gets a sample. With `cubin`, a
        copy of the kernel is loaded from it and never unloaded: the sampler may not know a function
        that has run before, and takes one at an unloaded function's address for that.
        """
        cycles = time_ns * replay.bench.gpu.clock_khz / 1e6
        period = max(_SHORTEST_PERIOD, 1 << int(cycles / _SAMPLES_PER_SM).bit_length())
        with replay.turn(), self._recorder.paused():
            replay.prepare()
            replay.bench.wait()
            with contextlib.closing(PcSampler(context)) as sampler:
                function = replay.load(cubin, symbol, for_good=True) if cubin else replay.original
                sampler.start(period.bit_length() - 1)
                function.launch(replay.bench.stream)
                replay.bench.wait()
                raw = sampler.stop()
        raw.functions = {key: it for key, it in raw.functions.items() if key[1] == symbol.encode()}
        if not raw.functions:
            raise CuptiError("CUPTI placed none in it" if raw.total else "it is too short for one")
        return raw, period

    def count(self, replay: Replay, context: int, name: str) -> Counters:
        """The counters of the original launch, with a replay for each pass."""
        bench = replay.bench
        catalog, metrics = self._catalog(bench.gpu.index)
        names = [it.name for it in metrics]
        catalog.schedule(names)  # before the turn, as it takes a while
        with (
            replay.turn(),
            self._recorder.paused(),
            contextlib.closing(RangeProfiler(context, catalog, names)) as profiler,
        ):
            profiler.configure("kernel", "user", 1)
            is_done = False
            while not is_done:
                replay.prepare()
                bench.wait()
                profiler.start()
                replay.original.launch(bench.stream)
                bench.wait()
                is_done = profiler.stop()
            ranges = tuple(CounterRange((name,), values) for _, values in profiler.take())
        if not ranges:
            raise CuptiError("CUPTI counted nothing")
        return Counters(metrics, ranges, bench.gpu.name, "user", profiler.passes, "cold")

    def tracks(self, replay: Replay, time_ns: float) -> CounterTracks:
        """The units' loads over the time of one replay that takes about this long."""
        bench, device = replay.bench, replay.bench.gpu.index
        self._catalog(device)  # starts CUPTI's profiler
        interval_ns = max(_SHORTEST_INTERVAL_NS, int(time_ns / _TRACK_SAMPLES))
        with replay.turn(), self._recorder.paused():
            if device not in self._track_catalogs:  # asking what is available takes the counters
                catalog = Catalog(chip_of(device), counter_availability(device))
                self._track_catalogs[device] = self._cleanup.enter_context(catalog)
            catalog = self._track_catalogs[device]
            metrics = {unit: name for unit, name in TRACK_METRICS.items() if catalog.has(name)}
            names = list(metrics.values())
            sampler = PmSampler(device, catalog, names, interval_ns, _MOST_TRACK_SAMPLES)
            with contextlib.closing(sampler):
                replay.prepare()
                bench.wait()
                sampler.start()
                replay.original.launch(bench.stream)
                bench.wait()
                return tracks_of(sampler.stop(), metrics, time_ns)

    def ceilings(self, replay: Replay) -> Ceilings:
        """What small kernels of ours reach on this GPU. They are measured once."""
        bench, index = replay.bench, replay.bench.gpu.index
        if index not in self._ceilings:
            size = _DRAM_MULTIPLE * bench.gpu.l2_bytes
            scratch, half, hot = bench.allocate(size), size // 2, bench.gpu.l2_bytes // _L2_PART
            at = scratch.address
            launches = [
                bench.tool("empty", blocks=1),
                bench.tool("read", at, size // VECTOR_BYTES, 1),
                bench.tool("copy", at, at + half, half // VECTOR_BYTES),
                bench.tool("read", at, hot // VECTOR_BYTES, _L2_ROUNDS),
            ]
            empty_ns, read_ns, copy_ns, hot_ns = replay.time(launches)
            scratch.free()
            self._ceilings[index] = Ceilings(
                1e9 * size / (min(read_ns, copy_ns) - empty_ns),
                1e9 * hot * _L2_ROUNDS / (hot_ns - empty_ns),
                empty_ns,
            )
        return self._ceilings[index]

    def _catalog(self, device: int) -> tuple[Catalog, tuple[Metric, ...]]:
        if device not in self._catalogs:
            if not self._catalogs:
                invoke("ProfilerInitialize")
                self._cleanup.callback(invoke, "ProfilerDeInitialize")
            check_support(invoke("ProfilerDeviceSupported", cuDevice=device, api=_RANGE_PROFILING))
            catalog = self._cleanup.enter_context(Catalog(chip_of(device)))
            names = [*self._wanted, DEFAULT_PRESET, *filter(catalog.has, self._needed)]
            metrics = tuple(
                dataclasses.replace(it, label=it.label or self._needed.get(it.name, ""))
                for it in catalog.resolve(names)[0]
            )
            self._catalogs[device] = catalog, metrics
        return self._catalogs[device]


def tracks_of(
    samples: Iterable[Sample], metrics: Mapping[str, str], time_ns: float
) -> CounterTracks:
    """The stretch of samples in which SMs are active for about `time_ns`. `metrics` are by unit.

    A launch starts before its first block, so a shorter stretch gets the idle sample before it.
    """
    # The first sample reaches back to before the sampler was started.
    stretches = itertools.groupby(
        itertools.islice(samples, 1, None), lambda it: bool(it.values[metrics["active SMs"]])
    )
    idle: list[Sample] = []
    for is_active, group in stretches:
        own = list(group)
        length_ns, interval_ns = (it.end_ns - own[0].start_ns for it in (own[-1], own[0]))
        if not is_active:
            idle = own[-1:]
        elif abs(length_ns - time_ns) <= _TRACK_TOLERANCE * time_ns + 3 * interval_ns:
            own = idle + own if length_ns < time_ns else own
            percents = {
                unit: tuple(round(it.values[name] or 0, 1) for it in own)
                for unit, name in metrics.items()
            }
            return CounterTracks((0, *(it.end_ns - own[0].start_ns for it in own)), percents)
    raise CuptiError("the SMs were not busy for the kernel's time; is the GPU shared?")
