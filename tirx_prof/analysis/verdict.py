"""What bounds a kernel: the load on each unit of the GPU, as a share of what that can do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tirx_prof.capture.examination import Ceilings
from tirx_prof.support import text

Unit = Literal["DRAM", "L2", "L1", "shared memory", "tensor cores", "arithmetic"]
Bound = Unit | Literal["latency", "launch"]
Values = Mapping[str, float | None]

_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
_DRAM_BYTES = ("dram__bytes_read.sum", "dram__bytes_write.sum")
_L2_SECTORS = "lts__t_sectors_srcunit_tex.sum"  # counted at L2, so that a multicast counts once
_SECTOR_BYTES = 32
_PIPES = {
    f"sm__issue_active.{_OF_PEAK}": "issue slots used",
    f"sm__inst_executed_pipe_xu.{_OF_PEAK}": "special functions, of peak",
    f"sm__inst_executed_pipe_fp64.{_OF_PEAK}": "FP64, of peak",
    f"sm__inst_executed_pipe_alu.{_OF_PEAK}": "ALU, of peak",
    f"sm__pipe_fma_cycles_active.{_OF_PEAK}": "FMA, of peak",
}
_PERCENTS: dict[Unit, tuple[str, ...]] = {
    "DRAM": (f"gpu__dram_throughput.{_OF_PEAK}", f"dram__throughput.{_OF_PEAK}"),
    "L2": (f"lts__throughput.{_OF_PEAK}",),
    "L1": (f"l1tex__throughput.{_OF_PEAK}",),
    "tensor cores": (f"sm__pipe_tensor_cycles_active.{_OF_PEAK}",),
    "arithmetic": tuple(_PIPES),
}
_SM_THROUGHPUT = f"sm__throughput.{_OF_PEAK}"  # it includes loads and stores, so it is second best
_SHARED_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
_ALL_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts.sum"
METRICS = {
    **dict(zip(_DRAM_BYTES, ("DRAM read", "DRAM written"), strict=True)),
    _L2_SECTORS: "L2 sectors for the SMs",
    **_PIPES,
    _SHARED_WAVEFRONTS: "shared wavefronts",
    _ALL_WAVEFRONTS: "L1 and shared wavefronts",
}

ROOFLINE = 0.85  # of the ceiling of DRAM or of the tensor cores
BUSY = 0.6  # with every unit below it, the kernel waits for latency
_LAUNCH_MULTIPLE = 3  # of an empty kernel's time


@dataclass(frozen=True)
class Verdict:
    """What bounds a kernel, and how near it is to that ceiling.

    Attributes:
        of_ceiling: The bounding unit's load; for "latency" that of the busiest unit, and for
            "launch" an empty kernel's share of the time.
        loads: The load of each unit, from 0 to 1.
        detail: The measurement behind `of_ceiling`.
    """

    bound: Bound
    of_ceiling: float
    loads: dict[Unit, float]
    detail: str

    @property
    def is_at_roofline(self) -> bool:
        """Whether only less traffic or fewer MMAs could make the kernel much faster."""
        return self.bound in ("DRAM", "tensor cores") and self.of_ceiling >= ROOFLINE

    def __str__(self) -> str:
        lead = "At its roofline, bound" if self.is_at_roofline else "Bound"
        return f"{lead} by {self.bound}: {self.detail}."


def shortest_ns(ceilings: Ceilings | None) -> float:
    """What a kernel takes that only starts, loads, stores and ends; no advice gets it below."""
    return _LAUNCH_MULTIPLE * ceilings.launch_ns if ceilings else 0


def bound_by_launch(time_ns: float, ceilings: Ceilings, loads: dict[Unit, float]) -> Verdict:
    """The verdict on a kernel that takes less than `shortest_ns`."""
    empty = text.duration(ceilings.launch_ns)
    detail = f"it takes {text.duration(time_ns)}, and an empty kernel {empty}"
    return Verdict("launch", min(ceilings.launch_ns / time_ns, 1), loads, detail)


def judge(values: Values, time_ns: float, ceilings: Ceilings | None) -> Verdict | None:
    """The verdict from a launch's counters and time; None if they have no unit's load."""
    loads = {
        unit: max(known) / 100
        for unit, names in _PERCENTS.items()
        if (known := [it for it in map(values.get, names) if it is not None])
    }
    if "arithmetic" not in loads and (busiest_pipe := values.get(_SM_THROUGHPUT)) is not None:
        loads["arithmetic"] = busiest_pipe / 100
    details = {unit: f"{load:.0%} of peak" for unit, load in loads.items()}
    measured: dict[Unit, tuple[tuple[str, ...], int, float]] = {}
    if ceilings:
        measured = {
            "DRAM": (_DRAM_BYTES, 1, ceilings.dram_bytes_per_s),
            "L2": ((_L2_SECTORS,), _SECTOR_BYTES, ceilings.l2_bytes_per_s),
        }
    for unit, (names, size_bytes, ceiling) in measured.items():
        if all(values.get(it) is not None for it in names):
            rate = 1e9 * size_bytes * sum(values[it] or 0 for it in names) / time_ns
            # L2 also runs out of tags, or of one slice's atomics, with few bytes moved.
            if unit == "DRAM" or rate / ceiling >= loads.get(unit, 0):
                loads[unit] = min(rate / ceiling, 1)
                details[unit] = (
                    f"{rate / 1e12:.2f} TB/s, {rate / ceiling:.0%} of the "
                    f"{ceiling / 1e12:.2f} TB/s measured on this GPU"
                )
    if "L1" in loads and 2 * (values.get(_SHARED_WAVEFRONTS) or 0) > (
        values.get(_ALL_WAVEFRONTS) or 1e30
    ):
        loads["shared memory"], details["shared memory"] = loads.pop("L1"), details["L1"]
    if not loads:
        return None
    if ceilings and time_ns < shortest_ns(ceilings):
        return bound_by_launch(time_ns, ceilings, loads)
    busiest = max(loads, key=loads.__getitem__)
    # What feeds a saturated unit is busy too, but is not the limit.
    for unit in ("DRAM", "tensor cores"):
        if loads.get(unit, 0) >= min(ROOFLINE, 0.9 * loads[busiest]) > 0:
            busiest = unit
    if loads[busiest] < BUSY:
        detail = f"no unit is near its ceiling; the busiest is {busiest}, at {details[busiest]}"
        return Verdict("latency", loads[busiest], loads, detail)
    return Verdict(busiest, loads[busiest], loads, details[busiest])
