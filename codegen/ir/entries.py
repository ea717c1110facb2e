"""The kernels within a PrimFunc, with their launch sizes and their threads' indices.

A kernel starts at a `T.device_entry()`, or else where its outermost thread axis is opened. In
apache-tvm, one that declares no id such as `T.thread_id` starts none, and what follows runs on the
host.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tvm_ffi

from tirx_prof.codegen.ir import lite, modules, nodes, source
from tirx_prof.codegen.ir.adapter import adapter
from tirx_prof.codegen.ir.nodes import Expr, IRModule, PrimFunc, Stmt, product
from tirx_prof.support.frames import Frame

_DEVICE_LAUNCH = 2  # CallingConv


@dataclass(frozen=True)
class DeviceEntry:
    """One kernel of a PrimFunc. Its sizes are expressions that the host evaluates.

    `decorator` is the line of a `@txl.kernel`, which declares the launch; empty for other kernels.
    """

    name: str
    statement: Stmt
    blocks: Expr
    threads: Expr
    dynamic_shared_bytes: Expr
    in_cluster: bool
    decorator: tuple[Frame, ...] = ()

    @property
    def extents(self) -> dict[str, Expr]:
        """The extent of each axis of the launch that it declares, such as "threadIdx.x"."""
        return _launch_extents(self.statement)

    def axes(self, prefix: str) -> tuple[int | None, ...]:
        """The x, y and z extents of "blockIdx" or "threadIdx"; None where it is not constant."""
        extents = _launch_extents(self.statement)
        return tuple(nodes.constant(extents.get(f"{prefix}.{axis}", 1)) for axis in "xyz")

    @property
    def in_pair(self) -> bool:
        """Whether blocks 2n and 2n + 1 share a cluster, with ranks that differ in the last bit."""
        return (self.axes("clusterCtaIdx")[0] or 1) % 2 == 0

    @property
    def grid_frames(self) -> tuple[Frame, ...]:
        """Where the source declares the grid."""
        return self._declaration("blockIdx") or source.frames(self.statement) or self.decorator

    @property
    def block_frames(self) -> tuple[Frame, ...]:
        """Where the source declares the block's size; empty if it does not."""
        return self._declaration("threadIdx")

    @property
    def shared_frames(self) -> tuple[Frame, ...]:
        """Where the source allocates its largest buffer in shared memory; empty if it has none."""
        shared = (
            it
            for it in nodes.walk(self.statement)
            if isinstance(it, adapter.AllocBuffer) and "shared" in nodes.scope_of(it.buffer)
        )
        largest = max(shared, key=lambda it: nodes.constant(_bytes_of(it)) or 0, default=None)
        return () if largest is None else source.frames(largest)

    @property
    def place(self) -> str:
        """The file and line at which the kernel starts, for messages."""
        located = (it for it in nodes.walk(self.statement) if adapter.source_ranges(it))
        return source.place(next(located, self.statement))

    @property
    def backend_config(self) -> str | None:
        """Its own settings for the compiler as JSON, or ""; None if its package has no such."""
        config: str | None = adapter.backend_config(self.statement)
        return config

    def _declaration(self, axes: str) -> tuple[Frame, ...]:
        statement = adapter.launch_declaration(self.statement, axes)
        return () if statement is None else source.frames(statement) or self.decorator


def is_entry(statement: Stmt) -> bool:
    """Whether device code starts here, unless it has started further out."""
    return bool(adapter.starts_kernel(statement) or adapter.thread_axis(statement))


def with_shared_bytes(entry: Stmt, size_bytes: int) -> Stmt:
    """A kernel's statement, changed to be launched with this much dynamic shared memory."""
    return adapter.with_shared_bytes(entry, size_bytes)


def is_lite(function: PrimFunc) -> bool:
    """Whether TIRx-lite built a function."""
    return lite.declared_arch(function) is not None


def lacks_callers(function: PrimFunc) -> bool:
    """Whether TIRx-lite built a function before tirx-prof could have it record helpers' callers."""
    return (
        is_lite(function)
        and not any(lite.was_traced(*it[:2]) for it in adapter.source_ranges(function))
        and all(len(source.frames(it)) < 2 for it in nodes.walk(function.body))
    )


def device_entries(function_name: str, function: PrimFunc) -> list[DeviceEntry]:
    """The kernels that a PrimFunc launches, under the names that TVM gives them."""

    def find(statement: Stmt) -> Iterator[Stmt]:
        if is_entry(statement):
            yield statement
        else:
            for block in nodes.blocks_of(statement):
                yield from find(block)

    stem = function_name.replace(".", "_")
    if function.attrs.get("calling_conv") != _DEVICE_LAUNCH:  # TVM has not split it off yet
        stem += "_kernel"
    decorator = source.frames(function) if is_lite(function) else ()
    return [
        _describe(f"{stem}{f'_{index}' if index else ''}", statement, decorator)
        for index, statement in enumerate(find(function.body))
    ]


def map_entries(module: IRModule, rewrite: Callable[[DeviceEntry], Stmt]) -> IRModule:
    """A module in which `rewrite(entry)` stands for each kernel."""

    def rewrite_function(name: str, function: PrimFunc) -> Stmt:
        entries = iter(device_entries(name, function))

        def visit(statement: Stmt) -> Stmt:
            if is_entry(statement):
                return rewrite(next(entries))
            blocks = [visit(block) for block in nodes.blocks_of(statement)]
            return nodes.with_blocks(statement, blocks)

        return visit(function.body)

    return modules.map_functions(module, rewrite_function)


def functions_that_launch(module: IRModule, kernel: str) -> list[str]:
    """The names of the function that holds a kernel, and of those that call that one by name."""
    functions = modules.functions(module)
    holders = [
        name
        for name, function in functions.items()
        if any(entry.name == kernel for entry in device_entries(name, function))
    ]
    return holders + [
        name
        for name, function in functions.items()
        for statement in nodes.walk(function.body)
        if nodes.op_name(statement).endswith("packed")
        and getattr(statement.value.args[0], "value", None) in holders
    ]


def with_one_kernel(module: IRModule, kernel: str) -> IRModule | None:
    """A module without the functions that launch only other kernels; None if it lacks this one."""
    names = {
        name: [entry.name for entry in device_entries(name, function)]
        for name, function in modules.functions(module).items()
    }
    if not any(kernel in own for own in names.values()):
        return None
    return modules.filter_functions(module, lambda name: kernel in names[name] or not names[name])


def thread_ids(entry: Stmt, threads: Any) -> dict[Expr, Any]:
    """The value of each variable or call that tells threads apart, for these linear indices."""
    extents = _launch_extents(entry)
    block = [nodes.constant(extents.get(f"threadIdx.{axis}", 1)) or 1 for axis in "xyz"]
    found: dict[Expr, Any] = adapter.declared_ids(entry, threads, block)
    for name, variable, extent in filter(None, map(adapter.thread_axis, nodes.walk(entry))):
        if name.startswith("threadIdx."):
            stride = math.prod(block[: "xyz".index(name[-1])])
            found[variable] = threads // stride % nodes.constant(extent)
    return found


def _describe(name: str, entry: Stmt, decorator: tuple[Frame, ...]) -> DeviceEntry:
    shared_bytes = adapter.declared_shared_bytes(entry)
    if shared_bytes is None:
        allocations = (it for it in nodes.walk(entry) if isinstance(it, adapter.AllocBuffer))
        sizes = [_bytes_of(it) for it in allocations if nodes.scope_of(it.buffer) == "shared.dyn"]
        shared_bytes = sizes[-1] if sizes else 0
    extents = _launch_extents(entry)
    blocks, threads, cluster = (
        product(extent for axis, extent in extents.items() if axis.startswith(prefix))
        for prefix in ("blockIdx.", "threadIdx.", "clusterCtaIdx.")
    )
    return DeviceEntry(
        name=name,
        statement=entry,
        blocks=blocks,
        threads=threads,
        dynamic_shared_bytes=shared_bytes,
        in_cluster=nodes.constant(cluster) != 1,
        decorator=decorator,
    )


def _bytes_of(allocation: Stmt) -> Expr:
    dtype = tvm_ffi.dtype(str(allocation.buffer.dtype))
    return product(allocation.buffer.shape) * ((dtype.bits * dtype.lanes + 7) // 8)


def _launch_extents(entry: Stmt) -> dict[str, Expr]:
    """The extent of each axis of the launch, such as "threadIdx.x", from ids and bound axes."""
    bound: dict[str, Expr] = {}
    for name, _, extent in filter(None, map(adapter.thread_axis, nodes.walk(entry))):
        bound.setdefault(name, extent)
    return bound | dict(adapter.declared_extents(entry))
