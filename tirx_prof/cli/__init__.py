"""The `tirx-prof` command. Each subcommand imports only what it needs, to start quickly."""

import argparse
import sys
from collections.abc import Sequence

from tirx_prof import __version__
from tirx_prof.cli import benchmarks, cache, captures, check, diff, doctor, metrics, run, view
from tirx_prof.support.terminal import run_program


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command; returns its exit code."""
    parser = argparse.ArgumentParser(prog="tirx-prof", description="Profile and time TIRx kernels.")
    parser.add_argument("--version", action="version", version=f"tirx-prof {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, check, captures, diff, view, benchmarks, metrics, cache, doctor):
        module.add_commands(commands)
    arguments = parser.parse_args(
        run.with_defaults_named(parser, sys.argv[1:] if argv is None else argv)
    )
    return run_program(lambda: arguments.run(arguments))
