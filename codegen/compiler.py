"""CUDA source to PTX to cubin. The cubin is assembled from the very PTX that is kept."""

import dataclasses
import functools
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tirx_prof.codegen import cache, nvrtc
from tirx_prof.codegen.arch import capability
from tirx_prof.codegen.cubin import run_disassembler
from tirx_prof.codegen.errors import CompileError, Error
from tirx_prof.codegen.files import write_text
from tirx_prof.codegen.resources import Resources, parse_ptxas_log
from tirx_prof.codegen.toolchain import Toolchain, find_toolchain, run_tool

SOURCE_NAME, _PTX, _CUBIN, _LOG = "kernel.cu", "kernel.ptx", "kernel.cubin", "ptxas.log"
# Fast math and the register level are TVM's own, so numerics and speed match a plain tvm.compile.
_FRONTEND_FLAGS = {
    "nvcc": ("-O3", "--use_fast_math", "--expt-relaxed-constexpr", "--expt-extended-lambda"),
    "nvrtc": ("--use_fast_math", "--device-int128", "-default-device"),
}
_PTXAS_FLAGS = ("-v", "--register-usage-level=10")
_NVCC_ENVIRONMENT = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
_MOST_ERRORS_SHOWN = 5
LINE_FLAG = "-lineinfo"  # of nvcc, NVRTC and ptxas alike


@dataclass(frozen=True, repr=False)
class Compilation:
    """One translation unit at each stage, and how it was compiled."""

    cuda: str
    ptx: str
    cubin: bytes
    resources: Resources
    arch: str
    compiler: str
    flags: tuple[str, ...]
    ptxas_flags: tuple[str, ...]
    ptxas_log: str
    cached: bool

    @functools.cached_property
    def sass(self) -> str:
        """The disassembly of `cubin`."""
        return run_disassembler(self.cubin)

    def report(self) -> str:
        """Compiler, flags and resources, for people."""
        return (
            f"compiler: {self.compiler}{', from the cache' if self.cached else ''}\n"
            f"flags: {shlex.join(self.flags)}; ptxas {shlex.join(self.ptxas_flags)}\n"
            f"{self.resources}"
        )


def compile_cuda(
    source: str, arch: str, *, flags: Sequence[str] = (), ptxas_flags: Sequence[str] = ()
) -> Compilation:
    """Compile through the disk cache. Extra flags follow the default ones."""
    capability(arch)
    if isinstance(flags, str) or isinstance(ptxas_flags, str):
        raise Error("compiler flags are a list of strings, such as ['-lineinfo']")
    if re.search(r"#include <nvshmemx?\.h>", source):
        raise CompileError("NVSHMEM kernels need a device link; build them with TVM's own callback")
    toolchain = find_toolchain()
    all_flags = (f"-arch={arch.replace('sm', 'compute')}", *_FRONTEND_FLAGS[toolchain.frontend])
    if _tvm_mode() == "nvcc" and os.environ.get("TVM_CUDA_NVCC_NO_FAST_MATH"):
        all_flags = tuple(flag for flag in all_flags if flag != "--use_fast_math")
    all_flags = (*all_flags, *flags)
    all_ptxas_flags = (f"-arch={arch}", *_PTXAS_FLAGS, *ptxas_flags)
    key = cache.cache_key(
        source,
        all_flags,
        all_ptxas_flags,
        toolchain.version,
        nvrtc.version() if toolchain.frontend == "nvrtc" else None,
        [os.environ.get(name) for name in _NVCC_ENVIRONMENT],
    )
    cacheable = not _reads_own_headers(source, flags)
    files = cache.load(key, (_PTX, _CUBIN, _LOG)) if cacheable else None
    cached = files is not None
    if files is None:
        files = _run(source, toolchain, all_flags, all_ptxas_flags)
        if cacheable:
            cache.store(key, files)
    log = files[_LOG].decode()
    return Compilation(
        cuda=source,
        ptx=files[_PTX].decode(),
        cubin=files[_CUBIN],
        resources=parse_ptxas_log(log, arch),
        arch=arch,
        compiler=str(toolchain),
        flags=all_flags,
        ptxas_flags=all_ptxas_flags,
        ptxas_log=log,
        cached=cached,
    )


def tvm_extra_flags() -> tuple[list[str], list[str]]:
    """What the environment adds to TVM's own compiler and to its ptxas."""
    flags = os.environ.get("TVM_CUDA_NVRTC_EXTRA_OPTS", "") if _tvm_mode() == "nvrtc" else ""
    ptxas_flags = shlex.split(os.environ.get("TVM_CUDA_PTXAS_EXTRA_OPTS", ""))
    if level := os.environ.get("TVM_CUDA_PTXAS_REG_LEVEL"):
        ptxas_flags.insert(0, f"--register-usage-level={level}")
    return shlex.split(flags), ptxas_flags


def _tvm_mode() -> str:
    return os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower()


def reassemble(compilation: Compilation, ptx: str) -> Compilation:
    """A compilation with PTX that differs only in its line information."""
    cubin = _assemble(ptx, find_toolchain(), compilation.ptxas_flags)[_CUBIN]
    return dataclasses.replace(compilation, ptx=ptx, cubin=cubin)


def _reads_own_headers(source: str, flags: Sequence[str]) -> bool:
    """Whether the output depends on files that the cache key does not cover."""
    adds_headers = ("-I", "-include", "-isystem", "--include", "--pre-include", "--system-include")
    return bool(re.search(r'#\s*include\s*("|</)', source)) or any(
        flag.startswith(adds_headers) for flag in flags
    )


def _run(
    source: str, toolchain: Toolchain, flags: Sequence[str], ptxas_flags: Sequence[str]
) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="tirx-prof-") as name:
        folder = Path(name)
        if toolchain.frontend == "nvcc":
            (folder / SOURCE_NAME).write_text(source, encoding="utf-8")
            # nvcc runs in the caller's folder, where relative -I paths are meant to start.
            succeeded, log = run_tool(
                [toolchain.nvcc, "-ptx", *flags, folder / SOURCE_NAME, "-o", folder / _PTX]
            )
            log = log.replace(f"{folder}{os.sep}", "")
            ptx = (folder / _PTX).read_text(encoding="utf-8") if succeeded else None
        else:
            ptx, log = nvrtc.to_ptx(source, SOURCE_NAME, flags, toolchain)
        if ptx is None:
            raise _failure(toolchain.frontend, log, SOURCE_NAME, source)
    return _assemble(ptx, toolchain, ptxas_flags)


def _assemble(ptx: str, toolchain: Toolchain, ptxas_flags: Sequence[str]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="tirx-prof-") as name:
        folder = Path(name)
        (folder / _PTX).write_text(ptx, encoding="utf-8")
        succeeded, log = run_tool([toolchain.ptxas, *ptxas_flags, _PTX, "-o", _CUBIN], folder)
        if not succeeded:
            raise _failure("ptxas", log, _PTX, ptx)
        return {_PTX: ptx.encode(), _CUBIN: (folder / _CUBIN).read_bytes(), _LOG: log.encode()}


def _failure(tool: str, log: str, name: str, text: str) -> CompileError:
    """The compiler's errors without its warnings, each above the line that it points at."""
    lines = text.splitlines()
    errors = [line for line in log.splitlines() if re.search(r"\b(error|fatal)\b *[:#]", line)]
    shown = [f"{tool} refused the kernel:"]
    for error in errors[:_MOST_ERRORS_SHOWN] or log.strip().splitlines()[-_MOST_ERRORS_SHOWN:]:
        shown.append(f"  {error}")
        place = re.search(re.escape(name) + r"(?:\(|:|, line )(\d+)", error)
        if place and 0 < int(place[1]) <= len(lines):
            shown.append(f"      {place[1]} | {lines[int(place[1]) - 1].strip()[:200]}")
    if len(errors) > _MOST_ERRORS_SHOWN:
        shown.append(f"  ... and {len(errors) - _MOST_ERRORS_SHOWN} more")
    kept = cache.cache_folder() / f"failed-{cache.cache_key(text)[:8]}-{name}"
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_text(kept, text)
        shown.append(f"{name} is kept as {kept}")
    except (OSError, Error) as error:
        shown.append(f"{name} could not be kept: {error}")
    return CompileError("\n".join(shown))
