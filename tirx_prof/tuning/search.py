"""The course of a search: which worker gets which config, and what becomes of the answers."""

import collections
import contextlib
import dataclasses
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tirx_prof.support import text
from tirx_prof.support.errors import DataWarning
from tirx_prof.tuning import store
from tirx_prof.tuning.results import Failure, Status, Trial, Tuning
from tirx_prof.tuning.services import Builder, Timing
from tirx_prof.tuning.space import Space
from tirx_prof.workers.hosts import Host
from tirx_prof.workers.packing import pack
from tirx_prof.workers.pool import Pool, answers
from tirx_prof.workers.process import START_S, WorkerLost

_FINALISTS, _FINAL_MARGIN = 4, 1.05
_ROUNDS_ALONE = 3
_MOST_SAVING_SHARE = 0.05  # of the search's time; each save writes all trials


class Search(contextlib.ExitStack):
    """Runs a search: builders feed the runners, so each GPU times a config while others compile."""

    def __init__(
        self,
        host: Host,
        space: Space,
        builder: Builder,
        jobs: int,
        build_timeout_s: float,
        progress: bool,
    ) -> None:
        super().__init__()
        self._host, self._space, self._builder, self._jobs = host, space, builder, jobs
        self._build_timeout_s, self._progress = build_timeout_s, progress
        self._runners: Pool | None = None
        self._libraries: dict[str, Path] = {}
        self._warned: set[str] = set()
        self._next_save_s = 0.0
        self._is_saved = True
        self.found = Tuning("", "", "", "")
        self.path: Path | None = None

    def time_with(self, runners: Pool, timeout_s: float, found: Tuning, path: Path) -> None:
        """Make the search time what it builds, and keep the results at `path`."""
        self.found, self.path, self._timeout_s = found, path, timeout_s
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tirx-prof-")))
        self._runners = runners
        self.callback(lambda: None if self._is_saved else self._keep())

    def run(self, names: Sequence[str]) -> None:
        """Build and time the configs with these names, and record their trials."""
        started = time.monotonic()
        for done, trial in enumerate(self._trials(names, self._runners), 1):
            self._record(trial)
            left_s = (time.monotonic() - started) / done * (len(names) - done)
            estimate = f"; about {left_s:.0f} s left" if self._jobs <= done < len(names) else ""
            self._say(f"[{done}/{len(names)}] {trial.label}: {trial.outcome()}{estimate}")

    def decide(self) -> None:
        """Time the fastest few side by side, since a GPU drifts from one config to the next."""
        while not self.found.final_us.keys() >= set(names := self._finalists()):
            self._say(f"timing the best {len(names)} side by side")
            missing = [name for name in names if name not in self._libraries]
            if self._record_failures(self._trials(missing, None), "built"):
                continue
            timing = self._ask_runner(names)
            if isinstance(timing, Timing):
                self.found.final_us = timing.times_us
                self._keep()
                continue
            # One that passed before has a race, perhaps. Longer runs alone may tell which.
            again = (self._timed(self.found.trials[n], self._ask_runner([n])) for n in names)
            if not self._record_failures(again, "timed"):
                message = (
                    f"the best configs each pass alone, but failed side by side: {timing.detail}"
                )
                warnings.warn(message, DataWarning, stacklevel=3)
                return

    def _finalists(self) -> list[str]:
        times_us = {t.config: t.time_us or 0.0 for t in within(self.found, self._space).ranked()}
        best = sorted(times_us, key=times_us.__getitem__)[:_FINALISTS]
        close = [name for name in best if times_us[name] <= _FINAL_MARGIN * times_us[best[0]]]
        if len(close) > 1:
            return close
        if self.found.final_us.keys() & (times_us.keys() - set(close)):  # since overtaken
            self.found.final_us = {}
            self._keep()
        return []

    def _ask_runner(self, names: Sequence[str]) -> Timing | Failure:
        """Time these configs side by side, on one GPU."""
        assert self._runners is not None
        limit_s = self._timeout_s * len(names)
        return _outcome(self._runners.call(limit_s, "time", *self._to_time(names, None, 0)))

    def _record_failures(self, trials: Iterable[Trial], passed: Status) -> bool:
        failed = [trial for trial in trials if trial.status != passed]
        for trial in failed:
            self._record(trial)
            self._say(f"{trial.label}: {trial.outcome()}")
        return bool(failed)

    def _trials(self, names: Sequence[str], runners: Pool | None) -> Iterator[Trial]:
        if not names:
            return
        service, to_run = pack(self._builder, "make_kernel"), self._runners is not None
        builders = self._host.builders(service, min(self._jobs, len(names)))
        for name in names:
            trial, config = (
                Trial(name, self._space.label(name), "failed"),
                self._space.configs[name],
            )
            builders.submit(trial, self._build_timeout_s, "build", trial, config, to_run)
        pools, ready = [builders], collections.deque[Trial]()
        if runners is not None:
            pools.append(runners)
            for _ in runners.workers:  # so that they load while the first configs compile
                runners.submit(None, START_S, "describe_case")
        for pool, trial, answer in answers(pools):
            if pool is builders:
                built = self._built(trial, answer)
                if runners is not None and built.status == "built":
                    ready.append(built)
                else:
                    yield built
            elif trial is not None:
                yield self._timed(trial, _outcome(answer))
            while runners is not None and ready and len(runners) < len(runners.workers):
                built, running = ready.popleft(), sum(it.is_running for it in builders.workers)
                arguments = self._to_time([built.config], _ROUNDS_ALONE, running)
                runners.submit(built, self._timeout_s, "time", *arguments)

    def _built(self, trial: Trial, answer: tuple[Trial, bytes | None] | WorkerLost) -> Trial:
        """A builder's trial. Its build is kept here, so that it outlives the builder's node."""
        if isinstance(answer, WorkerLost):
            lost, detail = Failure.of_worker(answer), f"while building: {answer.detail}"
            return dataclasses.replace(lost, status="failed", detail=detail).ending(trial)
        trial, pickled = answer
        if pickled is not None:
            self._libraries[trial.config] = self._folder / str(len(self._libraries))
            self._libraries[trial.config].write_bytes(pickled)
        return trial

    def _to_time(
        self, names: Sequence[str], rounds: int | None, builders: int
    ) -> tuple[object, ...]:
        """The arguments of `Runner.time`. On this machine, we and our builders share its GPU."""
        builds = {n: (self._space.configs[n], self._libraries[n].read_bytes()) for n in names}
        return builds, rounds, 0 if self._host.is_remote else 1 + builders

    def _timed(self, trial: Trial, timing: Timing | Failure) -> Trial:
        if isinstance(timing, Failure):
            return timing.ending(trial)
        for warning in timing.warnings:
            if (kind := "".join(filter(str.isalpha, warning))) not in self._warned:
                self._warned.add(kind)
                warnings.warn(warning, DataWarning, stacklevel=5)
        time_us = timing.times_us[trial.config]
        return dataclasses.replace(trial, status="timed", time_us=time_us)

    def _record(self, trial: Trial) -> None:
        self.found.trials[trial.config], self._is_saved = trial, False
        if time.monotonic() >= self._next_save_s:
            self._keep()

    def _keep(self) -> None:
        started = time.monotonic()
        if self.path and not store.keep(self.found, self.path):
            self.path = None
        self._is_saved = True
        self._next_save_s = started + (time.monotonic() - started) / _MOST_SAVING_SHARE

    def _say(self, message: str) -> None:
        if self._progress:
            print(text.printable(message), file=sys.stderr, flush=True)


def _outcome(answer: Timing | Failure | WorkerLost) -> Timing | Failure:
    return Failure.of_worker(answer) if isinstance(answer, WorkerLost) else answer


def within(found: Tuning, space: Space) -> Tuning:
    """The results for this space's configs alone; a file may also hold those of earlier spaces."""
    trials = {
        name: dataclasses.replace(found.trials[name], label=space.label(name))
        for name in space.configs
        if name in found.trials
    }
    final_us = {name: time_us for name, time_us in found.final_us.items() if name in trials}
    return dataclasses.replace(found, trials=trials, final_us=final_us)
