"""What decides a kernel's probes, for `profile` and for `tirx-prof run` alike."""

import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tirx_prof.capture.model import Mode
from tirx_prof.capture.places import Place
from tirx_prof.support.errors import MarkerError

Filter = str | Iterable[str] | Callable[[Place], bool] | None
MODES: tuple[Mode, ...] = typing.get_args(Mode)


class Share(typing.NamedTuple):
    """Which of a summary's sites one of several replays records: every `of`th, from `first` on."""

    first: int = 0
    of: int = 1


@dataclass(frozen=True)
class ProbeOptions:
    """The arguments of `profile` that have these names, and the `share` of one replay.

    A wrong one raises a `MarkerError`.
    """

    mode: Mode = "trace"
    auto: bool = False
    include: Filter = None
    exclude: Filter = None
    lanes: typing.Literal["warp"] | None = None
    hang_timeout: float | None = None
    share: Share = Share()  # noqa: RUF009

    def __post_init__(self) -> None:
        for name in ("include", "exclude"):
            if isinstance(patterns := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(patterns))
        if self.mode not in MODES:
            raise MarkerError(f"mode is {' or '.join(map(repr, MODES))}, not {self.mode!r}")
        if not self.auto and (self.include, self.exclude, self.lanes) != (None, None, None):
            raise MarkerError(
                "include, exclude and lanes choose among automatic regions: auto=True"
            )
        if self.lanes not in (None, "warp"):
            raise MarkerError(f'lanes is "warp", or None for one a role; not {self.lanes!r}')
        timeout = self.hang_timeout
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise MarkerError(f"hang_timeout is a positive number of seconds, not {timeout!r}")
