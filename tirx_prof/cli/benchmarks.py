"""`tirx-prof bench` and `tirx-prof compare`."""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

from tirx_prof.support.terminal import print_verdict, threshold_percent

_INSTALLATION = str(Path(__file__).parents[2])
_NAMES = (
    *("gemm", "attention", "model", "overhead", "auto", "host"),
    *("export", "report", "recording", "runner", "calibrate", "diagnosis", "survey"),
)


def add_commands(commands: Any) -> None:
    """Add `bench` and `compare` to the subcommands."""
    bench = commands.add_parser("bench", help="run a benchmark, as python -m bench.NAME does")
    bench.add_argument("name", choices=_NAMES)
    bench.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    bench.set_defaults(run=_bench)

    compare = commands.add_parser("compare", help="two benchmark results; exits 1 on a regression")
    compare.add_argument("old", metavar="OLD.json")
    compare.add_argument("new", metavar="NEW.json")
    compare.add_argument("--threshold", default="3", metavar="PERCENT", help="default: 3")
    compare.add_argument(
        "--relative-to", metavar="REFERENCE", help="compare ratios to it, not times"
    )
    compare.set_defaults(run=_compare)


def _bench(arguments: argparse.Namespace) -> int:
    argv, path = sys.argv, sys.path[:]
    sys.argv = [arguments.name, *arguments.arguments]
    sys.path.insert(0, _INSTALLATION)  # a user's own bench.py would hide our package of that name
    try:
        program = importlib.import_module(f"bench.{arguments.name}")
        if hasattr(program, "__path__"):
            program = importlib.import_module(f"{program.__name__}.__main__")
        return int(program.main())
    finally:
        sys.argv, sys.path[:] = argv, path


def _compare(arguments: argparse.Namespace) -> int:
    from tirx_prof.timing.compare import compare
    from tirx_prof.timing.report import load_report

    percent = threshold_percent(arguments.threshold)
    old, new = load_report(arguments.old), load_report(arguments.new)
    comparison = compare(old, new, percent / 100, arguments.relative_to)
    verdict = f"{len(comparison.regressions)} regression(s) past {percent:g}%"
    return print_verdict(f"{comparison}\n{verdict}", failed=bool(comparison.regressions))
