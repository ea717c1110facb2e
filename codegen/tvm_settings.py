"""What TVM's own compile callback obeys: the environment, or in tvm_tirx a `backend_config`."""

import contextlib
import contextvars
import dataclasses
import json
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tirx_prof.support.errors import Error

FAST_MATH = "--use_fast_math"
_MODE = "TVM_CUDA_COMPILE_MODE"
_REGISTER_LEVEL = "TVM_CUDA_PTXAS_REG_LEVEL"
_PTXAS_FLAGS = "TVM_CUDA_PTXAS_EXTRA_OPTS"
_NVRTC_FLAGS = "TVM_CUDA_NVRTC_EXTRA_OPTS"
_HIGHEST_REGISTER_LEVEL, _PTXAS_REGISTER_LEVEL = 10, 5  # the defaults of TVM and of ptxas
_LEVEL_FLAG = re.compile(r"--register-usage-level=(\d+)")
_REPORTS = ("-v", "--warn-on-local-memory-usage")  # our own report has what these print

_pinned: contextvars.ContextVar["TvmSettings | None"] = contextvars.ContextVar(
    "tvm_settings", default=None
)


@dataclass(frozen=True)
class TvmSettings:
    """What the program asks of a compilation. The defaults are TVM's.

    `by_nvrtc` is for building again what TVM's NVRTC has built: nvcc often gives other code. It
    holds only if ptxas is of NVRTC's release.
    """

    fast_math: bool = True
    register_level: int = _HIGHEST_REGISTER_LEVEL
    flags: tuple[str, ...] = ()
    ptxas_flags: tuple[str, ...] = ()
    dump_folder: Path | None = None
    by_nvrtc: bool = False

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Compile with these settings in the block, whatever the environment has become."""
        token = _pinned.set(self)
        try:
            yield
        finally:
            _pinned.reset(token)


def current_settings() -> TvmSettings:
    """The pinned settings, or else the environment's. A bad value raises an `Error`."""
    if pinned := _pinned.get():
        return pinned
    mode = os.environ.get(_MODE, "nvrtc").lower()
    if mode not in ("nvrtc", "nvcc"):
        raise Error(f"{_MODE} is nvrtc or nvcc, not {os.environ[_MODE]!r}")
    level, ptxas_flags = _register_level(), flags_in(_PTXAS_FLAGS)
    if mode == "nvrtc":
        return TvmSettings(True, level, flags_in(_NVRTC_FLAGS), ptxas_flags)
    dump = os.environ.get("TVM_KERNEL_DUMP")
    is_debug = os.environ.get("TVM_KERNEL_DEBUG") == "1"
    return TvmSettings(
        fast_math=not os.environ.get("TVM_CUDA_NVCC_NO_FAST_MATH"),
        register_level=level,
        flags=("-lineinfo",) * bool(dump) + ("-G",) * is_debug,
        # TVM hands them to nvcc as one list with commas.
        ptxas_flags=tuple(part for flag in ptxas_flags for part in flag.split(",")),
        dump_folder=Path(dump) if dump else None,
    )


def settings_for_rebuild(backend_config: str | None = None) -> TvmSettings:
    """The present settings, to pin for a later build of the same kernel, which dumps nothing."""
    return dataclasses.replace(settings_of(backend_config), dump_folder=None)


def settings_of(backend_config: str | None) -> TvmSettings:
    """The settings in the JSON of a `backend_config`; without one, the current ones."""
    if backend_config is None:
        return current_settings()
    config = _cuda_part(backend_config)
    flags = config.get(config.get("compiler", "nvrtc"), [FAST_MATH])
    ptxas_flags = config.get("ptxas", [f"--register-usage-level={_HIGHEST_REGISTER_LEVEL}"])
    levels = [int(found[1]) for flag in ptxas_flags if (found := _LEVEL_FLAG.fullmatch(flag))]
    return TvmSettings(
        fast_math=FAST_MATH in flags,
        register_level=levels[-1] if levels else _PTXAS_REGISTER_LEVEL,
        flags=tuple(flag for flag in flags if flag != FAST_MATH),
        ptxas_flags=tuple(
            flag for flag in ptxas_flags if flag not in _REPORTS and not _LEVEL_FLAG.fullmatch(flag)
        ),
    )


def arch_in(backend_config: str | None) -> str | None:
    """The architecture that the JSON of a `backend_config` names, if any."""
    return _cuda_part(backend_config).get("arch")


def _cuda_part(backend_config: str | None) -> dict[str, Any]:
    return dict(json.loads(backend_config or "{}").get("cuda", {}))


def flags_in(variable: str) -> tuple[str, ...]:
    """The words of an environment variable, split as a shell would."""
    try:
        return tuple(shlex.split(os.environ.get(variable, "")))
    except ValueError as error:
        raise Error(f"{variable} is not a list of flags: {str(error).lower()}") from None


def _register_level() -> int:
    level = os.environ.get(_REGISTER_LEVEL, "").strip() or str(_HIGHEST_REGISTER_LEVEL)
    if not level.isdecimal() or int(level) > _HIGHEST_REGISTER_LEVEL:
        raise Error(f"{_REGISTER_LEVEL} is from 0 to {_HIGHEST_REGISTER_LEVEL}, not {level!r}")
    return int(level)
