"""What `tirx-prof run` records of a program."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tirx_prof.codegen.errors import Error

NO_END = 1 << 62


@dataclass(frozen=True)
class Selection:
    """`kernels` are patterns such as "gemm*". Each compiled function counts its launches from 1."""

    kernels: Sequence[str] = ()
    launches: Sequence[range] = (range(1, 2),)
    blocks: Sequence[int] | None = None
    mode: str = "trace"
    include: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    lanes: str | None = None
    hang_timeout: float | None = None
    counters: str | None = None
    stalls: bool = False

    def takes_kernel(self, name: str) -> bool:
        """By the function's name, or by that of its kernel in a report."""
        names = (name, f"{name}_kernel")
        found = (fnmatch.fnmatchcase(it, pattern) for it in names for pattern in self.kernels)
        return not self.kernels or any(found)

    def takes_launch(self, number: int) -> bool:
        """Whether it is traced."""
        return any(number in numbers for numbers in self.launches)

    def readings(self) -> list[str]:
        """The fields of a trace that each take one more launch."""
        return ["counters"] * (self.counters is not None) + ["samples"] * self.stalls


def parse_ranges(text: str, flag: str, least: int) -> list[range]:
    """From "3", "1-4,10", "5-" or "all"."""
    found = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(
            r"([0-9]{1,15})(-([0-9]{0,15}))?", f"{least}-" if part == "all" else part
        )
        first = int(match[1]) if match else -1
        last = int(match[3] or NO_END) if match and match[2] else first
        if not least <= first <= last:
            raise Error(
                f"{flag} takes numbers from {least}, such as 3, 1-4,10 or all; not {text!r}"
            )
        found.append(range(first, last + 1))
    return found
