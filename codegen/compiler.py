"""CUDA source to PTX to cubin. The cubin is assembled from the very PTX that is kept."""

import dataclasses
import functools
import hashlib
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tirx_prof.codegen import cache, headers, nvrtc
from tirx_prof.codegen.cubin import run_disassembler
from tirx_prof.codegen.flags import Flags, choose_flags
from tirx_prof.codegen.resources import Resources, parse_ptxas_log
from tirx_prof.codegen.toolchain import NVCC_ENVIRONMENT, Toolchain, find_toolchain, run_tool
from tirx_prof.codegen.tvm_settings import current_settings
from tirx_prof.support.errors import CompileError, Error, SharedMemoryError
from tirx_prof.support.files import replacing, write_text
from tirx_prof.support.gpu import capability

SOURCE_NAME, _PTX, _CUBIN, _LOG = "kernel.cu", "kernel.ptx", "kernel.cubin", "ptxas.log"
_FLAG_VARIABLE = re.compile(r"TVM_CUDA_\w+_EXTRA_OPTS|NVCC_\w+_FLAGS")
# CUDA 13.0 cannot have __block_size__ beside __launch_bounds__.
_NEEDS_NEWER_CUDA = re.compile(r"Unsupported gpu architecture|\.maxntid and \.reqntid")
_MOST_ERRORS_SHOWN = 5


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
        """The compiler, its flags and the kernels' resources, as text."""
        return (
            f"compiler: {self.compiler}{', from the cache' if self.cached else ''}\n"
            f"flags: {shlex.join(self.flags)}; ptxas {shlex.join(self.ptxas_flags)}\n"
            f"{self.resources}"
        )


def compile_cuda(
    source: str, arch: str, *, flags: Sequence[str] = (), ptxas_flags: Sequence[str] = ()
) -> Compilation:
    """Compile through the disk cache. The flags follow the defaults and TVM's settings."""
    capability(arch)
    if isinstance(flags, str) or isinstance(ptxas_flags, str):
        raise Error("compiler flags are a list of strings, such as ['-lineinfo']")
    if re.search(r"#include <nvshmemx?\.h>", source):
        raise CompileError("NVSHMEM kernels need a device link; build them with TVM's own callback")
    settings, toolchain = current_settings(), find_toolchain()
    if settings.by_nvrtc and toolchain.releases[1].startswith(f"{nvrtc.release()}."):
        toolchain = dataclasses.replace(toolchain, frontend="nvrtc")
    chosen = choose_flags(toolchain.frontend, arch, settings, flags, ptxas_flags)
    key = _cache_key(source, toolchain, chosen)
    files = cache.load(key, (_PTX, _CUBIN, _LOG)) if key else None
    cached = files is not None
    if files is None:
        files = _run(source, toolchain, chosen)
        if key and key == _cache_key(source, toolchain, chosen):  # no header changed meanwhile
            cache.store(key, files)
    if settings.dump_folder:
        _dump(settings.dump_folder, cu=source.encode(), ptx=files[_PTX], cubin=files[_CUBIN])
    log = files[_LOG].decode()
    return Compilation(
        cuda=source,
        ptx=files[_PTX].decode(),
        cubin=files[_CUBIN],
        resources=parse_ptxas_log(log, arch),
        arch=arch,
        compiler=str(toolchain),
        flags=chosen.frontend,
        ptxas_flags=chosen.ptxas,
        ptxas_log=log,
        cached=cached,
    )


def reassemble(compilation: Compilation, ptx: str) -> Compilation:
    """A compilation with PTX that differs only in its line information."""
    cubin = _assemble(ptx, find_toolchain(), compilation.ptxas_flags)[_CUBIN]
    return dataclasses.replace(compilation, ptx=ptx, cubin=cubin)


def assemble(original: Compilation, ptx: str, ptxas_flags: Sequence[str]) -> Compilation:
    """A compilation with changed PTX, assembled with these flags."""
    flags = tuple(ptxas_flags)
    files = _assemble(ptx, find_toolchain(), flags)
    log = files[_LOG].decode()
    return dataclasses.replace(
        original,
        ptx=ptx,
        cubin=files[_CUBIN],
        resources=parse_ptxas_log(log, original.arch),
        ptxas_flags=flags,
        ptxas_log=log,
        cached=False,
    )


def _cache_key(source: str, toolchain: Toolchain, flags: Flags) -> str | None:
    """A hash of all that decides the output, or None if some of that cannot be seen."""
    if headers.reads_options_file([*flags.frontend, *flags.ptxas]):
        return None
    expanded = None
    if headers.may_read_own_headers(toolchain.frontend, source, flags.frontend):
        if toolchain.frontend == "nvrtc":  # it cannot stop after preprocessing
            return None
        text, _ = _nvcc("-E", source, toolchain, flags.frontend)
        if text is None:
            return None
        expanded = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
    environment = [os.environ.get(name) for name in NVCC_ENVIRONMENT]
    tools = (toolchain.frontend, toolchain.version, toolchain.releases)
    return cache.cache_key(source, expanded, flags.frontend, flags.ptxas, tools, environment)


def _run(source: str, toolchain: Toolchain, flags: Flags) -> dict[str, bytes]:
    if toolchain.frontend == "nvcc":
        ptx, log = _nvcc("-ptx", source, toolchain, flags.frontend)
    else:
        ptx, log = nvrtc.to_ptx(source, SOURCE_NAME, flags.frontend, toolchain.includes)
    if ptx is None:
        raise _failure(toolchain.frontend, log, SOURCE_NAME, source)
    return _assemble(ptx, toolchain, flags.ptxas)


def _nvcc(
    phase: str, source: str, toolchain: Toolchain, flags: Sequence[str]
) -> tuple[str | None, str]:
    """The output of a phase, or None if the source was refused, and the log."""
    with tempfile.TemporaryDirectory(prefix="tirx-prof-") as name:
        file, output = Path(name, SOURCE_NAME), Path(name, "output")
        file.write_text(source, encoding="utf-8")
        # nvcc runs in the caller's folder, where relative -I paths are meant to start.
        succeeded, log = run_tool([toolchain.nvcc, phase, *flags, file, "-o", output])
        log = log.replace(f"{name}{os.sep}", "")
        if not succeeded:
            return None, log
        text = output.read_text(encoding="utf-8", errors="surrogateescape")
        return text.replace(name, "") if phase == "-E" else text, log


def _dump(folder: Path, **stages: bytes) -> None:
    """Write each stage under the name that TVM gives it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"TVM_KERNEL_DUMP: cannot make {folder}: {error.strerror}") from None
    for suffix, content in stages.items():
        with replacing(folder / f"tvm_kernels.{suffix}") as scratch:
            scratch.write_bytes(content)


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
    if _NEEDS_NEWER_CUDA.search(log):
        shown.append("a newer CUDA may take it: name its nvcc in TIRX_PROF_NVCC")
    if settings := sorted(filter(_FLAG_VARIABLE.fullmatch, os.environ)):
        shown.append(f"flags also came from {', '.join(settings)}")
    kept = cache.cache_folder() / f"failed-{cache.cache_key(text)[:8]}-{name}"
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_text(kept, text)
        shown.append(f"{name} is kept as {kept}")
    except (OSError, Error) as error:
        shown.append(f"{name} could not be kept: {error}")
    return (SharedMemoryError if "too much shared" in log else CompileError)("\n".join(shown))
