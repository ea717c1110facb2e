"""What a session examines of a program."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tirx_prof.probes.options import ProbeOptions
from tirx_prof.support.errors import Error
from tirx_prof.support.kernel_names import matches, shorten

DEFAULT_MAX_KERNELS = 32


@dataclass(frozen=True)
class Selection:
    """Which launches to examine, and how. `kernels` are patterns; launches count from 1.

    Attributes:
        counters: Presets or metrics, beside those that the diagnosis needs.
        force_replay: Also replay a kernel that talks to the host or to another GPU.
        max_overhead: The slowdown that probes may cause, as a fraction.
    """

    kernels: Sequence[str] = ()
    launches: Sequence[range] = (range(1, 2),)
    blocks: Sequence[int] | None = None
    probes: ProbeOptions = ProbeOptions(auto=True)  # noqa: RUF009
    counters: str | Sequence[str] | None = None
    replay: bool = True
    experiments: bool = True
    force_replay: bool = False
    max_kernels: int = DEFAULT_MAX_KERNELS
    max_overhead: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_kernels, int) or self.max_kernels < 1:
            raise Error(f"the most kernels to examine is 1 or more, not {self.max_kernels!r}")
        limit = self.max_overhead
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise Error(f"max_overhead is a fraction above 0, such as 0.02, not {limit!r}")
        if not self.replay and (self.counters is not None or self.force_replay):
            raise Error("counters and forced replays need replay, which is switched off")

    def patterns_for(self, names: Iterable[str]) -> set[str]:
        """Those of `kernels` that match a kernel's name, or that of a function that launches it."""
        forms = [(it, shorten(it)) for it in names]
        return {it for it in self.kernels if any(matches(it, *form, "") for form in forms)}

    def takes_launch(self, number: int) -> bool:
        """Whether a kernel's launch with this number is examined."""
        return any(number in numbers for numbers in self.launches)

    def takes_launch_after(self, number: int) -> bool:
        """Whether any later launch is."""
        return any(numbers.stop > number + 1 for numbers in self.launches)
