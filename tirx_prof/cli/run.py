"""`tirx-prof run`: checks its flags, and then becomes `python SCRIPT`, with a hook at start-up."""

import argparse
import contextlib
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tirx_prof.capture.model import MAX_LANES
from tirx_prof.cli.script import STDOUT, RunOptions
from tirx_prof.cupti.metrics import check_metrics
from tirx_prof.cupti.presets import DEFAULT_PRESET, PRESETS
from tirx_prof.probes.options import MODES, ProbeOptions
from tirx_prof.session.selection import DEFAULT_MAX_KERNELS, Selection
from tirx_prof.support.errors import Error
from tirx_prof.support.files import check_writable
from tirx_prof.support.job import rank_of_job
from tirx_prof.support.ranges import parse_ranges

_STARTUP = Path(__file__).with_name("startup")


def add_commands(commands: Any) -> None:
    """Add it to the command's parser."""
    run = commands.add_parser(
        "run",
        help="profile an unmodified script: all its GPU work, and the inside of TVM's kernels",
        usage="tirx-prof run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        allow_abbrev=False,
    )
    run.add_argument("-o", "--output", metavar="OUT", help="default: SCRIPT's name with .tirxprof")
    run.add_argument("--kernel", action="append", metavar="NAME", help="or a pattern: 'gemm*'")
    run.add_argument("--launch", default="1", metavar="N", help="of each kernel: 3, 1-4,10 or all")
    run.add_argument("--blocks", metavar="N", help="such as 0-131; default: all")
    run.add_argument("--mode", choices=MODES, default="trace")
    sites = "a kind of site, part of its name, or FILE:LINE"
    run.add_argument("--include", action="append", metavar="SITE", help=sites)
    run.add_argument("--exclude", action="append", metavar="SITE")
    run.add_argument("--lanes", choices=("warp",), help="default: one for each role of a warpgroup")
    run.add_argument(
        "--max-overhead",
        type=_percent,
        metavar="PERCENT",
        help="if probes cost more, sum the sites over several replays, with no timeline",
    )
    run.add_argument("--hang-timeout", type=float, metavar="SECONDS", help="end a wait this long")
    run.add_argument(
        "--counters",
        metavar="PRESET",
        nargs="?",
        const=DEFAULT_PRESET,
        help="or metrics, to count beside those that the findings need",
    )
    run.add_argument("--stalls", action="store_true", help="PC samples, which every replay takes")
    run.add_argument("--no-replay", action="store_true", help="run each launch once; only time it")
    run.add_argument("--no-experiments", action="store_true", help="do not measure the gains")
    run.add_argument(
        "--force-replay", action="store_true", help="even kernels that talk to the host or a peer"
    )
    run.add_argument(
        "--max-kernels",
        type=int,
        default=DEFAULT_MAX_KERNELS,
        metavar="N",
        help="the most to examine; default: %(default)s",
    )
    run.add_argument(
        "--json",
        nargs="?",
        const=STDOUT,
        metavar="FILE.json",
        help="the report; default: to stdout",
    )
    run.add_argument("--quiet", action="store_true", help="print no progress and no report")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(run=_run)


def _percent(word: str) -> float:
    """The fraction that a word such as "2" or "2%" stands for."""
    with contextlib.suppress(ValueError):
        if (percent := float(word.removesuffix("%"))) > 0:
            return percent / 100
    raise argparse.ArgumentTypeError(f"it is a percentage above 0, such as 2, not {word!r}")


def with_defaults_named(parser: argparse.ArgumentParser, argv: Sequence[str]) -> list[str]:
    """The command line, with a flag's default spelled out where the script follows the flag."""
    words = list(argv)
    for at, word in enumerate(words[:-1] if words[:1] == ["run"] else ()):
        if word in ("--counters", "--json"):
            before, following = parser.parse_args(words[:at]), words[at + 1]
            if before.script or before.module is not None:
                break  # it is the script's own flag
            if word == "--json":
                words[at] += "" if following.endswith(".json") else f"={STDOUT}"
            elif following.endswith(".py") or (
                following not in PRESETS and os.path.exists(following)
            ):
                words[at] += f"={DEFAULT_PRESET}"
    return words


def _run(arguments: argparse.Namespace) -> NoReturn:
    is_module = arguments.module is not None
    # argparse ends a flag's remainder at "--", and hands the rest to the positional one.
    argv = [*(arguments.module or ()), *arguments.script]
    argv = argv[argv[:1] == ["--"] :]
    if not argv:
        raise Error("name a script, or a module after -m")
    if not is_module and not Path(argv[0]).exists():
        raise Error(f"there is no script {argv[0]}")
    selection = _selection(arguments)
    name = argv[0] if is_module else Path(argv[0]).resolve().stem
    output, json = _own_file(arguments.output or f"{name}.tirxprof", argv[0]), arguments.json
    if json not in (None, STDOUT):
        json = str(_own_file(json, argv[0]))
    lead = ["-m"] if is_module else ["--"] * argv[0].startswith("-")
    _become_python([*lead, *argv], RunOptions(selection, output, arguments.quiet, json))


def _own_file(name: str, script: str) -> Path:
    """A file that this process can write; in a job, its name has the rank."""
    path = Path(name).absolute()
    if (rank := rank_of_job()) is not None:
        path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
    if path.resolve() == Path(script).resolve():
        raise Error(f"{path} is the script; choose another name")
    check_writable(path)
    return path


def _become_python(argv: list[str], options: RunOptions) -> NoReturn:
    """Replace this process, so that the script finds nothing imported and nothing changed."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise Error("run starts through sitecustomize, which Python's -E, -I and -S turn off")
    flags = sys.orig_argv[1 : -len(sys.argv)]  # Python's own, such as -u
    environment = dict(os.environ)
    if b"LC_CTYPE=" not in Path("/proc/self/environ").read_bytes():
        environment.pop("LC_CTYPE", None)  # Python set it, in the C locale
    environment["TIRX_PROF_RUN"] = pickle.dumps(options).hex()
    own = [environment["PYTHONPATH"]] if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join([str(_STARTUP), *own])
    command = [sys.executable, *flags[: len(flags) - (flags[-1:] == ["-m"])], *argv]
    os.execve(sys.executable, command, environment)


def _selection(arguments: argparse.Namespace) -> Selection:
    timeout, blocks = arguments.hang_timeout, None
    if timeout is not None and not 0 < timeout < 1e9:
        raise Error(f"--hang-timeout is a positive number of seconds, not {timeout}")
    if "" in (*(arguments.include or ()), *(arguments.exclude or ())):
        raise Error("--include and --exclude take a kind of site, part of its name, or FILE:LINE")
    if arguments.no_replay and arguments.stalls:
        raise Error("--stalls needs replay, which --no-replay switches off")
    if arguments.counters not in (None, *PRESETS):
        check_metrics(arguments.counters)
    if arguments.blocks is not None:
        ranges = parse_ranges(arguments.blocks, "--blocks", 0)
        if len(ranges) > 1 and sum(map(len, ranges)) > MAX_LANES:
            raise Error(f"--blocks names more than {MAX_LANES} blocks")
        blocks = ranges[0] if len(ranges) == 1 else [block for part in ranges for block in part]
    return Selection(
        kernels=arguments.kernel or (),
        launches=parse_ranges(arguments.launch, "--launch", 1),
        blocks=blocks,
        probes=ProbeOptions(
            arguments.mode, True, arguments.include, arguments.exclude, arguments.lanes, timeout
        ),
        counters=arguments.counters,
        replay=not arguments.no_replay,
        experiments=not arguments.no_experiments,
        force_replay=arguments.force_replay,
        max_kernels=arguments.max_kernels,
        max_overhead=arguments.max_overhead,
    )
