"""One thing that costs a kernel time."""

import textwrap
from dataclasses import dataclass
from typing import Literal

from tirx_prof.support import text
from tirx_prof.support.frames import Frame

FindingKind = Literal[
    "starved", "prologue", "barrier", "slow-role",  # rules/waiting.py
    "epilogue", "drain",  # rules/overlap.py
    "tail", "slow-block",  # rules/schedule.py
    "saturated", "stall",  # rules/hardware.py and rules/latency.py
    "low-occupancy", "narrow-access",  # rules/latency.py
    "uncoalesced", "bank-conflict", "local-memory", "atomic-contention",  # rules/memory.py
    "divergence",  # rules/divergence.py
    "launch-bound",  # rules/host.py
]  # fmt: skip
Basis = Literal["measured", "estimated", "bound"]
_QUALIFIERS = {"measured": "measured", "estimated": "estimated", "bound": "up to"}
_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """One thing that costs a kernel time, with its evidence and a remedy.

    Attributes:
        kind: What is wrong, such as "starved" or "tail".
        kernel: The kernel's name, after its rank if there are several.
        title: The finding in one line.
        gain_ns: What mending it alone would save; 0 from `check`. Gains do not add up.
        share: That gain as a fraction of the launch.
        evidence: The measurements behind it, as sentences.
        advice: What to try.
        frames: The source, from the kernel into its helpers; the last is the line in question.
        basis: Whether the gain was "measured" by an experiment, "estimated" from a model, or is
            only an upper "bound".
        program_gain_ns: That share of all the kernel's launches with this grid in the program; None
            if no program was recorded.
    """

    kind: FindingKind
    kernel: str
    title: str
    gain_ns: float
    share: float
    evidence: tuple[str, ...]
    advice: str
    frames: tuple[Frame, ...] = ()
    basis: Basis = "bound"
    program_gain_ns: float | None = None

    def __str__(self) -> str:
        place = describe_place(self.frames)
        details = [*self.evidence, f"Try: {self.advice}"]
        gain = f": {_QUALIFIERS[self.basis]} {self.share:.0%} ({text.duration(self.gain_ns)})"
        lines = [
            self.title + (gain if self.gain_ns else ""),
            *place,
            *(line for it in details for line in textwrap.wrap(text.printable(it), _WIDTH - 3)),
        ]
        return "\n   ".join(map(text.printable, lines))


def describe_place(frames: tuple[Frame, ...]) -> list[str]:
    """A finding's line; for a helper in another file, also the kernel's line that leads to it."""
    lines = [f"at {it.file}:{it.line}: {it.text}" for it in frames[-1:]]
    if frames and frames[-1].file != frames[0].file:
        caller = next(it for it in reversed(frames) if it.file == frames[0].file)
        lines.append(f"from {caller}: {caller.text}")
    return lines
