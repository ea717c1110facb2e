"""What a search found, as a table and as a versioned file."""

import collections
import dataclasses
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from tirx_prof.support import text
from tirx_prof.support.errors import BenchError
from tirx_prof.support.files import StrPath, write_text
from tirx_prof.support.schema import typed, typed_fields
from tirx_prof.timing.report import read_result
from tirx_prof.workers.process import OUT_OF_MEMORY, WorkerLost, first_line

FORMAT, VERSION = "tirx-prof tuning", 2
Status = Literal["timed", "built", "spills", "does not fit", "failed", "wrong", "crashed", "hung"]
STATUSES = get_args(Status)
_MOST_FILE_BYTES = 1 << 28
_ROWS_SHOWN = 10


@dataclass(frozen=True)
class Failure:
    """Why a config has no time, in the fields that a `Trial` has for that."""

    status: Status
    detail: str
    timeout_s: float | None = None
    out_of_memory: bool = False

    @classmethod
    def of(cls, status: Status, error: BaseException) -> Self:
        """The failure that an exception stands for, with its first line as the detail."""
        detail = first_line(error)
        return cls(status, detail, out_of_memory=OUT_OF_MEMORY in detail)

    @classmethod
    def of_worker(cls, lost: WorkerLost) -> Self:
        """The failure of a config whose worker was lost."""
        return cls(lost.status, lost.detail, lost.timeout_s, lost.out_of_memory)

    def ending(self, trial: "Trial") -> "Trial":
        """A copy of a trial that has ended in this failure."""
        return dataclasses.replace(trial, time_us=None, **vars(self))


@dataclass(frozen=True)
class Trial:
    """What became of one config. `config` is its `repr`, and `code` a digest of its build."""

    config: str
    label: str
    status: Status
    detail: str = ""
    time_us: float | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    code: str | None = None
    timeout_s: float | None = None  # the time limit that ended it, if one did
    out_of_memory: bool = False

    def outcome(self) -> str:
        """The trial's time as text, or why it has none."""
        if self.time_us is not None:
            return f"{self.time_us:.2f} us"
        return f"{self.status}: {self.detail}" if self.detail else self.status


@dataclass
class Tuning:
    """A search's trials by config. `final_us` has the fastest few's times, taken side by side."""

    card: str
    kernel: str
    problem: str
    method: str
    trials: dict[str, Trial] = field(default_factory=dict)
    final_us: dict[str, float] = field(default_factory=dict)

    def ranked(self) -> list[Trial]:
        """The trials that were timed, the fastest first."""
        timed = (trial for trial in self.trials.values() if trial.status == "timed")
        return sorted(timed, key=lambda t: (self.final_us.get(t.config, math.inf), t.time_us))

    def counts(self) -> str:
        """How many trials have each status, as text."""
        counts = collections.Counter(trial.status for trial in self.trials.values())
        return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])

    def save(self, path: StrPath) -> None:
        """Write the results as JSON that `load_tuning` reads."""
        trials = [vars(trial) for trial in self.trials.values()]
        content = {"format": FORMAT, "version": VERSION, **vars(self), "trials": trials}
        write_text(path, json.dumps(content) + "\n")

    def __str__(self) -> str:
        ranked = self.ranked()
        rows = [
            [
                trial.label,
                f"{self.final_us[trial.config]:.2f}" if trial.config in self.final_us else "-",
                f"{trial.time_us:.2f}",
                str(trial.registers),
                str(trial.shared_bytes),
            ]
            for trial in ranked[:_ROWS_SHOWN]
        ]
        header = ["config", "us side by side", "us alone", "registers", "shared bytes"]
        notes = [
            *([f"and {len(ranked) - len(rows)} slower ones"] if len(ranked) > len(rows) else []),
            *(f"{t.label}: {t.outcome()}" for t in self.trials.values() if t.status != "timed"),
            f"{self.kernel} on {self.card}: {self.counts()}; {self.method}",
        ]
        return "\n".join([*[text.table(header, rows)] * bool(rows), *map(text.printable, notes)])


def load_tuning(path: StrPath) -> Tuning:
    """Read the results of a search.

    Args:
        path: A file that `autotune` or `Tuning.save` wrote.

    Returns:
        The trials.

    Raises:
        BenchError: The file is missing, damaged, of another kind or of a newer format.
    """
    content = read_result(path, "tuning result", FORMAT, VERSION, _MOST_FILE_BYTES)
    try:
        entries = typed_fields(content, {"trials": list[dict[str, Any]]})["trials"]
        if content["version"] == 1:
            entries = [entry | _causes_in(str(entry.get("detail"))) for entry in entries]
        tuning: Tuning = typed(content | {"trials": {e.get("config"): e for e in entries}}, Tuning)
        for trial in tuning.trials.values():
            if not (_is_time(trial.time_us) if trial.status == "timed" else trial.time_us is None):
                raise ValueError(
                    f"{trial.config} is {trial.status}, with a time of {trial.time_us}"
                )
        if not all(map(_is_time, tuning.final_us.values())):
            raise ValueError("a final time is not a positive number")
    except (ValueError, TypeError) as error:
        raise BenchError(f"{path} is damaged: {error}") from None
    return tuning


def _causes_in(detail: str) -> dict[str, Any]:
    """The `timeout_s` and `out_of_memory` of a trial of version 1, which has them only as text."""
    limit = re.search(r"no answer in (\S+) s$", detail)
    out_of_memory = "(Killed)" in detail or OUT_OF_MEMORY in detail
    return {"timeout_s": limit and float(limit[1]), "out_of_memory": out_of_memory}


def _is_time(value: float | None) -> bool:
    return value is not None and 0 < value < math.inf
