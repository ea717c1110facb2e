"""Perfetto's protobuf through tg4perfetto, which TVM's and FlashInfer's exporters use."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as schema

from tirx_prof.capture.layouts import BEGIN, END
from tirx_prof.report.perfetto.timeline import ROOT, Timeline
from tirx_prof.support.errors import Error


def import_tg4perfetto() -> Any:
    """The library, with the current schema in place of its own, which today's protobuf refuses."""
    if importlib.util.find_spec("tg4perfetto") is None:
        raise Error("tg4perfetto is not installed; pip install tg4perfetto==0.0.4")
    sys.modules.setdefault("tg4perfetto.perfetto_trace_pb2", schema)
    return importlib.import_module("tg4perfetto")


def write(timeline: Timeline, path: Path) -> None:
    """Write the whole timeline. The library has two levels, so all above a track is one group."""
    generator = import_tg4perfetto().TraceGenerator(str(path))

    @functools.cache
    def group(number: int) -> Any:
        return generator.create_group(" / ".join(timeline.path_of(number)))

    @functools.cache
    def track(number: int) -> Any:
        _, parent, name = timeline.tracks[number - 1]
        return group(number if parent == ROOT else parent).create_track(name)

    for mark in timeline.marks():
        if mark.kind == END:
            track(mark.track).close(mark.time_ns)
        else:
            add = track(mark.track).open if mark.kind == BEGIN else track(mark.track).instant
            add(mark.time_ns, mark.name, mark.arguments)
    for number, counter in timeline.counters.items():
        _, parent, name = timeline.tracks[number - 1]
        own = group(parent).create_counter_track(name)
        for time_ns, percent in zip(*counter, strict=True):
            own.count(time_ns, round(percent))  # it takes only integers
    generator.flush()
