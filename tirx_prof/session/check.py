"""`check`: the findings that a kernel's code and the compiler's report decide, without a GPU."""

import operator
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from tirx_prof.analysis.diagnosis import Diagnosis
from tirx_prof.analysis.static import StaticEvidence, diagnose_code
from tirx_prof.capture.examination import Examination, Shape
from tirx_prof.capture.model import Launch
from tirx_prof.codegen import ir
from tirx_prof.codegen.callback import generate_cuda, source_of
from tirx_prof.codegen.ir import Expr, IRModule, PrimFunc
from tirx_prof.codegen.ir.sizes import evaluate, host_integers, variable_names
from tirx_prof.codegen.kernel_code import KernelCode
from tirx_prof.codegen.tvm_settings import arch_in, settings_for_rebuild
from tirx_prof.probes.markers import erase_markers
from tirx_prof.ptx.demand import Demand
from tirx_prof.ptx.facts import Facts
from tirx_prof.ptx.prediction import integer_parameters, predict
from tirx_prof.session.builds import Build
from tirx_prof.support.errors import Error
from tirx_prof.support.gpu import capability

_MOST_THREADS = 1024
_LARGEST_GRID = ((1 << 31) - 1, 65535, 65535)


def check(
    kernel: PrimFunc | IRModule, arch: str | None = None, *, sizes: Mapping[str, int] | None = None
) -> Diagnosis:
    """Find the faults that a kernel's code and the compiler's report decide. This needs no GPU.

    Args:
        kernel: A `@T.prim_func`, `@T.function` or `@txl.kernel`, or a module.
        arch: Such as "sm_90a"; by default the GPU's, or sm_90a if there is none.
        sizes: The values of symbolic sizes and integer arguments, by name.

    Returns:
        The findings, which have no gain, and for each kernel what could not be judged.

    Raises:
        Error: There is no kernel, or a size is wrong, or the kernel could not be launched.
        CompileError: TVM, the CUDA compiler or ptxas refused the kernel.
        ToolchainError: There is no usable CUDA compiler.
    """
    if sizes is not None and not isinstance(sizes, Mapping):
        raise Error(f"sizes is a dict such as {{'n': 4096}}, not {sizes!r}")
    build = build_of(kernel, ir.arch_for(ir.as_module(kernel), arch))
    return diagnose_builds([(build, name) for name in build.signatures], sizes or {})


def diagnose_builds(kernels: Sequence[tuple[Build, str]], sizes: Mapping[str, int]) -> Diagnosis:
    """The findings for each kernel, by its build and its name. Raises as `examine` does."""
    return diagnose_code(examine(kernels, sizes))


def build_of(kernel: PrimFunc | IRModule, arch: str) -> Build:
    """A kernel's CUDA by TVM's TIRx pipeline, which is compiled on first use."""
    capability(arch)
    module = ir.as_module(kernel)
    entries = (it for pair in ir.functions(module).items() for it in ir.device_entries(*pair))
    configs = {entry.backend_config for entry in entries}
    if not configs:
        raise Error("there is no kernel to check: no function has device code")
    if len(configs) > 1:
        raise Error("these kernels differ in their backend_config; check each on its own")
    (config,) = configs
    arch = arch_in(config) or arch
    cuda = generate_cuda(erase_markers(module), arch)
    built = ir.Built(cuda, b"", ir.tirx_lowering(module, arch))
    return Build(built, arch, settings_for_rebuild(config))


def examine(kernels: Sequence[tuple[Build, str]], sizes: Mapping[str, int]) -> list[StaticEvidence]:
    """What the code of each kernel, by its build and its name, shows of a launch with these sizes.

    Raises:
        Error: A size is not a number, is none of these kernels', or gives an impossible launch.
    """
    needs = [_integers(*kernel) for kernel in kernels]
    known = {size for it in needs for size in _size_names(it)}
    for name, value in sizes.items():
        if name not in known:
            others = f"there are: {', '.join(sorted(known))}" if known else "all sizes are constant"
            raise Error(f"no kernel has a size or integer argument {name!r}; {others}")
        if not hasattr(value, "__index__") or not -(1 << 63) <= value < 1 << 63:
            raise Error(f"the size {name} is a 64-bit integer, not {value!r}")
    sizes = {name: operator.index(value) for name, value in sizes.items()}
    names = [name for _, name in kernels]
    jobs = []
    for number, (build, name) in enumerate(kernels):  # TVM is used on this thread only
        values = _values(needs[number], sizes)
        shape, entry = _shape(build, name, values), build.entry(name)
        launch = Launch(
            name,
            shape.blocks,
            "block",
            frames=entry.grid_frames if entry else (),
            namesake=names[: number + 1].count(name) if names.count(name) > 1 else 0,
        )
        missing = sorted(_size_names(needs[number]) - sizes.keys())
        code, signature = build.code(name), build.signatures[name]
        jobs.append((launch, entry, code, signature, shape, values, missing))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda job: _examine(*job), jobs))


def _examine(
    launch: Launch,
    entry: ir.DeviceEntry | None,
    code: KernelCode,
    signature: str,
    shape: Shape,
    sizes: Mapping[str, int],
    missing: Sequence[str],
) -> StaticEvidence:
    facts, demand = Facts.none("the size of its blocks is not known"), Demand()
    if shape.block:
        facts, demand = predict(code, signature, shape, sizes)
    hint = f"what depends on {', '.join(missing)}: give values by `sizes`, or by --size NAME=N"
    resources = code.lined.resources[code.name]
    examination = Examination(
        shape=shape,
        arch=code.lined.arch,
        sm_count=0,
        registers=resources.registers,
        static_shared_bytes=resources.static_shared_bytes,
        local_bytes=resources.stack_bytes,
        accesses=facts.accesses,
        branches=facts.branches,
        not_judged=(*facts.not_judged, *[hint] * bool(missing and facts.not_judged)),
        is_pipelined=demand.is_pipelined,
        block_frames=entry.block_frames if entry else (),
        shared_frames=entry.shared_frames if entry else (),
    )
    return StaticEvidence(launch, examination, demand.load_bytes, demand.instructions)


def _integers(build: Build, kernel: str) -> dict[str, Expr | None]:
    """The integers on which a launch depends, each in terms of the sizes; None if it is a size."""
    entry, lowering = build.entry(kernel), build.lowering
    extents = [*entry.extents.values(), entry.dynamic_shared_bytes] if entry else []
    names = set(integer_parameters(build.signatures[kernel])).union(*map(variable_names, extents))
    if names and lowering:
        host = host_integers(lambda: source_of(lowering, erase_markers(lowering.module)), kernel)
        if host is not None:
            return {name: host[name] for name in names & host.keys()}
    return dict.fromkeys(names)


def _size_names(integers: Mapping[str, Expr | None]) -> set[str]:
    return {
        size
        for name, value in integers.items()
        for size in ([name] if value is None else variable_names(value))
    }


def _values(integers: Mapping[str, Expr | None], sizes: Mapping[str, int]) -> dict[str, int]:
    """The values of those integers that the sizes decide."""
    found = {
        name: sizes.get(name) if value is None else evaluate(value, sizes)
        for name, value in integers.items()
    }
    return {name: value for name, value in found.items() if value is not None}


def _shape(build: Build, kernel: str, sizes: Mapping[str, int]) -> Shape:
    """A grid or a block that is not known has no axes."""
    entry = build.entry(kernel)
    if entry is None:
        return Shape()

    def axes(prefix: str) -> tuple[int, ...]:
        found = [evaluate(entry.extents.get(f"{prefix}.{axis}", 1), sizes) for axis in "xyz"]
        return () if None in found else tuple(it or 0 for it in found)

    dynamic_bytes = evaluate(entry.dynamic_shared_bytes, sizes)
    shape = Shape(axes("blockIdx"), axes("threadIdx"), dynamic_bytes or 0)
    is_too_large = shape.threads > _MOST_THREADS or any(map(operator.gt, shape.grid, _LARGEST_GRID))
    if min((*shape.grid, *shape.block, 1)) < 1 or is_too_large:
        raise Error(
            f"{kernel} cannot be launched with the grid {shape.grid} and block {shape.block}"
        )
    return shape
