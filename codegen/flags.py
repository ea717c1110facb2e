"""The command lines of a build: our defaults, TVM's settings, and the caller's flags."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tirx_prof.codegen.tvm_settings import FAST_MATH, TvmSettings, flags_in

LINE_FLAG = "-lineinfo"  # of nvcc, NVRTC and ptxas alike
NVCC_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")

# Fast math and the register level are TVM's own, so numerics and speed match a plain tvm.compile.
_DEFAULTS = {
    "nvcc": ("-O3", FAST_MATH, "--expt-relaxed-constexpr", "--expt-extended-lambda"),
    "nvrtc": (FAST_MATH, "--device-int128", "-default-device"),
}
# Options that nvcc lacks, and does not need: they set what NVRTC declares, or how it parses.
_ONLY_NVRTC = re.compile(
    r"--?(default-device|device-as-default-execution-space|device-(int|float)128|minimal|pch"
    r"|builtin-(move-forward|initializer-list)=\w+)"
)
# What nvcc hands on to ptxas, as `nvcc --dryrun -cubin` shows.
_SWITCHES = {
    **dict.fromkeys((LINE_FLAG, "--generate-line-info"), LINE_FLAG),
    **dict.fromkeys(("-w", "--disable-warnings"), "-w"),
}
_WITH_VALUE = {
    **dict.fromkeys(("-maxrregcount", "--maxrregcount"), "--maxrregcount"),
    **dict.fromkeys(("-fmad", "--fmad"), "--fmad"),
    **dict.fromkeys(("-Ofc", "--Ofast-compile"), "--Ofast-compile"),
}
_DEBUG = ("-g", "--dont-merge-basicblocks", "--return-at-end")


@dataclass(frozen=True)
class Flags:
    """All flags of the frontend, which makes PTX, and of ptxas."""

    frontend: tuple[str, ...]
    ptxas: tuple[str, ...]


def choose_flags(
    frontend: str,
    arch: str,
    settings: TvmSettings,
    flags: Sequence[str],
    ptxas_flags: Sequence[str],
) -> Flags:
    """The flags for "nvcc" or "nvrtc". The caller's come last, so they win."""
    is_nvcc = frontend == "nvcc"
    defaults = [flag for flag in _DEFAULTS[frontend] if settings.fast_math or flag != FAST_MATH]
    tvms = [flag for flag in settings.flags if not (is_nvcc and _ONLY_NVRTC.fullmatch(flag))]
    before, after = (flags_in(name) if is_nvcc else () for name in NVCC_FLAG_VARIABLES)
    own = (f"-arch={arch}", "-v", f"--register-usage-level={settings.register_level}")
    handed_on = _meant_for_ptxas([*before, *tvms, *flags, *after])
    return Flags(
        frontend=(f"-arch={arch.replace('sm', 'compute')}", *defaults, *tvms, *flags),
        ptxas=(*own, *settings.ptxas_flags, *handed_on, *ptxas_flags),
    )


def _meant_for_ptxas(flags: Sequence[str]) -> Iterator[str]:
    """The frontend's flags that nvcc would hand on to ptxas, in ptxas's spelling."""
    words = iter(flags)
    names = set()
    for word in words:
        name, _, value = word.partition("=")
        names.add(name)
        if name in ("-Xptxas", "--ptxas-options"):
            yield from (value or next(words, "")).replace(",", " ").split()
        elif name in _WITH_VALUE:
            yield f"{_WITH_VALUE[name]}={value or next(words, '')}"
        elif name in _SWITCHES:
            yield _SWITCHES[name]
    if names & {"-G", "--device-debug"}:
        yield from (LINE_FLAG,) if names & {"-dopt", "--dopt"} else _DEBUG
