"""Choosing the CUDA tools: the first toolkit that is new enough, and whose parts work together."""

import dataclasses
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tirx_prof.codegen import nvrtc
from tirx_prof.codegen.flags import NVCC_FLAG_VARIABLES
from tirx_prof.support.errors import ToolchainError

NVCC_VARIABLE = "TIRX_PROF_NVCC"
NVCC_ENVIRONMENT = (*NVCC_FLAG_VARIABLES, "NVCC_CCBIN")
OLDEST_CUDA = 13

_INSTALL = f"pip install 'cuda-toolkit[cccl,crt,cudart,nvcc,nvrtc,nvvm]=={OLDEST_CUDA}.*' torch"
# One each of the runtime, the compiler's own headers, and CCCL, which are packaged apart.
_NEEDED_HEADERS = ("cuda_runtime.h", "crt/host_config.h", "nv/target")
_TRIAL_ARCH = "90"


@dataclass(frozen=True)
class Toolchain:
    """The programs that turn CUDA into PTX (`frontend`) and PTX into a cubin."""

    frontend: str  # "nvcc", or "nvrtc" where nvcc has no host compiler to preprocess with
    version: str
    nvcc: Path
    ptxas: Path
    includes: tuple[Path, ...]
    releases: tuple[str, str]  # of the NVVM that writes the PTX, and of ptxas
    passed_over: tuple[str, ...] = ()  # the toolkits that came first, each with its fault

    def __str__(self) -> str:
        name = f"nvcc {self.version} ({self.nvcc})"
        if self.frontend == "nvrtc":
            name = (
                f"nvrtc {self.releases[0]} with ptxas {self.releases[1]} ({self.ptxas}), "
                "as there is no host compiler"
            )
        return "; passed over ".join([name, *self.passed_over])


def find_toolchain() -> Toolchain:
    """The toolchain that builds will use. A `ToolchainError` gives the fault of each candidate."""
    environment = tuple(os.environ.get(name, "") for name in NVCC_ENVIRONMENT)
    is_named = os.environ.get("NVCC_CCBIN") or re.search("-ccbin|-bindir", " ".join(environment))
    frontend = "nvcc" if is_named or shutil.which("g++") else "nvrtc"
    if chosen := os.environ.get(NVCC_VARIABLE):
        program = shutil.which(os.path.expanduser(chosen))
        if program is None:
            raise ToolchainError(f"{NVCC_VARIABLE} is {chosen!r}, which is not a program")
        found = _examine(_real_nvcc(Path(program)), frontend, environment)
        if isinstance(found, str):
            raise ToolchainError(f"{NVCC_VARIABLE} is {chosen!r}: {found}; unset it, or change it")
        return found
    faults: list[str] = []
    for nvcc in candidates():
        found = _examine(nvcc, frontend, environment)
        if isinstance(found, Toolchain):
            return dataclasses.replace(found, passed_over=tuple(faults))
        faults.append(f"{nvcc}: {found}")
    none = ["nvcc is not in CUDA_HOME, on PATH or among pip's packages"]
    raise ToolchainError(
        "\n  ".join(["there is no usable CUDA compiler:", *(faults or none)])
        + f"\nFor one that matches torch: {_INSTALL}"
    )


def candidates() -> list[Path]:
    """The programs named nvcc that `find_toolchain` tries, in order. None of them is run."""
    if chosen := os.environ.get(NVCC_VARIABLE):
        return [_real_nvcc(Path(shutil.which(os.path.expanduser(chosen)) or chosen))]
    return list(dict.fromkeys(map(_real_nvcc, _all("nvcc", _folders()))))


def find_disassembler() -> Path:
    """nvdisasm; the wheel's comes first, as it also reads cubins of older toolkits."""
    found = _first("nvdisasm", [*_wheel_folders(), *_folders()])
    if found is None:
        raise ToolchainError("nvdisasm was not found; pip install nvidia-cuda-nvdisasm")
    return found


def run_tool(command: Sequence[str | Path], cwd: Path | None = None) -> tuple[bool, str]:
    """Whether a tool succeeded, and all that it printed."""
    try:
        done = subprocess.run(
            command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from None
    return done.returncode == 0, done.stdout.decode(errors="replace")


@functools.cache
def _examine(nvcc: Path, frontend: str, _environment: tuple[str, ...]) -> Toolchain | str:
    """The toolchain around an nvcc, or its fault. nvcc's variables can change the answer."""
    try:
        with tempfile.TemporaryDirectory(prefix="tirx-prof-") as folder:
            return _try_toolkit(nvcc, frontend, Path(folder))
    except ToolchainError as error:
        return str(error)


def _try_toolkit(nvcc: Path, frontend: str, folder: Path) -> Toolchain:
    """Take an empty file to a cubin: pip can pair one release's NVVM with another's ptxas."""
    version = _release(_output(nvcc, "--version"), nvcc)
    if int(version.split(".")[0]) < OLDEST_CUDA:
        raise ToolchainError(f"it is CUDA {version}, and {OLDEST_CUDA}.0 or newer is needed")
    ptxas, includes = _parts_of(nvcc, folder) if frontend == "nvcc" else _parts_beside(nvcc)
    if ptxas is None:
        raise ToolchainError("it has no ptxas")
    lacking = [it for it in _NEEDED_HEADERS if not any((i / it).is_file() for i in includes)]

    ptx, arch = folder / "empty.ptx", f"-arch=compute_{_TRIAL_ARCH}"
    if frontend == "nvcc":
        # A .cup file skips half a second of preprocessing, which only headers elsewhere call for.
        source = folder / ("empty.cu" if lacking else "empty.cup")
        source.write_text("".join(f"#include <{it}>\n" for it in lacking), encoding="utf-8")
        try:
            _output(nvcc, "-ptx", arch, source, "-o", ptx)
        except ToolchainError as error:  # nvcc has ptxas check what it writes
            if "Unsupported .version" in str(error):
                raise ToolchainError(f"its NVVM is newer than its ptxas, {version}") from None
            raise
    elif lacking:
        raise ToolchainError(f"it lacks the header {lacking[0]}")
    else:
        text, log = nvrtc.to_ptx("", "empty.cu", [arch], includes)
        if text is None:
            raise ToolchainError(f"NVRTC fails on an empty file: {log.strip()[:200]}")
        ptx.write_text(text, encoding="utf-8")
    writer = _release(ptx.read_text(encoding="utf-8"), ptx)
    reader = _release(_output(ptxas, "--version"), ptxas)
    succeeded, log = run_tool([ptxas, f"-arch=sm_{_TRIAL_ARCH}", ptx, "-o", folder / "empty.cubin"])
    if not succeeded:
        name = "its NVVM" if frontend == "nvcc" else "NVRTC"
        fault = (
            f"refuses the PTX of {name} {writer}" if ".version" in log else f"fails: {log[:200]}"
        )
        raise ToolchainError(f"its ptxas {reader} {fault.strip()}")
    return Toolchain(frontend, version, nvcc, ptxas, includes, (writer, reader))


def _parts_of(nvcc: Path, folder: Path) -> tuple[Path | None, tuple[Path, ...]]:
    """The ptxas and the header folders that nvcc itself would use, though it be a wrapper."""
    plan = _output(nvcc, "--dryrun", "-ptx", folder / "empty.cu")
    variables = dict(re.findall(r"^#\$ (\w+)=(.*)$", plan, re.MULTILINE))
    words = f"{variables.get('INCLUDES', '')} {variables.get('SYSTEM_INCLUDES', '')}"
    includes = [Path(path) for path in re.findall(r'"(?:-I)?(/[^"]*)"', words)]
    ptxas = _first("ptxas", map(Path, filter(None, variables.get("PATH", "").split(os.pathsep))))
    return ptxas, tuple(includes)


def _parts_beside(nvcc: Path) -> tuple[Path | None, tuple[Path, ...]]:
    """The ptxas and header folders beside an nvcc, which cannot name them without g++."""
    root = nvcc.parent.parent
    includes = [*root.glob("targets/*/include"), root / "include"]
    return _first("ptxas", [nvcc.parent]), (*includes, *(it / "cccl" for it in includes))


def _output(tool: Path, *arguments: str | Path) -> str:
    succeeded, log = run_tool([tool, *arguments])
    if not succeeded:
        lines = [line for line in log.splitlines() if not line.startswith("#$")]
        raise ToolchainError(f"{tool.name} fails: {' '.join(' '.join(lines).split())[:300]}")
    return log


def _release(banner: str, source: Path) -> str:
    found = re.search(r"\bV(\d+\.\d+\.\d+)", banner)
    if found is None:
        raise ToolchainError(f"{source.name} names no CUDA release: {banner.strip()[:200]!r}")
    return found[1]


def _real_nvcc(program: Path) -> Path:
    """The path to call nvcc by: a link is resolved, unless it leads to a wrapper such as ccache."""
    target = program.resolve()
    return target if target.name == "nvcc" else program.absolute()


def _folders() -> list[Path]:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    return [
        *(Path(os.path.expanduser(home), "bin") for home in homes if home),
        *map(Path, os.get_exec_path()),
        Path("/usr/local/cuda/bin"),
        *_wheel_folders(),
    ]


def _all(tool: str, folders: Iterable[Path]) -> Iterator[Path]:
    return (folder / tool for folder in folders if shutil.which(tool, path=str(folder)))


def _first(tool: str, folders: Iterable[Path]) -> Path | None:
    return next(_all(tool, folders), None)


def _wheel_folders() -> Iterator[Path]:
    spec = importlib.util.find_spec("nvidia")
    for root in (spec.submodule_search_locations or []) if spec else []:
        yield from sorted(Path(root).glob("cu[0-9]*/bin"), reverse=True)
