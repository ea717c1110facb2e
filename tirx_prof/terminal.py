"""How our programs end: one line for an error or a warning, and no traceback."""

import io
import math
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from tirx_prof import text
from tirx_prof.codegen.errors import Error

USER_ERROR, INTERRUPTED = 2, 130


def run_program(program: Callable[[], int | None]) -> int:
    """The exit code of a program."""

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"warning: {message}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal lacks
    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            code = program() or 0
            sys.stdout.flush()
        except Error as error:
            print("error:", "\n".join(map(text.printable, str(error).split("\n"))), file=sys.stderr)
            return USER_ERROR
        except MemoryError:
            print("error: this input needs more memory than is free", file=sys.stderr)
            return USER_ERROR
        except KeyboardInterrupt:
            return INTERRUPTED
        except OSError as error:
            _abandon_stdout()
            if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has seen enough
                return 0
            print(text.printable(f"error: {error}"), file=sys.stderr)
            return USER_ERROR
    return code


def threshold_percent(argument: str) -> float:
    """The value of `--threshold`."""
    try:
        percent = float(argument.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < math.inf:
        raise Error(f"--threshold is a percentage such as 3, not {argument!r}")
    return percent


def print_verdict(report: object, *, failed: bool) -> int:
    """The exit code. A reader such as `head` that has seen enough does not hide a failure."""
    try:
        print(report, flush=True)
    except BrokenPipeError:
        _abandon_stdout()
    return int(failed)


def _abandon_stdout() -> None:
    """Python would try once more to flush what stdout has refused."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
