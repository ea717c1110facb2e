"""A chip's metrics: their names, the passes that they need, and their values."""

import ctypes
import difflib
import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tirx_prof.capture.counters import Metric
from tirx_prof.cupti.library import CuptiError
from tirx_prof.cupti.presets import PRESETS
from tirx_prof.cupti.structs import c_strings, invoke, read_strings
from tirx_prof.support.gpu import find_gpu

Metrics = str | Iterable[str]
# By compute capability. Only a session can ask CUPTI, which crashes unless its profiler is up.
_CHIPS = {
    80: "GA100",
    86: "GA102",
    87: "GA10B",
    89: "AD102",
    90: "GH100",
    100: "GB100",
    103: "GB110",
    120: "GB202",
    121: "GB20B",
}
KINDS = ("counter", "ratio", "throughput")  # in the order of CUpti_MetricType
# What a name without a suffix stands for.
_SUFFIXES = {
    "counter": (".sum", ".avg", ".min", ".max"),
    "ratio": (".pct", ".ratio"),
    "throughput": (".avg.pct_of_peak_sustained_elapsed",),
}
_COMPUTED_BY_NSIGHT = ("launch__", "device__", "derived__", "profiler__", "breakdown:", "group:")


class MetricError(CuptiError):
    """There is no such metric."""


@dataclass(frozen=True)
class MetricInfo:
    """A metric's base name, to which a suffix such as ".sum" is added."""

    name: str
    kind: str
    unit: str
    description: str


class Catalog:
    """The metrics that CUPTI knows for one chip, for the length of a `with` block.

    With a GPU's `availability` image they are those of PM sampling, not of the range profiler.
    """

    def __init__(self, chip: str, availability: Any = None) -> None:
        known = invoke("ProfilerHostGetSupportedChips")
        chips = read_strings(known.ppChipNames, known.numChips)
        if chip.upper() not in chips:
            raise CuptiError(
                f"this CUPTI has no counters for the chip {chip!r}; a newer torch brings a newer "
                f"one. It knows {', '.join(chips)}"
            )
        self.chip = chip.upper()
        self._scheduled: tuple[Any, int] | None = None
        self._availability = availability  # CUPTI may go on reading it
        self._host = invoke(
            "ProfilerHostInitialize",
            profilerType=availability is not None,
            pChipName=self.chip.encode(),
            pCounterAvailabilityImage=availability,
        ).pHostObject

    def __enter__(self) -> "Catalog":
        return self

    def __exit__(self, *_: object) -> None:
        self._call("Deinitialize")

    @functools.cached_property
    def kinds(self) -> dict[str, str]:
        """The kind of each base name."""
        answers = {
            kind: self._call("GetBaseMetrics", metricType=KINDS.index(kind)) for kind in KINDS
        }
        return {
            name: kind
            for kind, answer in answers.items()
            for name in read_strings(answer.ppMetricNames, answer.numMetrics)
        }

    def describe(self, name: str) -> MetricInfo:
        """The kind, unit and description of a metric that the chip has."""
        found = self._call("GetMetricProperties", pMetricName=name.encode())
        unit, description = ((t or b"").decode() for t in (found.pDimUnit, found.pDescription))
        return MetricInfo(name, KINDS[found.metricType], unit, description)

    def suffixes(self, base: str) -> list[str]:
        """All suffixes, such as ".sum", that can follow a base name."""
        kind = KINDS.index(self.kinds[base])
        found = self._call("GetSubMetrics", metricType=kind, pMetricName=base.encode())
        return read_strings(found.ppSubMetrics, found.numOfSubmetrics)

    def resolve(self, wanted: Metrics) -> tuple[tuple[Metric, ...], list[str]]:
        """The metrics behind names and presets, and those of the presets that this chip lacks."""
        items = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
        labels: dict[str, str] = {}
        lacking = []
        for item in items:
            if not isinstance(item, str):
                raise MetricError(f"a metric or preset is named by a string, not {item!r}")
            for name in filter(None, map(str.strip, item.split(","))):
                preset = PRESETS.get(re.sub("[ _]", "-", name.lower()), {})
                labels |= {full: label for full, label in preset.items() if self.has(full)}
                lacking += [full for full in preset if full not in labels]
                for full in () if preset else self._expand(name):
                    labels.setdefault(full, "")
        if not labels:
            raise MetricError(f"name at least one metric, or a preset: {', '.join(PRESETS)}")
        return tuple(Metric(n, self.describe(n).unit, it) for n, it in labels.items()), lacking

    def suggest(self, name: str) -> list[str]:
        """The metrics and presets that a misspelt name is closest to."""
        name = name[:200]
        if base := self._split(name)[0]:
            return difflib.get_close_matches(name, [base + it for it in self.suffixes(base)])
        stem, dot, suffix = name.lower().partition(".")
        close = difflib.get_close_matches(stem, [*PRESETS, *self.kinds])
        return [it + dot + suffix if self.has(it + dot + suffix) else it for it in close]

    def schedule(self, names: Sequence[str]) -> tuple[Any, int]:
        """The config image that collects these metrics, and its passes. Always name the same."""
        if self._scheduled:
            return self._scheduled
        self._call("ConfigAddMetrics", ppMetricNames=c_strings(names), numMetrics=len(names))
        image = ctypes.create_string_buffer(self._call("GetConfigImageSize").configImageSize)
        fields = {"configImageSize": len(image), "pConfigImage": image}
        self._call("GetConfigImage", **fields)
        self._scheduled = image, invoke("ProfilerHostGetNumOfPasses", **fields).numOfPasses
        return self._scheduled

    def evaluate(self, image: Any, index: int, names: Sequence[str]) -> dict[str, float | None]:
        """The metrics of one range of collected data."""
        values = (ctypes.c_double * len(names))()
        self._call(
            "EvaluateToGpuValues",
            pCounterDataImage=image,
            counterDataImageSize=len(image),
            rangeIndex=index,
            ppMetricNames=c_strings(names),
            numMetrics=len(names),
            pMetricValues=values,
        )
        return {n: v if math.isfinite(v) else None for n, v in zip(names, values, strict=True)}

    def _split(self, name: str) -> tuple[str | None, str]:
        """A metric's base name, which may have dots of its own, and its suffix."""
        ends = [len(name), *(dot.start() for dot in re.finditer(r"\.", name[:200]))]
        end = next((end for end in ends if name[:end] in self.kinds), None)
        return (None, "") if end is None else (name[:end], name[end:])

    def has(self, name: str) -> bool:
        """Whether the chip has a metric of this full name."""
        base, suffix = self._split(name)
        return base is not None and suffix in self.suffixes(base)

    def _expand(self, name: str) -> list[str]:
        base, suffix = self._split(name)
        if base and not suffix:
            return [base + it for it in _SUFFIXES[self.kinds[base]] if self.has(base + it)]
        if self.has(name):
            return [name]
        if name.startswith(_COMPUTED_BY_NSIGHT):
            raise MetricError(
                f"{name!r} is not a hardware counter: Nsight Compute works it out itself. "
                "A build's `resources` has registers, shared memory and blocks per SM"
            )
        close = self.suggest(name)
        hint = f"did you mean {' or '.join(close)}?" if close else "`tirx-prof metrics` lists them"
        raise MetricError(f"{self.chip} has no metric or preset {name[:200]!r}; {hint}")

    def _call(self, function: str, **fields: Any) -> Any:
        return invoke(f"ProfilerHost{function}", pHostObject=self._host, **fields)


def list_metrics(search: str = "", chip: str | None = None) -> list[MetricInfo]:
    """Search the hardware metrics of a chip. With CUPTI 13.0 or 13.1 this needs no GPU.

    Args:
        search: Words that must all be in a metric's name or description.
        chip: Such as "GH100" or "GB100"; by default the GPU's, or Hopper if there is none.

    Returns:
        Each metric's base name, kind, unit and description.

    Raises:
        CuptiError: CUPTI is missing, or does not know the chip.
    """
    words = search.lower().split()
    with Catalog(chip or default_chip()) as catalog:
        found = map(catalog.describe, sorted(catalog.kinds, key=lambda n: ("." in n, n)))
        return [
            it for it in found if all(w in f"{it.name} {it.description}".lower() for w in words)
        ]


def check_metrics(wanted: Metrics) -> None:
    """Raise now for a wrong name. Trouble with CUPTI itself shows when a session starts."""
    try:
        with Catalog(default_chip()) as catalog:
            catalog.resolve(wanted)
    except MetricError:
        raise
    except CuptiError:
        return


def chip_of(device: int) -> str:
    """CUPTI's name for a GPU's chip, within a session."""
    return str(invoke("DeviceGetChipName", deviceIndex=device).pChipName.decode())


def default_chip() -> str:
    """The current GPU's chip, or a sibling with the same metrics; Hopper where there is no GPU."""
    gpu = find_gpu()
    if gpu and gpu.capability not in _CHIPS:
        raise CuptiError(f"name the chip of {gpu.name}; it is not known by its {gpu.arch}")
    return _CHIPS[gpu.capability if gpu else 90]
