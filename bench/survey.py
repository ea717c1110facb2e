"""Builds, checks and probes every kernel of the installed tirx-kernels, in its first config.

It needs no GPU. Each module runs in a process of its own, and leaves its result in the folder, so a
survey that is interrupted goes on where it stopped.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tirx_prof as tp
from tirx_prof.capture.places import WAITS
from tirx_prof.codegen import ir
from tirx_prof.probes.options import MODES, ProbeOptions, Share
from tirx_prof.session.builds import Builds
from tirx_prof.session.splitting import MOST_REPLAYS
from tirx_prof.support import text
from tirx_prof.support.files import write_text
from tirx_prof.support.job import say_on_stderr
from tirx_prof.support.terminal import run_program

Result = dict[str, Any]
STEPS = ("build", "check", *MODES)
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM)
_PROCESSES = multiprocessing.get_context("forkserver")
_IMPORTED_ONCE = ["torch", "tirx_prof.session.profiling", "tirx_kernels.tirx_lite"]


def survey_module(name: str) -> Result:
    """The steps' results for each function of a module. A step that fails says who is at fault."""
    from tirx_kernels.registry import load_kernel

    try:
        module = load_kernel(name, strict=True)
        arch = os.environ["TIRX_PREPARE_CUDA_ARCH"] = module.KERNEL_META["runtime_cuda_archs"][0]
        config = dict(module.CONFIGS[0])
        label = config.pop("label", "")
        source, kernels = _kernels_of(module, config)
    except Exception as error:  # the module's own, such as for want of a GPU or of another package
        return {"unavailable": _first_line(error)}
    steps: dict[str, Callable[[Any], Result]] = {
        "build": lambda it: _spills(tp.build(it, arch)),
        "check": lambda it: {"findings": [finding.kind for finding in tp.check(it, arch)]},
        "trace": lambda it: _probes(tp.profile(it, "trace", True, arch)),
        "summary": lambda it: _probes(tp.profile(it, "summary", True, arch)),
    }
    found = [{step: _attempt(run, kernel) for step, run in steps.items()} for kernel in kernels]
    for kernel, it in zip(kernels, found, strict=True):
        if all(it[mode].get("added_spill_bytes") for mode in MODES):
            it["split"] = _attempt(functools.partial(_split, arch=arch), kernel)
    return {"arch": arch, "config": label, "source": source, "functions": found}


def _kernels_of(module: Any, config: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """A module's kernels, and which function gave them: some make theirs only to compile them."""
    try:
        return "get_kernel", list(_flattened(module.get_kernel(**config)))
    except Exception:
        builds = Builds()
        with builds.recording():
            module.prepare_bench(**config)
        if not builds.seen:
            raise
        return "prepare_bench", [it.lowering.module for it in builds.seen if it.lowering]


def _flattened(kernels: Any) -> Iterator[Any]:
    if isinstance(kernels, Mapping | list | tuple):
        for inner in kernels.values() if isinstance(kernels, Mapping) else kernels:
            yield from _flattened(inner)
    elif kernels is not None:
        yield ir.as_module(kernels)


def _attempt(step: Callable[[Any], Result], kernel: Any) -> Result:
    started = time.monotonic()
    with warnings.catch_warnings(record=True, action="always", category=tp.CompileWarning) as said:
        try:
            result = step(kernel)
        except tp.Error as error:
            is_ours = error.__cause__ is not None  # a pass has raised something else
            result = {"crashed" if is_ours else "refused": _first_line(error)}
        except Exception as error:
            result = {"crashed": _first_line(error)}
    told = [str(it.message) for it in said if it.category is tp.CompileWarning]
    return result | {"warnings": told, "seconds": round(time.monotonic() - started, 1)}


def _spills(built: tp.Artifact) -> Result:
    return {"spill_bytes": sum(it.spill_store_bytes for it in built.resources.values())}


def _probes(profiled: tp.Profiled) -> Result:
    costs = profiled.disturbance.values()
    return {
        "waits": sum(place.kind in WAITS for place in profiled.places),
        "sites": len(profiled.places),
        "skipped": len(profiled.skipped),
        "roles": sorted({it.partition(" (")[0] for it in profiled._probed.instrumented.roles}),
        "added_spill_bytes": sum(
            max(it.profiled.spill_bytes - it.plain.spill_bytes, 0) for it in costs
        ),
    }


def _split(kernel: Any, arch: str) -> Result:
    """Of the splits that `run` tries, the fewest replays whose probes add no spills; or 0."""

    def spills(share: Share) -> bool:
        options = ProbeOptions("summary", auto=True, share=share)
        profiled = tp.Profiled(kernel, "summary", arch, (), (), options)
        return bool(_probes(profiled)["added_spill_bytes"])

    counts = (1 << power for power in range(1, MOST_REPLAYS.bit_length()))
    fitting = (n for n in counts if not any(spills(Share(first, n)) for first in range(n)))
    return {"replays": next(fitting, 0)}


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _write_result(name: str, file: Path) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        write_text(file, json.dumps(survey_module(name), indent=1))


def _run_apart(name: str, file: Path, timeout_s: float) -> None:
    process = _PROCESSES.Process(target=_write_result, args=(name, file), daemon=True)
    process.start()
    process.join(timeout_s)
    code = process.exitcode
    process.kill()
    if code is None or (code < 0 and -code not in _INTERRUPTIONS):
        cause = f"it took over {timeout_s:g} s" if code is None else f"it died of signal {-code}"
        write_text(file, json.dumps({"crashed": cause}))
    say_on_stderr(f"surveyed {name}" if file.exists() else f"{name} was interrupted")


def outcome(result: Result) -> tuple[str, str]:
    """The worst that has happened to a module, and its cause."""
    functions = result.get("functions", ())
    steps = [step for it in functions for step in it.values()]
    for state in ("crashed", "unavailable", "refused"):
        if cause := next((it[state] for it in (result, *steps) if state in it), None):
            return state, cause
    spilling = [it for it in steps if it.get("added_spill_bytes")]
    if any(not any("spill" in warning for warning in it["warnings"]) for it in spilling):
        return "crashed", "the probes add spills, and no warning says so"
    if replays := [it["split"]["replays"] for it in functions if "split" in it]:
        if not all(replays):
            return "spills", f"even in {MOST_REPLAYS} replays, and a warning says so"
        return "no spills in several replays", f"it takes {max(replays)}"
    return "no spills in one of the modes" if spilling else "no spills in either mode", ""


def report(results: Mapping[str, Result]) -> str:
    """A row for each module, the causes of what failed, and the counts."""

    def row(name: str, functions: list[Result]) -> list[str]:
        def total(step: str, field: str) -> str:
            values = [it[step].get(field) for it in functions]
            return "-" if None in values else f"{sum(values):.0f}"

        roles = sorted({role for it in functions for role in it["trace"].get("roles", ())})
        findings = sum(len(it["check"].get("findings", ())) for it in functions)
        return [
            *(name, ", ".join(roles), total("trace", "sites"), total("trace", "skipped")),
            *(str(findings), total("build", "spill_bytes")),
            *(total(mode, "added_spill_bytes") for mode in MODES),
            "/".join(total(step, "seconds") for step in STEPS),
        ]

    header = ["kernel", "roles", "sites", "skipped", "findings", "own spills"]
    header += [*(f"+{mode}" for mode in MODES), f"seconds: {'/'.join(STEPS)}"]
    rows = [row(name, it["functions"]) for name, it in results.items() if "functions" in it]
    outcomes = {name: outcome(it) for name, it in results.items()}
    causes = [f"{name}: {state}: {cause}" for name, (state, cause) in outcomes.items() if cause]
    counts = collections.Counter(state for state, _ in outcomes.values())
    tally = "; ".join(f"{state}: {count}" for state, count in counts.most_common())
    return "\n".join(
        [text.table(header, rows, left=2), *causes, f"{len(results)} kernels; {tally}"]
    )


def _survey(flags: argparse.Namespace) -> int:
    if not importlib.util.find_spec("tirx_kernels"):
        raise tp.Error("the survey needs the package tirx-kernels: pip install tirx-kernels")
    folder: Path = flags.folder
    from tirx_kernels.registry import kernel_index

    known, patterns = sorted(kernel_index()), flags.kernels or ["*"]
    if unmatched := [it for it in patterns if not fnmatch.filter(known, it)]:
        raise tp.Error(f"tirx-kernels has no kernel that matches {unmatched[0]!r}")
    if flags.jobs < 1 or not flags.timeout > 0:
        raise tp.Error("--jobs and --timeout must be positive")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise tp.Error(f"cannot make {folder}: {error.strerror}") from None
    files = {n: folder / f"{n}.json" for it in patterns for n in fnmatch.filter(known, it)}
    _PROCESSES.set_forkserver_preload(_IMPORTED_ONCE)
    pool = ThreadPoolExecutor(flags.jobs)
    try:
        left = [name for name, file in files.items() if not file.exists()]
        list(pool.map(lambda name: _run_apart(name, files[name], flags.timeout), left))
    finally:
        pool.shutdown(cancel_futures=True)
    results = {name: _read(file) for name, file in files.items()}
    print(report(results))
    return int(any(outcome(it)[0] == "crashed" for it in results.values()))


def _read(file: Path) -> Result:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError) as error:
        raise tp.Error(f"{file} holds no result ({error}); delete it and run again") from None


def main() -> int:
    """Run the survey; the exit code is 1 if tirx-prof has crashed on a kernel."""
    parser = argparse.ArgumentParser(prog="python -m bench.survey", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results; those that are there are kept")
    parser.add_argument("--kernels", nargs="+", metavar="NAME", help="or patterns: 'deepgemm*'")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each kernel")
    flags = parser.parse_args()
    return run_program(lambda: _survey(flags))


if __name__ == "__main__":
    sys.exit(main())
