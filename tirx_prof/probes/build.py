"""`build`: compiling a kernel without probes, whether or not it has markers."""

import contextvars
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from tirx_prof.codegen import ir
from tirx_prof.codegen.artifact import Artifact, build_artifact
from tirx_prof.codegen.dumps import Dumps
from tirx_prof.codegen.ir import IRModule, PrimFunc
from tirx_prof.probes.markers import erase_markers
from tirx_prof.probes.passes.regions import tag_with_regions
from tirx_prof.support.files import StrPath


@dataclass(frozen=True)
class Request:
    """What `build` was asked for, markers included; a session sees only what TVM is given."""

    module: IRModule
    flags: Sequence[str] = ()
    ptxas_flags: Sequence[str] = ()


current_request = contextvars.ContextVar[Request | None]("request", default=None)
# The request behind each artifact that is still referenced, by the artifact's `id`.
requests: dict[int, Request] = {}


def build(
    kernel: PrimFunc | IRModule,
    arch: str | None = None,
    *,
    dump_ptx: StrPath | None = None,
    dump_source: StrPath | None = None,
    dump_sass: StrPath | None = None,
    flags: Sequence[str] = (),
    ptxas_flags: Sequence[str] = (),
    lineinfo: bool = False,
) -> Artifact:
    """Compile a kernel with its markers erased. This needs no GPU.

    Args:
        kernel: A `@T.prim_func`, `@T.function` or `@txl.kernel`, or a module.
        arch: Such as "sm_90a"; by default the GPU's, or sm_90a if there is none.
        dump_ptx, dump_source, dump_sass: Files to write the PTX, the CUDA and the SASS to.
        flags, ptxas_flags: More flags for nvcc or NVRTC, and for ptxas.
        lineinfo: Make the cubin point tools such as Nsight Compute at the Python source.

    Returns:
        The build, which can be called and inspected.

    Raises:
        CompileError: TVM, the CUDA compiler or ptxas refused the kernel.
        ToolchainError: There is no usable CUDA compiler.
    """
    module = ir.as_module(kernel)
    request = Request(module, flags, ptxas_flags)
    token = current_request.set(request)
    try:
        artifact = build_artifact(
            erase_markers(module),
            arch,
            dumps=Dumps(source=dump_source, ptx=dump_ptx, sass=dump_sass),
            flags=flags,
            ptxas_flags=ptxas_flags,
            lineinfo=lineinfo,
            tag=lambda: tag_with_regions(module),
        )
    finally:
        current_request.reset(token)
    remember(artifact, request)
    return artifact


def remember(artifact: Artifact, request: Request) -> None:
    """Keep an artifact's request for as long as it lives."""
    requests[id(artifact)] = request
    weakref.finalize(artifact, requests.pop, id(artifact))
