"""A capture's table and findings as JSON, for scripts. docs/reference/formats.md has the keys."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tirx_prof.analysis.program import Gaps, KernelTime
from tirx_prof.report.digest import Digest, KernelRow, Lead, idle_share
from tirx_prof.report.kernel_details import counters_of
from tirx_prof.report.ranks import Folded

if TYPE_CHECKING:
    from tirx_prof.report.capture import Capture

FORMAT, VERSION = "tirx-prof report", 1
Data = dict[str, Any]


def report_json(capture: "Capture", pattern: str | None = None) -> Data:
    """The table, idle time and findings as dicts and lists; with a pattern, of those kernels."""
    digest = Digest(capture)
    program = digest.recording.program
    rows = digest.rows if pattern is None else digest.choose(pattern)
    row_of = {
        id(it): number
        for number, row in enumerate(rows)
        for folded in row.examined
        for it in folded.by_rank.values()
    }
    findings = [
        _finding(it, row_of.get(id(it.typical.examined)))
        for it in digest.findings
        if pattern is None or id(it.typical.examined) in row_of
    ]
    return {
        "format": FORMAT,
        "version": VERSION,
        "device": digest.recording.devices,
        "complete": all(it.is_complete for it in program.processes) if program else True,
        "ranks": digest.ranks,
        "idle": list(map(_idle, digest.idle)),
        "kernels": [_kernel(row) | ({} if pattern is None else _readings(row)) for row in rows],
        "findings": findings,
        "warnings": list(capture.warnings),
    }


def json_text(content: Data) -> str:
    """JSON with a line for each key, and one for each object of a list."""

    def lines(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(f"  {json.dumps(it)}" for it in value) + "\n ]"
        return json.dumps(value)

    members = (f" {json.dumps(key)}: {lines(value)}" for key, value in content.items())
    return "{\n" + ",\n".join(members) + "\n}"


def _ranks(folded: Folded[Any], outliers: Sequence[Data]) -> Data:
    """The keys that only the items of a job's ranks have."""
    apart = [{"rank": rank} | it for rank, it in zip(folded.outliers, outliers, strict=True)]
    return {"ranks": folded.ranks, "outliers": apart} if folded.ranks else {}


def _fraction(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else float(f"{value:.4g}")


def _idle(folded: Folded[Gaps]) -> Data:
    def figures(gaps: Gaps) -> Data:
        share = _fraction(idle_share(gaps))
        return {"busy_ns": gaps.busy_ns, "idle_ns": gaps.idle_ns, "share": share}

    apart = list(map(figures, folded.outliers.values()))
    return {"gpu": folded.typical.device} | figures(folded.typical) | _ranks(folded, apart)


def _kernel(row: KernelRow) -> Data:
    def figures(time: KernelTime) -> Data:
        return {
            "launches": time.launches,
            "total_ns": round(time.total_ns),
            "mean_ns": round(time.mean_ns, 1),
            "share": _fraction(time.share),
        }

    time, verdict = row.time, row.verdict
    notes = (note for it in row.examined for note in it.typical.diagnosis.notes)
    slowdowns = (it.typical.launch.slowdown for it in row.examined)
    unjudged = (note for it in row.examined for note in it.typical.diagnosis.not_judged)
    return {
        "name": time.name,
        "id": time.id,
        "kind": time.kind,
        "grid": time.grid,
        **figures(time),
        "with_probes": time.with_probes,
        "verdict": verdict
        and {
            "bound": verdict.bound,
            "of_ceiling": _fraction(verdict.of_ceiling),
            "at_roofline": verdict.is_at_roofline,
            "loads": {unit: _fraction(load) for unit, load in verdict.loads.items()},
            "text": str(verdict),
        },
        "probe_overhead": _fraction(max((it.fraction for it in slowdowns if it), default=None)),
        "not_examined": row.not_examined,
        "not_judged": list(dict.fromkeys(unjudged)),
        "notes": list(dict.fromkeys(notes)),
        **_ranks(row.times, list(map(figures, row.times.outliers.values()))),
    }


def _readings(row: KernelRow) -> Data:
    """The counters and accesses of a kernel's first examined launch, in its median rank."""
    if not row.examined:
        return {}
    examined = row.examined[0].typical
    examination, counters = examined.part.trace.examination, counters_of(examined)
    return {
        "counters": counters[0].values if counters else None,
        "examination": examination and json.loads(json.dumps(examination, default=vars)),
    }


def _finding(folded: Folded[Lead], row: int | None) -> Data:
    def figures(lead: Lead) -> Data:
        is_known = lead.program_share is not None
        return {
            "gain_ns": round(lead.finding.gain_ns),
            "share": _fraction(lead.finding.share),
            "program_gain_ns": round(lead.saved_ns) if is_known else None,
            "program_share": _fraction(lead.program_share),
        }

    lead = folded.typical
    finding, examined = lead.finding, lead.examined
    return {
        "kind": finding.kind,
        "kernel": (examined.diagnosis.time or examined).name if examined else None,
        "row": row,
        "title": finding.title,
        "basis": finding.basis,
        **figures(lead),
        "frames": [{"file": it.file, "line": it.line, "text": it.text} for it in finding.frames],
        "evidence": list(finding.evidence),
        "advice": finding.advice,
        **_ranks(folded, list(map(figures, folded.outliers.values()))),
    }
