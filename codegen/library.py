"""A build as a shared library that holds its host code and its cubin, and needs no compiler."""

import functools
import importlib
import os
import re
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm_ffi import libinfo

from tirx_prof.codegen import ir
from tirx_prof.codegen.compiler import Compilation
from tirx_prof.support.errors import Error, ToolchainError
from tirx_prof.support.files import StrPath, replacing

TAKE_HOOK, RELEASE_HOOK = "tirx_prof.take_scratch", "tirx_prof.release_scratch"
_HOOK = re.compile(r'c"(tirx_prof\.[\w.]+)\\00"')  # a string in the host code's LLVM IR
_SCRATCH = Path(__file__).with_name("standalone_scratch.cc")
_IMAGE = """\
.section .rodata
.globl __tvm_ffi__library_bin
__tvm_ffi__library_bin: .incbin "{}"
.section .note.GNU-stack, "", %progbits
"""


@dataclass(frozen=True)
class Library:
    """Stands for TVM's executable, and loads on first use. `package` is the TVM that built it."""

    content: bytes = field(repr=False)
    package: str

    def __getitem__(self, name: str) -> Any:
        return self.mod.get_function(name, query_imports=True)

    def __call__(self, *arguments: Any) -> Any:
        """Call the main function."""
        return self.mod.main(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, (self.content, self.package)

    @functools.cached_property
    def mod(self) -> Any:
        """The loaded module."""
        importlib.import_module(self.package)
        ir.load_cuda_runtime()
        # From memory, as a temporary folder may not allow code to run. TVM needs the suffix.
        with (
            open(os.memfd_create("tirx-prof"), "wb") as file,
            tempfile.TemporaryDirectory(prefix="tirx-prof-") as folder,
        ):
            file.write(self.content)
            file.flush()
            name = Path(folder, "library.so")
            name.symlink_to(f"/proc/self/fd/{file.fileno()}")
            return tvm_ffi.load_module(str(name))

    def jit(self) -> Any:
        """The loaded module, as TVM's executable gives it."""
        return self.mod

    def export_library(self, path: StrPath) -> None:
        """Write the library."""
        with replacing(path) as scratch:
            scratch.write_bytes(self.content)


def link(executable: Any, compilation: Compilation) -> Library:
    """The library of an executable of TVM's, whose device code was compiled as `compilation`.

    Raises:
        Error: The host code calls back into tirx-prof, as a build with probes does.
        ToolchainError: There is no C++ compiler to link with.
    """
    if isinstance(executable, Library):
        return executable
    hooks = set(_HOOK.findall(executable.mod.inspect_source("ll")))
    if hooks - {TAKE_HOOK, RELEASE_HOOK}:
        raise Error("a build with probes runs only where it was built; take the plain build")
    options = []
    if hooks:  # its functions stay registered, so it must stay loaded
        options = [f'-DTAKE_HOOK="{TAKE_HOOK}"', f'-DRELEASE_HOOK="{RELEASE_HOOK}"', str(_SCRATCH)]
        options += [*(f"-I{it}" for it in libinfo.include_paths()), "-Wl,-z,nodelete"]
    with tempfile.TemporaryDirectory(prefix="tirx-prof-") as name:
        image, assembly, library = (Path(name, it) for it in ("image", "image.s", "library.so"))
        saved = ir.packed_imports(executable.mod)
        image.write_bytes(_with_cubin(saved, compilation))
        assembly.write_text(_IMAGE.format(image), encoding="utf-8")
        try:
            executable.export_library(
                str(library), fpack_imports=lambda *_: str(assembly), options=options
            )
        except (OSError, RuntimeError, TypeError) as error:  # the last if TVM finds no compiler
            cause = " ".join(str(error).split())[:300]
            raise ToolchainError(f"a library is linked by g++, which failed: {cause}") from None
        return Library(library.read_bytes(), type(executable).__module__.partition(".")[0])


def _with_cubin(image: bytes, compilation: Compilation) -> bytes:
    """A saved CUDA module with machine code. Without a driver, TVM saves the source instead.

    After its size and the tree of imports, the image ends in the module's kind and bytes. Those
    begin with a format, a table of kernels, and the code. Each string follows its length.
    """
    if _sized(compilation.cubin) in image:
        return image
    kind, source = _sized(b"cuda"), _sized(compilation.cuda.encode())
    start = image.index(kind) + len(kind)
    module = image[start + 8 :]
    if not (module.startswith(kind) and source in module):
        raise Error("this release of TVM saves its CUDA modules in an unknown form")
    module = _sized(b"cubin") + module[len(kind) :].replace(source, _sized(compilation.cubin))
    return _sized(image[8:start] + _sized(module))


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content
