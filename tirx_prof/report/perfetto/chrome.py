"""Chrome's JSON. It has two levels: a track is a thread, and all above it is the process."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tirx_prof.capture.layouts import BEGIN, END, INSTANT
from tirx_prof.report.perfetto.timeline import ROOT, Timeline

_PHASES = {BEGIN: '"B"', END: '"E"', INSTANT: '"i","s":"t"'}


def write(timeline: Timeline, path: Path) -> None:
    """Write a timeline as Chrome's JSON."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit":"ns","traceEvents":[')
        file.writelines(
            f"{',' if index else ''}\n{event}" for index, event in enumerate(_events(timeline))
        )
        file.write("\n]}\n")


def _events(timeline: Timeline) -> Iterator[str]:
    quoted = functools.cache(_json)
    # Many slices share one mapping, which the timeline keeps alive.
    shared = {id(it): "" for slices in timeline.slices for _, it in slices.labels}
    places: dict[int, str] = {}
    processes: set[int] = set()
    for mark in timeline.marks():
        if mark.track not in places:
            track = timeline.tracks[mark.track - 1]
            process = track.number if track.parent == ROOT else track.parent
            if process not in processes:
                processes.add(process)
                yield from _describe("process", process, 0, " / ".join(timeline.path_of(process)))
            yield from _describe("thread", process, track.number, track.name)
            places[mark.track] = f'"pid":{process},"tid":{track.number}'
        name = "" if mark.kind == END else f',"name":{quoted(mark.name)}'
        arguments = shared.get(id(mark.arguments), "")
        if mark.arguments and not arguments:
            arguments = f',"args":{_json(dict(mark.arguments))}'
            if id(mark.arguments) in shared:
                shared[id(mark.arguments)] = arguments
        time_us = f"{mark.time_ns // 1000}.{mark.time_ns % 1000:03d}"
        yield f'{{"ph":{_PHASES[mark.kind]},"ts":{time_us},{places[mark.track]}{name}{arguments}}}'
    for number, counter in timeline.counters.items():
        _, process, name = timeline.tracks[number - 1]
        if process not in processes:
            processes.add(process)
            yield from _describe("process", process, 0, " / ".join(timeline.path_of(process)))
        for time_ns, percent in zip(*counter, strict=True):
            event = {"ph": "C", "ts": time_ns / 1000, "pid": process, "name": name}
            yield _json(event | {"args": {"%": percent}})


def _describe(what: str, process: int, thread: int, name: str) -> Iterator[str]:
    for field, value in (("name", name), ("sort_index", thread or process)):
        event = {"ph": "M", "pid": process, "tid": thread, "name": f"{what}_{field}"}
        yield _json(event | {"args": {field: value}})


def _json(value: object) -> str:
    # Some versions of Perfetto show Unicode escapes undecoded, and refuse the whole file if a
    # string ends in an escaped backslash.
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r'(\\\\")|\\.', lambda match: '\\u005c"' if match[1] else match[0], text)
