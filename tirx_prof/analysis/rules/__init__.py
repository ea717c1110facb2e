"""The rules of a diagnosis, one file for each family of findings.

A rule's `find` reads the `Evidence` of one launch. `METRICS` are the counters that a session
collects for the rules, beside the default preset.
"""

from tirx_prof.analysis import verdict
from tirx_prof.analysis.evidence import Evidence
from tirx_prof.analysis.finding import Finding
from tirx_prof.analysis.rules import divergence, hardware, latency, memory

METRICS = verdict.METRICS | latency.METRICS


def find(evidence: Evidence) -> list[Finding]:
    """The findings of all rules that need no timeline."""
    return [it for rule in (memory, divergence, latency, hardware) for it in rule.find(evidence)]
