"""`tirx-prof doctor`: what was found, and how to mend what was not."""

import argparse
import functools
import importlib.metadata
import importlib.util
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tirx_prof.codegen.toolchain import OLDEST_CUDA, find_disassembler
from tirx_prof.support import text, tvm_packages
from tirx_prof.support.errors import CompileWarning, DataWarning, DeviceError, Error
from tirx_prof.support.gpu import DEFAULT_ARCH, driver_version, find_gpu, require_torch_gpu
from tirx_prof.support.tvm_packages import PACKAGES, TVM, Package

if TYPE_CHECKING:
    from tirx_prof.codegen.artifact import Artifact


def add_commands(commands: Any) -> None:
    """Add `doctor` to the subcommands."""
    doctor = commands.add_parser(
        "doctor", help="check TVM, compiler, driver, GPU, CUPTI and counters"
    )
    doctor.add_argument(
        "--package", choices=[it.module for it in PACKAGES], help="by default the first installed"
    )
    doctor.set_defaults(run=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "TVM": functools.partial(_tvm, _choose_package(arguments.package)),
        "compiler": _compiler,
        "disassembler": _disassembler,
        "driver": _driver,
        "GPU": _gpu,
        "torch": _torch,
        "CUPTI": _cupti,
        "counters": _counters,
        "PC sampling": _sampling,
    }
    _probed_build.cache_clear()
    rows = []
    for name, check in checks.items():
        try:
            rows.append([name, "ok", check()])
        except (Error, ImportError, AttributeError, OSError, RuntimeError) as error:
            rows.append([name, "missing", " ".join(str(error).split())])
    print(text.table(["part", "state", "detail"], rows, left=3))
    return int(any(state != "ok" for _, state, _ in rows))


def _choose_package(module: str | None) -> Package:
    """The package that was asked for, or else the one that is loaded, or the first installed."""
    fitting = (it for it in PACKAGES if it.module == module)
    installed = (it for it in PACKAGES if importlib.util.find_spec(it.module))
    return next(fitting, None) or tvm_packages.loaded() or next(installed, TVM)


def _tvm(package: Package) -> str:
    from tirx_prof.codegen import ir

    tested = f"tested with {package.distribution} {', '.join(package.tested)}"
    try:
        version = importlib.import_module(package.module).__version__
    except (ImportError, AttributeError, RuntimeError) as error:
        raise Error(f"{package.module} does not load: {error}; {package.remedy}") from None
    if not version.startswith(package.series):
        raise Error(f"found {version}, whose Python API differs; {tested}; {package.remedy}")
    ir.cuda_target(DEFAULT_ARCH)  # loads the adapter, which names what a release lacks
    if find_gpu():
        ir.load_cuda_runtime()
    others = [it for it in PACKAGES if it != package and importlib.util.find_spec(it.module)]
    hints = [f"for {it.distribution}, pass --package {it.module}" for it in others]
    ffi = importlib.metadata.version("apache-tvm-ffi")
    return "; ".join([f"{package.module} {version} with apache-tvm-ffi {ffi}", tested, *hints])


def _compiler() -> str:
    from tirx_prof.codegen.cache import cache_folder

    return f"{_probed_build().compiler}; built a kernel with probes; cache in {cache_folder()}"


def _disassembler() -> str:
    program = find_disassembler()
    try:
        built = _probed_build()
    except (Error, ImportError, AttributeError):
        return f"{program}; not tried, as nothing could be built"
    return f"{program}; read that kernel's {len(built.sass.splitlines())} lines"


@functools.cache
def _probed_build() -> "Artifact":
    """A small kernel with probes, built in an empty cache so that the compiler really runs."""
    from tirx_prof.codegen.cache import temporary_cache
    from tirx_prof.session.profiling import profile

    package = tvm_packages.loaded()
    if package is None:
        raise Error("not tried, as there is no TVM")
    double = importlib.import_module(f"tirx_prof.cli.doctor_kernels.on_{package.module}").double
    with temporary_cache(), warnings.catch_warnings(action="ignore", category=CompileWarning):
        return profile(double).artifact


def _driver() -> str:
    remedy = f"kernels run with NVIDIA's driver 580 or newer (CUDA {OLDEST_CUDA})"
    try:
        version = driver_version()
    except DeviceError as error:
        raise DeviceError(f"{error}; {remedy}") from None
    if int(version.split(".")[0]) < OLDEST_CUDA:
        raise DeviceError(f"it supports CUDA {version}; {remedy}")
    return f"supports CUDA {version}"


def _gpu() -> str:
    gpu = find_gpu()
    if gpu is None:
        raise DeviceError(
            "check nvidia-smi and CUDA_VISIBLE_DEVICES; build, report and export need none"
        )
    limit = (
        "" if gpu.arch == DEFAULT_ARCH else "; the profiler runs here, but our kernels need Hopper"
    )
    return f"{gpu.name}, {gpu.arch}, {gpu.sm_count} SMs{limit}"


def _torch() -> str:
    import torch

    version = importlib.metadata.version("torch")
    if torch.version.cuda is None:
        raise Error(f"{version} has no CUDA, which running needs; install PyPI's build of torch")
    if find_gpu() and not torch.cuda.is_available():
        raise Error(f"{version} needs a driver for CUDA {torch.version.cuda}; update the driver")
    return f"{version}, CUDA {torch.version.cuda}"


def _cupti() -> str:
    import torch

    from tirx_prof.cupti import ActivityTrace, CuptiError, library

    found = f"version {library.version()} ({library.library_path()})"
    if not torch.cuda.is_available():
        return f"{found}; not tried, as there is no GPU"
    with ActivityTrace() as trace:
        torch.ones(1, device="cuda")
    if not trace.kernels:
        raise CuptiError(f'{found} records no kernels here; time with timer="event"')
    return found


def _counters() -> str:
    from tirx_prof.cupti import count, library, list_metrics

    library.library()
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        counters = count(_some_work, "smsp__inst_executed.sum", cache="warm")
    if not any(it["smsp__inst_executed.sum"] for it in counters):
        raise library.CuptiError(f"a kernel's counters read nothing here. {library.TRACING_WORKS}")
    return f"{len(list_metrics())} metrics"


def _sampling() -> str:
    from tirx_prof.cupti import library, sample

    library.library()
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        samples = sample(_some_work, cache="warm")
    if not samples.kernels:
        raise library.CuptiError(f"a kernel gives no samples here. {library.TRACING_WORKS}")
    return f"{samples.total} samples of a short kernel"


def _some_work() -> None:
    import torch

    require_torch_gpu()
    torch.ones(1 << 22, device="cuda")
