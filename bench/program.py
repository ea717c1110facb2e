"""The flags and the output that the benchmark programs share."""

import argparse
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Any

from bench.side_by_side import Readings, take_readings
from tirx_prof.codegen.artifact import Artifact
from tirx_prof.codegen.callback import NvccCallback
from tirx_prof.codegen.dumps import STDOUT, Dumps
from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.metrics import check_metrics
from tirx_prof.cupti.presets import DEFAULT_PRESET, PRESETS
from tirx_prof.report.capture import Capture
from tirx_prof.support import text
from tirx_prof.support.errors import BenchError, CompileWarning, DataWarning, DeviceError
from tirx_prof.support.files import check_distinct, check_output, check_writable, write_text
from tirx_prof.support.gpu import DEFAULT_ARCH, Gpu, find_gpu, require_gpu
from tirx_prof.support.terminal import INTERRUPTED
from tirx_prof.timing.plot import check_plottable, plot
from tirx_prof.timing.protocol import CACHES, LOADS, TIMERS, Protocol
from tirx_prof.timing.report import Report
from tirx_prof.timing.selection import IMPLS_MODES, bench_impls_mode, json_only
from tirx_prof.timing.sweep import Workload, sweep


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """The parser of the program `bench.NAME`."""
    prog = f"python -m bench.{name}"
    return argparse.ArgumentParser(prog=prog, description=description, allow_abbrev=False)


def add_arguments(parser: argparse.ArgumentParser, *, trace: bool = True) -> None:
    """Give a program the shared flags."""
    Dumps.add_arguments(parser)
    if trace:
        parser.add_argument(
            "--trace", metavar="FILE", help="a Perfetto timeline of the first shape"
        )
        parser.add_argument("--capture", metavar="FILE", help="the same as a .tirxprof capture")
        why = parser.add_argument_group("hardware", "From separate runs, after all timing.")
        why.add_argument(
            "--counters",
            metavar="PRESET",
            nargs="?",
            const=DEFAULT_PRESET,
            help=f"{', '.join(PRESETS)}, or metrics; separate several with commas",
        )
        why.add_argument("--stalls", action="store_true", help="PC samples on the source")
    timing = parser.add_argument_group("timing")
    timing.add_argument("--impls", choices=IMPLS_MODES, help="default: TIRX_BENCH_IMPLS, or all")
    timing.add_argument("--timer", choices=TIMERS, help="default: cupti")
    timing.add_argument("--rounds", type=int, help="default: until the result is steady")
    timing.add_argument("--load", choices=LOADS, default="burst")
    timing.add_argument("--cache", choices=CACHES, default="cold", help="the state of L2")
    output = parser.add_argument_group("output")
    output.add_argument("--json", metavar="FILE", nargs="?", const=STDOUT, help="default: stdout")
    output.add_argument("--csv", metavar="FILE")
    output.add_argument("--markdown", metavar="FILE")
    output.add_argument("--plot", metavar="FILE", help=".png, .svg or .pdf")


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    """Give a program whose workloads can travel the flags for a Ray cluster."""
    group = parser.add_argument_group("cluster")
    group.add_argument("--cluster", metavar="ADDRESS", help="of Ray's head: HOST:PORT, or auto")
    group.add_argument("--gpu", metavar="NAME", help="the kind to use, if it has several")


class Program:
    """One run of a benchmark program. Bad flags fail here, before any work is done."""

    def __init__(self, arguments: argparse.Namespace, arch: str = DEFAULT_ARCH) -> None:
        self._arguments = arguments
        self._trace, self._capture = (
            getattr(arguments, name, None) for name in ("trace", "capture")
        )
        self._metrics = getattr(arguments, "counters", None)
        self._stalls = getattr(arguments, "stalls", False)
        self.cluster: dict[str, Any] = {
            name: getattr(arguments, name, None) for name in ("cluster", "gpu")
        }
        self._is_remote = self.cluster["cluster"] is not None
        is_profiled = self._trace or self._capture or self._metrics or self._stalls
        if self._is_remote and (is_profiled or arguments.lineinfo):
            raise BenchError("a cluster only times; profile without --cluster")
        if self._metrics is not None:
            check_metrics(self._metrics)
        self._json_to_stdout = arguments.json == STDOUT or json_only()
        self._json = None if arguments.json == STDOUT else arguments.json
        self._dumps = Dumps.from_arguments(arguments)
        self._impls = bench_impls_mode(arguments.impls)
        Protocol(arguments.load, rounds=arguments.rounds)
        if self._json_to_stdout and arguments.dump_source == STDOUT:
            raise BenchError("stdout is kept for JSON; give --dump-source a file")
        others = (self._trace, self._json, arguments.csv, arguments.markdown)
        check_distinct(filter(None, (*others, self._capture, arguments.plot, *self._dumps.paths)))
        for path in (path for path in others if path is not None):
            check_output(path)
        if self._capture is not None:
            check_writable(self._capture)
        if arguments.plot is not None:
            check_plottable(arguments.plot)
        self.report: Report | None = None
        self.gpu: Gpu | None = None if self._is_remote else find_gpu()
        if self.gpu:
            self.gpu.check_runs(arch)
        elif not (self._dumps or self._is_remote):
            try:
                require_gpu()
            except DeviceError as error:
                raise DeviceError(
                    f"{error}. Without one, --dump-ptx FILE still builds for {arch}."
                ) from None

    def say(self, message: object) -> None:
        """Print a message for people: on stdout, unless that holds JSON."""
        print(message, file=sys.stderr if self._json_to_stdout else sys.stdout)

    def say_slowdowns(self, reference: str) -> None:
        """After `run`: how much longer than the reference each other implementation takes."""
        for entry in self.report.entries if self.report else ():
            times = entry.result["impls"]
            for name in (name for name in times if name != reference and reference in times):
                longer = entry.result.ratio(reference, name).value - 1
                self.say(f"{entry.name}: {name} takes {longer:+.2%}")

    def run(
        self,
        builds: Iterable[Callable[[], Artifact]],
        workloads: Sequence[Workload],
        capture: Callable[[], Capture] | None = None,
    ) -> int:
        """Build and dump, time, and trace; returns the exit code."""
        lineinfo = getattr(self._arguments, "lineinfo", False)
        with warnings.catch_warnings(), NvccCallback(lineinfo=True) if lineinfo else nullcontext():
            # The reports that are printed hold these warnings.
            warnings.filterwarnings("ignore", r".*ptxas", CompileWarning)
            warnings.simplefilter("ignore", DataWarning)
            if self._dumps or not (self._impls == "baseline" or self._is_remote):
                self._build(builds)
            if self.gpu is None and not self._is_remote:
                self.say("no GPU: timing and tracing were skipped")
                return 0
            report = self.report = self._time(workloads)
            try:
                readings = self._read_hardware(workloads, report) if report.complete else {}
            finally:
                if self._json_to_stdout:
                    sys.stdout.write(report.to_json())
            if not report.complete:
                return INTERRUPTED
            if capture and (self._trace or self._capture):
                self._write_capture(capture(), readings.get(workloads[0].name))
        return 1 if report.failures or None in readings.values() else 0

    def _build(self, builds: Iterable[Callable[[], Artifact]]) -> None:
        for artifact in {id(built): built for built in (build() for build in builds)}.values():
            self._dumps.write(artifact)
            self.say(artifact.report())
        for path in self._dumps.written:
            self.say(f"wrote {path}")

    def _time(self, workloads: Sequence[Workload]) -> Report:
        arguments = self._arguments
        options: dict[str, Any] = {
            n: getattr(arguments, n) for n in ("timer", "rounds", "load", "cache")
        }
        with redirect_stdout(sys.stderr) if self._is_remote else nullcontext():  # Ray's messages
            report = sweep(workloads, save=self._save, impls=self._impls, **self.cluster, **options)
        self.say(f"\n{report}")
        if arguments.plot and report.entries:
            plot(report, arguments.plot)
        return report

    def _read_hardware(
        self, workloads: Sequence[Workload], report: Report
    ) -> dict[str, Readings | None]:
        """Each workload's counters and samples; None where CUPTI refused."""
        found: dict[str, Readings | None] = {}
        for index, entry in enumerate(report.entries if self._metrics or self._stalls else ()):
            try:
                readings = found[entry.name] = take_readings(
                    next(workload for workload in workloads if workload.name == entry.name),
                    entry,
                    report.ceilings,
                    metrics=self._metrics,
                    stalls=self._stalls,
                    cache=self._arguments.cache,
                )
            except CuptiError as error:
                print(text.printable(f"error: {entry.name}: {error}"), file=sys.stderr)
                found[entry.name] = None
                continue
            self.say(f"\n{readings}")
            report.entries[index] = dataclasses.replace(entry, readings=readings.to_dict())
            self._save(report)
        return found

    def _save(self, report: Report) -> None:
        forms = (
            (self._json, report.to_json),
            (self._arguments.csv, report.to_csv),
            (self._arguments.markdown, report.to_markdown),
        )
        for path, render in forms:
            if path is not None:
                write_text(path, render())

    def _write_capture(self, capture: Capture, readings: Readings | None) -> None:
        if readings:
            counters, samples = readings.counters.get("tirx"), readings.samples.get("tirx")
            capture = Capture(
                dataclasses.replace(capture.trace, counters=counters, samples=samples)
            )
        self.say(f"\n{capture.summary()}")
        if self._capture:
            capture.save(self._capture)
            self.say(f"wrote {self._capture}")
        if self._trace:
            capture.to_perfetto(self._trace)
            self.say(
                f"wrote {self._trace}; open it at ui.perfetto.dev, or with: tirx-prof view FILE"
            )
