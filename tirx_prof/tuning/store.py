"""Where the results of a search are kept: one file for each GPU, source and problem."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import inspect
import linecache
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tirx_prof.codegen import cache
from tirx_prof.codegen.toolchain import find_toolchain
from tirx_prof.codegen.tvm_settings import TvmSettings, settings_for_rebuild
from tirx_prof.support.errors import DataWarning, Error
from tirx_prof.tuning.results import Trial, Tuning, load_tuning
from tirx_prof.workers.cluster import NODE_LOST

_KEY_VERSION = 1  # raise it when the results of earlier releases no longer hold


def path_for(blank: Tuning, functions: Iterable[Any]) -> Path:
    """The file for a search, which depends on the compiler and on the functions' source."""
    tools = [find_toolchain().version, _KEY_VERSION]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        tools.append(importlib.metadata.version("apache-tvm"))
    if (settings := settings_for_rebuild()) != TvmSettings():
        tools.append(repr(settings))
    key = cache.cache_key(vars(blank), tools, [_source(function) for function in functions])
    name = re.sub(r"\W+", "-", blank.kernel, flags=re.ASCII).strip("-")[:60]
    return cache.cache_folder() / cache.TUNING_FOLDER / f"{name}-{key}.json"


def is_settled(trial: Trial, timeout_s: float, build_timeout_s: float) -> bool:
    """Whether a trial would end the same way again: not with another limit, memory or node."""
    if trial.timeout_s is not None:
        limit_s = timeout_s if trial.status == "hung" else build_timeout_s
        return math.isclose(trial.timeout_s, limit_s, rel_tol=1e-5)
    return not trial.out_of_memory and NODE_LOST not in trial.detail


def recall(path: Path) -> Tuning | None:
    """The results that an earlier search kept at `path`; None if they are missing or damaged."""
    try:
        return load_tuning(path) if path.exists() else None
    except Error as error:
        warnings.warn(f"{error}; searching anew", DataWarning, stacklevel=3)
        return None


def keep(tuning: Tuning, path: Path) -> bool:
    """Save results and return whether that worked. A failure only costs time, so it only warns."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tuning.save(path)
    except (OSError, Error) as error:
        advice = f"set {cache.CACHE_VARIABLE} to a writable folder"
        warnings.warn(f"results are not kept ({error}); {advice}", DataWarning, stacklevel=4)
        return False
    return True


def name_of(function: Any) -> str:
    """A function's qualified name; for a partial, with its arguments."""
    if isinstance(function, functools.partial):
        return f"{name_of(function.func)}{describe_case([function.args, function.keywords])}"
    return str(getattr(function, "__qualname__", type(function).__name__))


def describe_case(value: Any) -> str:
    """A case as text: its tensors' types, shapes and strides, and its other values."""
    if hasattr(value, "data_ptr"):
        strides = f"/{list(value.stride())}" if hasattr(value, "stride") else ""
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(describe_case, value))})"
    if isinstance(value, Mapping):
        return f"({', '.join(f'{key}={describe_case(item)}' for key, item in value.items())})"
    if callable(value):
        return name_of(value)
    if dataclasses.is_dataclass(value):
        return describe_case({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if " at 0x" in repr(value) or type(value).__name__ == "SimpleNamespace":
        return describe_case(getattr(value, "__dict__", {}))
    return repr(value)


def _source(function: Any) -> str:
    """What identifies a function: its file's text, its place there, and the constants it holds."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    if code is None:  # None, a built-in function, or an object that can be called
        return name_of(function)
    held = [*(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            held.append(cell.cell_contents)
    plain = [value for value in held if isinstance(value, int | float | str)]
    linecache.checkcache(code.co_filename)
    return repr((linecache.getlines(code.co_filename), [*code.co_positions()], plain))
