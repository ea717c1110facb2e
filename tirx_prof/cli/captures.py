"""`tirx-prof report` and `tirx-prof export`."""

import argparse
import csv
import json
import warnings
from pathlib import Path
from typing import Any

from tirx_prof.capture import Capture, load
from tirx_prof.codegen.errors import Error
from tirx_prof.codegen.files import check_writable
from tirx_prof.errors import DataWarning
from tirx_prof.export import WRITERS
from tirx_prof.readings.listing import LEVELS
from tirx_prof.trace.capture_file import is_capture_file
from tirx_prof.trace.raw_layout import LAYOUTS

SAMPLE_NAME = "sample"
SAMPLE = Path(__file__).with_name("sample.tirxprof")


def add_commands(commands: Any) -> None:
    """Add both to the command's parser."""
    report = commands.add_parser("report", help="time for each role and region")
    add_input_arguments(report)
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument("--csv", action="store_true")
    form.add_argument("--stalls", choices=LEVELS, help="only the samples, at this level")
    report.set_defaults(run=_report)

    export = commands.add_parser("export", help="write a timeline for Perfetto")
    add_input_arguments(export)
    export.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help=".pftrace, .json for Chrome, or .tirxprof",
    )
    export.add_argument("--writer", choices=WRITERS, help="default: by the name of OUT")
    export.set_defaults(run=_export)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that `open_capture` reads."""
    parser.add_argument(
        "file",
        metavar="FILE",
        help=f"a capture, a raw .npy or .pt buffer, or '{SAMPLE_NAME}' for ours",
    )
    parser.add_argument("--names", metavar="A,B,C", help="a raw buffer's events, from id 0")
    parser.add_argument("--layout", choices=("auto", *LAYOUTS), default="auto")


def input_path(arguments: argparse.Namespace) -> Path:
    """The file that is meant."""
    path = Path(arguments.file)
    return SAMPLE if arguments.file == SAMPLE_NAME and not path.is_file() else path


def open_capture(arguments: argparse.Namespace) -> Capture:
    """A saved capture, or one from a raw buffer."""
    path = input_path(arguments)
    if is_capture_file(path):
        if arguments.names is not None or arguments.layout != "auto":
            raise Error(f"{path} is a capture, which has its own names and layout")
        return load(path)
    names = None
    if arguments.names is not None:
        line = " ".join(arguments.names.splitlines())
        names = [name.strip() for name in next(csv.reader([line], skipinitialspace=True))]
    return Capture.from_buffer(path, names, layout=arguments.layout)


def _report(arguments: argparse.Namespace) -> None:
    with warnings.catch_warnings():
        if not (arguments.json or arguments.csv):
            warnings.simplefilter("ignore", DataWarning)  # the table ends with them
        capture = open_capture(arguments)
    summary = capture.summary()
    if arguments.stalls:
        if capture.samples is None:
            raise Error("this capture has no samples; take it with stalls=True or --stalls")
        print(capture.samples.listing(arguments.stalls))
    elif arguments.json:
        print(json.dumps(summary.to_dict(), indent=1))
    elif arguments.csv:
        print(summary.to_csv(), end="")
    else:
        parts = (summary, capture.counters, capture.samples)
        print(*(part for part in parts if part is not None), sep="\n\n")


def _export(arguments: argparse.Namespace) -> None:
    output = Path(arguments.output)
    check_writable(output)
    if output.resolve() == input_path(arguments).resolve():
        raise Error(f"{output} is the input; choose another name")
    capture, suffix = open_capture(arguments), output.suffix.lower()
    if suffix == ".tirxprof":
        capture.save(output)
    else:
        capture.to_perfetto(
            output, writer=arguments.writer or ("chrome" if suffix == ".json" else "native")
        )
