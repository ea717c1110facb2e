"""The CUDA modules that a program has built, and the way from a running kernel to its source."""

import contextlib
import dataclasses
import hashlib
import linecache
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from tirx_prof.capture.examination import Shape
from tirx_prof.codegen import ir
from tirx_prof.codegen.artifact import live_artifacts
from tirx_prof.codegen.callback import compile_with_lines, source_of
from tirx_prof.codegen.compiler import Compilation, compile_cuda
from tirx_prof.codegen.cubin import kernel_code
from tirx_prof.codegen.kernel_code import KernelCode
from tirx_prof.codegen.lines import Origin, instruction_lines, match_lines, point_at_python
from tirx_prof.codegen.tvm_settings import TvmSettings, settings_for_rebuild
from tirx_prof.probes.build import Request, current_request, requests
from tirx_prof.probes.passes.regions import tag_with_regions
from tirx_prof.support.errors import Error
from tirx_prof.support.frames import frame_at

_HEADING = re.compile(
    r'extern "C" __global__ void (?:__\w+__\((?:[^()]|\([^()]*\))*\) )*(\w+)\((.*)\)'
)
_PROBES = "using tirx_prof_recorder_"
_LEFT_BY_NVRTC = b"\0_ZN4cuda3std"  # symbols from TVM's preamble
_MOST_GUESSES = 3


class Build:
    """One CUDA module that TVM generated, compiled again with line information on first use.

    Attributes:
        signatures: Each kernel's parameter list in CUDA, by its name.
        lowering: Its IR, with any markers, and the way from there to CUDA; None if that is gone.
    """

    def __init__(
        self, built: ir.Built, arch: str, settings: TvmSettings, request: Request | None = None
    ) -> None:
        self.cuda, self.image, self.lowering = built.cuda, built.image, built.lowering
        self.arch = (built.lowering.arch if built.lowering else "") or arch
        if request and self.lowering:
            self.lowering = dataclasses.replace(self.lowering, module=request.module)
        self.signatures = signatures_in(built.cuda)
        self._settings = dataclasses.replace(settings, by_nvrtc=_LEFT_BY_NVRTC in self.image)
        self._flags = (request.flags, request.ptxas_flags) if request else ((), ())

    @property
    def has_probes(self) -> bool:
        """Whether the program built it with `profile`."""
        return _PROBES in self.cuda

    @property
    def cubin(self) -> bytes:
        """The machine code of the build with line information."""
        return self._lined.cubin

    @cached_property
    def origins(self) -> dict[int, Origin]:
        """The Python behind each line of `cuda`; where TVM kept none, that line itself."""
        lines = self.cuda.splitlines(keepends=True)
        file = f"generated-{hashlib.sha256(self.cuda.encode()).hexdigest()[:6]}.cu"
        linecache.cache[file] = (len(self.cuda), None, lines, file)
        found = {}
        if self.lowering:
            tagged = tag_with_regions(self.lowering.module)
            found = match_lines(self.cuda, source_of(self.lowering, tagged.module), tagged)
        numbers = range(1, len(lines) + 1)
        return {n: found.get(n) or Origin((frame_at(file, n, n),)) for n in numbers}

    def cuda_lines(self, kernel: str) -> dict[int, int]:
        """The line of `cuda` behind each of a kernel's instructions, by its offset."""
        return instruction_lines(self._lined, kernel)

    def code(self, kernel: str) -> KernelCode:
        """A kernel's PTX and SASS, with the way back to its source."""
        return KernelCode(kernel, self._lined, {n: it.frames for n, it in self.origins.items()})

    def entry(self, kernel: str) -> ir.DeviceEntry | None:
        """A kernel's IR, if that is known."""
        functions = ir.functions(self.lowering.module) if self.lowering else {}
        entries = (it for pair in functions.items() for it in ir.device_entries(*pair))
        return next((it for it in entries if it.name == kernel), None)

    def shape(self, kernel: str) -> Shape | None:
        """A kernel's launch, unless its grid, block or shared memory depends on its arguments."""
        if entry := self.entry(kernel):
            dynamic_bytes = ir.constant(entry.dynamic_shared_bytes)
            grid, block = ([*filter(None, entry.axes(it))] for it in ("blockIdx", "threadIdx"))
            if len(grid) == len(block) == 3 and dynamic_bytes is not None:
                return Shape(tuple(grid), tuple(block), dynamic_bytes)
        return None

    def compile(self, cuda: str, ptxas_flags: Sequence[str] = ()) -> Compilation:
        """Compile other CUDA with this build's flags and settings, and more flags for ptxas."""
        flags, own = self._flags
        with self._settings.pinned():
            return compile_cuda(cuda, self.arch, flags=flags, ptxas_flags=[*own, *ptxas_flags])

    def is_compiled_as(self, kernel: str, code: bytes) -> bool:
        """Whether our compiler gives a kernel of this build exactly this machine code."""
        return kernel_code(self.cubin).get(kernel) == code

    @cached_property
    def _lined(self) -> Compilation:
        with self._settings.pinned():
            return point_at_python(compile_with_lines(self.cuda, self.arch, *self._flags), {})


class Builds:
    """The builds that were seen while `recording`, in order, and a search among all others."""

    def __init__(self) -> None:
        self.seen: list[Build] = []
        self._found: list[Build] = []
        self._lock = threading.Lock()

    def recording(
        self,
        arch: str = "",
        around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> contextlib.AbstractContextManager[None]:
        """Keep what TVM builds in the block. `arch` serves where its target names none."""

        def see(built: ir.Built) -> None:
            with contextlib.suppress(Error):  # settings that are wrong for us may serve TVM
                settings = settings_for_rebuild(built.backend_config)
                self.seen.append(Build(built, arch, settings, current_request.get()))

        return ir.observing_builds(around, see)

    def functions_that_launch(self, kernel: str) -> list[str]:
        """The names by which the program calls a kernel, in the newest build that has it."""
        own = (it.lowering for it in self.seen[::-1] if kernel in it.signatures and it.lowering)
        lowering = next(own, None)
        return ir.functions_that_launch(lowering.module, kernel) if lowering else []

    def find(self, kernel: str, code: bytes, arch: str) -> Build | None:
        """The build that holds this machine code, if the process still has its source."""
        with self._lock:
            if known := _holder([*self.seen, *self._found], kernel, code):
                known.arch = known.arch or arch
                return known
            others = [it for it in _live_builds(arch, code) if kernel in it.signatures]
            # A compressed image, or PTX, shows its code only when it is compiled again.
            guesses = [it for it in (*self.seen[::-1], *others) if kernel in it.signatures]
            for it in guesses:
                it.arch = it.arch or arch
            found = _holder(others, kernel, code) or next(
                (it for it in guesses[:_MOST_GUESSES] if it.is_compiled_as(kernel, code)), None
            )
            if found:
                found.lowering = found.lowering or _live_lowering(found, kernel)
                self._found.append(found)
            return found


def signatures_in(cuda: str) -> dict[str, str]:
    """The parameter list of each kernel in TVM's CUDA, by its name."""
    return dict(_HEADING.findall(cuda))


def _holder(builds: Sequence[Build], kernel: str, code: bytes) -> Build | None:
    """The last of the builds that holds the code; builds may differ in their markers alone."""
    return next((it for it in builds[::-1] if kernel in it.signatures and code in it.image), None)


def _live_builds(arch: str, code: bytes) -> Iterator[Build]:
    """What was built before the recording began. `tp.build` has kept its IR and its flags."""
    for built in ir.live_builds():
        yield Build(built, arch, settings_for_rebuild(built.backend_config))
    for it in (it for it in live_artifacts()[::-1] if code in it.cubin):  # its IR may need parsing
        request = requests.get(id(it))
        lowering = ir.tirx_lowering(request.module, it.arch) if request else None
        yield Build(ir.Built(it.cuda, it.cubin, lowering), it.arch, it.settings, request)


def _live_lowering(build: Build, kernel: str) -> ir.Lowering | None:
    """The IR of a build that was not seen: a live function from which TVM makes the same CUDA."""
    for module in ir.live_modules():
        with contextlib.suppress(Error):
            if ir.with_one_kernel(module, kernel) is not None:
                lowering = ir.tirx_lowering(module, build.arch)
                if source_of(lowering, module, postprocess=True) == build.cuda:
                    return lowering
    return None
