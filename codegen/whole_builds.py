"""The cache of whole builds, whose hit parses, lowers and compiles nothing.

A key stands for all that decides a build of one of our own kernels: the text of every file of
tirx-prof, TVM's files, the settings, and the compilers on offer. An entry also names the files of
the toolkit that compiled it, and holds only while those are unchanged.
"""

import dataclasses
import functools
import hashlib
import json
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import tirx_prof
from tirx_prof.codegen import cache, headers
from tirx_prof.codegen.artifact import Artifact, register
from tirx_prof.codegen.library import Library, link
from tirx_prof.codegen.lines import Tagged
from tirx_prof.codegen.resources import Resources, parse_ptxas_log
from tirx_prof.codegen.toolchain import candidates, find_toolchain, run_tool
from tirx_prof.codegen.tvm_settings import current_settings
from tirx_prof.support.errors import CompileWarning, ToolchainError

_FACTS, _LIBRARY, _CUBIN = "build.json", "library.so", "kernel.cubin"
_PLAIN = ("cuda", "ptx", "arch", "compiler", "ptxas_log")
_TUPLES = ("flags", "ptxas_flags", "functions")
_SOURCE_SUFFIXES = (".py", ".cuh", ".cc", ".so")
_SKIPPED_FOLDERS = {"__pycache__", "3rdparty", "include", "src"}
_TVM_PACKAGES = ("tvm", "tvm_ffi")
_TICK_NS = 20_000_000  # by which a file's time may lag behind the clock


def key_for(recipe: str) -> str | None:
    """The key of the build that `recipe` names; None if it depends on more than a key can hold."""
    settings, sources = current_settings(), _sources_at_import()
    flags = (*settings.flags, *settings.ptxas_flags)
    if sources is None or settings.dump_folder:
        return None
    if headers.reads_options_file(flags) or headers.may_read_own_headers("nvcc", "", flags):
        return None
    environment = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("TVM_", "NVCC_", "PTXAS_")) and name != "TVM_BACKTRACE"
    }
    compilers = [(str(it), _banner(it, _stamp(it))) for it in candidates()]
    host = (platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"), sys.version)
    return cache.cache_key(recipe, sources, repr(settings), environment, compilers, host)


def load(key: str, tag: Callable[[], Tagged]) -> Artifact | None:
    """The build that is kept under a key, or None. `tag` gives its IR, should that be needed."""
    files = cache.load(key, (_FACTS, _LIBRARY, _CUBIN))
    if files is None:
        return None
    facts = json.loads(files[_FACTS])
    if any(_stamp(Path(path)) != stamp for path, stamp in facts["toolkit"].items()):
        return None
    kernels = {
        name: dataclasses.replace(it, **facts["launches"][name])
        for name, it in parse_ptxas_log(facts["ptxas_log"], facts["arch"]).items()
    }
    return register(
        Artifact(
            **{name: facts[name] for name in _PLAIN},
            **{name: tuple(facts[name]) for name in _TUPLES},  # type: ignore[arg-type]
            cubin=files[_CUBIN],
            resources=Resources(kernels),
            cached=True,
            executable=Library(files[_LIBRARY], facts["package"]),
            _tag=tag,
            _settings=current_settings(),
        )
    )


def store(key: str, built: Artifact) -> None:
    """Keep a build, unless a source has changed meanwhile, or there is no compiler to link it."""
    tools = find_toolchain()
    if tools.frontend != "nvcc" or _sources() != _sources_at_import():
        return
    try:
        library = link(built.executable, built)
    except ToolchainError as error:  # that only costs time
        warnings.warn(f"whole builds are not cached: {error}", CompileWarning, stacklevel=2)
        return
    parts = (tools.nvcc, tools.ptxas, tools.ptxas.parents[1] / "nvvm/bin/cicc", *tools.includes)
    facts = {name: getattr(built, name) for name in (*_PLAIN, *_TUPLES)} | {
        "package": library.package,
        "toolkit": {str(it): _stamp(it) for it in parts},
        "launches": {
            name: {"threads": it.threads, "dynamic_shared_bytes": it.dynamic_shared_bytes}
            for name, it in built.resources.items()
        },
    }
    files = {_FACTS: json.dumps(facts).encode(), _LIBRARY: library.content, _CUBIN: built.cubin}
    cache.store(key, files)


def _sources() -> str | None:
    """A digest of tirx-prof's and TVM's files; None if one may differ from what was imported."""
    digest = hashlib.sha256()
    for package in (tirx_prof, *(sys.modules[name] for name in _TVM_PACKAGES)):
        root = os.path.dirname(package.__file__ or "")
        for file in _files_in(root):
            found = file.stat()
            if found.st_ctime_ns > tirx_prof._IMPORTED_NS - _TICK_NS:
                return None
            digest.update(f"\0{file.path[len(root) :]}\0{found.st_size}\0".encode())
            is_ours = package is tirx_prof
            digest.update(Path(file).read_bytes() if is_ours else b"%d" % found.st_mtime_ns)
    return digest.hexdigest()


_sources_at_import = functools.cache(_sources)


def _files_in(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        found = sorted(entries, key=lambda it: it.name)
    for entry in found:
        if entry.name.endswith(_SOURCE_SUFFIXES) and entry.is_file():
            yield entry
        elif entry.name not in _SKIPPED_FOLDERS and entry.is_dir():
            yield from _files_in(entry.path)


def _stamp(path: Path) -> str:
    """What changes when a file is replaced or a link to it is bent."""
    if not path.exists():
        return ""
    found = path.stat()
    return f"{path.resolve()} {found.st_size} {found.st_mtime_ns}"


@functools.cache
def _banner(nvcc: Path, stamp: str) -> str:
    """An nvcc's stamp and release; it may be a script that chooses a toolkit."""
    return stamp + (run_tool([nvcc, "--version"])[1] if stamp else "")
