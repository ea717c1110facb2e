"""Captures of every kind, and readers of a page's data."""

import base64
import dataclasses
import json
import re
import warnings
import zlib

import numpy as np

import tirx_prof as tp
from tests.support.buffers import BEGIN, END, NAMES, raw_buffer
from tests.support.commands import DATA
from tests.support.packed import load_fault as fault
from tests.support.programs import Builder
from tirx_prof import Capture
from tirx_prof.capture.counters import CounterRange, Counters, Metric
from tirx_prof.capture.examination import Access, Branch, Experiment
from tirx_prof.capture.instructions import Instruction, KernelSamples
from tirx_prof.capture.places import Place
from tirx_prof.capture.samples import Samples
from tirx_prof.support.frames import Frame, Source

HOSTILE = '</script><img src=x onerror="window.hit=1"><!--<script>\'&amp; 名前 \u2028 שלום 🚀'


def version_1():
    return tp.load(DATA / "capture-v1.tirxprof")


def changed(capture, **fields):
    return Capture(dataclasses.replace(capture.trace, **fields))


def quietly(make, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=tp.DataWarning):
        return make(*arguments, **options)


def raw(lanes, blocks=1, groups=1, names=NAMES):
    stride = blocks * groups
    slots = 1 + stride * (2 + max(map(len, lanes.values())))
    return Capture.from_buffer(raw_buffer(lanes, blocks, groups, slots=slots), names, layout="tvm")


def many_records(blocks, each):
    """Random lengths and names, which pack badly."""
    draw = np.random.default_rng(0)
    time = 1000 + np.cumsum(draw.integers(1, 2000, (each, blocks), np.uint64), axis=0)
    event = np.repeat(draw.integers(0, len(NAMES), (each // 2, blocks), np.uint64), 2, axis=0)
    kind = np.resize(np.array([BEGIN, END], np.uint64), each)[:, None]
    words = time << 32 | np.arange(blocks, dtype=np.uint64) << 12 | event << 2 | kind
    header, spare = np.array([1 << 32 | blocks], np.uint64), np.zeros(2 * blocks, np.uint64)
    return Capture.from_buffer(np.concatenate([header, words.ravel(), spare]), NAMES, layout="tvm")


def ranks(*captures):
    def ranked(rank, capture):
        launches = tuple(dataclasses.replace(it, rank=rank) for it in capture.trace.launches)
        return changed(capture, launches=launches)

    return quietly(tp.merge, [ranked(*item) for item in enumerate(captures)])


def with_readings(capture, name=""):
    """1000 samples: 600 at the first mbarrier wait, 300 at its caller, and 100 without a line."""
    kernel = capture.trace.launches[0].kernel
    frames = next(it.frames for it in capture.trace.places if it.kind == "mbarrier")
    instructions = (
        Instruction(0, {"long_scoreboard": 450, "sleeping": 150}, {}, frames=frames),
        Instruction(16, {f"selected{name}": 300}, {}, frames=frames[:1]),
        Instruction(32, {"wait": 100}, {}),
    )
    metrics = (Metric("dram__bytes.sum", "byte", f"DRAM{name}"), Metric("sm__busy.pct", "percent"))
    values = {"dram__bytes.sum": 2.5e9, "sm__busy.pct": None}
    return changed(
        capture,
        samples=Samples((KernelSamples(kernel, instructions),), "H200", 2048, 1007, dropped=7),
        counters=Counters(metrics, (CounterRange((kernel,), values),), "H200", "user", 3, "cold"),
    )


def two_builds():
    """A kernel before and after an edit: one name and one file's name, but another text."""
    old, new = with_readings(fault("few-stages"), " old"), fault("133-tiles")
    sources = tuple(
        Source(it.file, it.text.replace("\n", "  # edited\n")) for it in new.trace.sources
    )
    return old, with_readings(changed(new, sources=sources), " new")


def transposition():
    """A program whose kernel has no probes, but a strided load, a branch and samples."""
    code = "def transpose(A, B):\n    if i < n:\n        B[i, j] = A[j, i]\n"
    branch, line = ((Frame("t.py", n, code.split("\n")[n - 1].strip()),) for n in (2, 3))
    instructions = (
        Instruction(0, {"long_scoreboard": 90}, {}, frames=line),
        Instruction(16, {"wait": 10}, {}, sass="EXIT"),
    )
    busy = Metric("lts__throughput.avg.pct_of_peak_sustained_elapsed", "percent", "L2")
    counted = CounterRange(("transpose_kernel",), {busy.name: 80.0})
    readings = {
        "counters": Counters((busy,), (counted,), "H200", "user", 1, "cold"),
        "sources": (Source("t.py", code),),
        "samples": Samples((KernelSamples("transpose_kernel", instructions),), "H200", 2048, 100),
    }
    accesses = (
        Access(line, "global", "load", 4, 1000, 32, 4),
        Access(line, "global", "store", 4, 1000, 4, 4),
    )
    facts = {"accesses": accesses, "branches": (Branch(branch, 1000, 0.25),)}
    facts |= {
        "experiments": (Experiment("uncoalesced", line, "coalesced", 20_000, 50_000),),
        "not_judged": ("the order of blocks",),
    }
    return Builder().unprobed("transpose_kernel", 50_000, 3, readings=readings, **facts).capture()


def hostile():
    """Every name that a user or a file can choose is markup."""
    capture = fault("few-stages")
    trace = capture.trace

    def moved(frames):
        return tuple(Frame(HOSTILE, it.line, HOSTILE) for it in frames)

    places = [
        dataclasses.replace(it, region=HOSTILE + it.region, frames=moved(it.frames))
        for it in trace.places
    ]
    launch = trace.launches[0]
    renamed = changed(
        capture,
        regions=tuple(HOSTILE + it for it in trace.regions),
        roles=tuple(HOSTILE + it for it in trace.roles),
        launches=(dataclasses.replace(launch, kernel=HOSTILE, frames=moved(launch.frames)),),
        places=(*places, Place(HOSTILE, None, places[0].frames, skipped=HOSTILE)),
        sources=(Source(HOSTILE, f"{HOSTILE}\n" * 400),),
        device=HOSTILE + "\ud800\x00",
    )
    return quietly(changed, with_readings(renamed, HOSTILE), warnings=(HOSTILE,))


def data_of(page):
    return json.loads(re.search('id="data">(.*?)</script>', page)[1])


def launches_of(capture, **options):
    return [it["details"] for it in data_of(capture.to_html(**options))["kernels"]]


def content_of(block):
    return json.loads(zlib.decompress(base64.b64decode(block["packed"])))
