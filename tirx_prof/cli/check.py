"""`tirx-prof check`: the findings for a script's kernels that need no GPU."""

import argparse
import dataclasses
import fnmatch
import json
import sys
import typing
from pathlib import Path
from typing import Any

from tirx_prof.analysis.finding import FindingKind
from tirx_prof.support import text
from tirx_prof.support.errors import Error
from tirx_prof.support.gpu import DEFAULT_ARCH, capability
from tirx_prof.support.terminal import USER_ERROR, print_verdict


def add_commands(commands: Any) -> None:
    """Add it to the command's parser."""
    check = commands.add_parser(
        "check",
        help="find the faults of a script's kernels without a GPU",
        usage="tirx-prof check [options] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    check.add_argument("--arch", help=f"where the script names none; default {DEFAULT_ARCH}")
    check.add_argument("--kernel", action="append", metavar="NAME", help="or a pattern: 'gemm*'")
    check.add_argument("--size", action="append", metavar="NAME=N", help="a symbolic size's value")
    kinds = typing.get_args(FindingKind)
    check.add_argument(
        "--ignore", action="append", choices=kinds, metavar="KIND", help="of finding"
    )
    check.add_argument("--json", action="store_true")
    check.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    check.set_defaults(run=_check)


def _check(arguments: argparse.Namespace) -> int:
    argv = arguments.script[arguments.script[:1] == ["--"] :]
    if not argv or not Path(argv[0]).is_file():
        raise Error(f"there is no script {argv[0]}" if argv else "name a script")
    capability(DEFAULT_ARCH if arguments.arch is None else arguments.arch)
    sizes = dict(map(_size, arguments.size or ()))

    from tirx_prof.cli.check_script import kernels_of
    from tirx_prof.session.check import diagnose_builds

    found = kernels_of(argv, arguments.arch, _say)
    builds = {(it.cuda, it.arch): it for it in found.builds}.values()
    kernels = [(build, name) for build in builds for name in build.signatures]
    if not kernels:
        raise Error(f"{argv[0]} built no kernel, and has none among its globals")
    patterns = [it + end for it in arguments.kernel or ["*"] for end in ("", "_kernel")]
    chosen = [it for it in kernels if any(fnmatch.fnmatchcase(it[1], one) for one in patterns)]
    if not chosen:
        names = ", ".join(dict.fromkeys(name for _, name in kernels))
        raise Error(f"no kernel matches {' or '.join(arguments.kernel)}; there are: {names}")
    diagnosis, ignored = diagnose_builds(chosen, sizes), arguments.ignore or ()
    kept = (
        dataclasses.replace(it, findings=tuple(f for f in it.findings if f.kind not in ignored))
        for it in diagnosis.kernels
    )
    shown = dataclasses.replace(diagnosis, kernels=tuple(kept))
    report = json.dumps(shown.to_dict(), indent=1) if arguments.json else shown
    code = print_verdict(report, failed=len(shown) > 0)
    if len(shown) < len(diagnosis):
        _say(f"--ignore left out {len(diagnosis) - len(shown)} of {len(diagnosis)} findings")
    return USER_ERROR if found.failed else code


def _size(word: str) -> tuple[str, int]:
    name, _, value = word.partition("=")
    try:
        return name, int(value)
    except ValueError:
        raise Error(f"--size takes a name and a number, such as n=4096, not {word!r}") from None


def _say(message: str) -> None:
    print(f"tirx-prof: {text.printable(message)}", file=sys.stderr)
