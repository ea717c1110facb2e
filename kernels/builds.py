"""The builds of our own kernels, which come whole from the disk cache where they can."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tvm

from tirx_prof.codegen import ir, whole_builds
from tirx_prof.codegen.artifact import Artifact
from tirx_prof.kernels import scratch
from tirx_prof.kernels.operands import ARCH
from tirx_prof.probes.build import Request, build, remember
from tirx_prof.probes.passes.regions import tag_with_regions

_adopted: dict[str, Artifact] = {}


class _UnparsedRequest(Request):
    """The request behind a build from the cache. Its kernel is parsed only if a profiler asks."""

    def __init__(self, make_kernel: Callable[[], Any]) -> None:
        vars(self)["_make_kernel"] = make_kernel

    @functools.cached_property
    def module(self) -> ir.IRModule:
        return ir.as_module(vars(self)["_make_kernel"]())


def build_whole(make_kernel: Callable[[Any], Any], config: Any, *uses: Any) -> Artifact:
    """The build of `make_kernel(config)`, for a config whose `repr` tells all of it.

    `uses` are functions that the kernel looks up by name. If one of them, or the config's class, is
    not tirx-prof's own, then no key covers its source, and only the compiler's output is cached.
    """
    scratch.register_hooks()
    if not all(_is_ours(it) for it in (make_kernel, type(config), *uses)):
        return build(make_kernel(config), ARCH)
    recipe = _recipe(make_kernel, config)
    if recipe in _adopted:
        return _adopted[recipe]
    key = None if _is_tvm_customised() else whole_builds.key_for(recipe)
    request = _UnparsedRequest(functools.partial(make_kernel, config))
    if key and (built := whole_builds.load(key, lambda: tag_with_regions(request.module))):
        remember(built, request)
    else:
        built = build(make_kernel(config), ARCH)
        if key:
            whole_builds.store(key, built)
    vars(built)["_recipe"] = recipe
    return built


def is_cached(make_kernel: Callable[[Any], Any], config: Any) -> bool:
    """Whether the disk cache holds the whole build of `make_kernel(config)`."""
    key = whole_builds.key_for(_recipe(make_kernel, config))
    request = _UnparsedRequest(functools.partial(make_kernel, config))
    return bool(key and whole_builds.load(key, lambda: tag_with_regions(request.module)))


def adopt(builds: Iterable[Artifact]) -> None:
    """Have this process use builds of our kernels that another one has made."""
    _adopted.update({it._recipe: it for it in builds if it._recipe})


def _recipe(make_kernel: Callable[[Any], Any], config: Any) -> str:
    return f"{make_kernel.__module__}.{make_kernel.__qualname__}({config!r}) for {ARCH}"


def _is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("tirx_prof.")


def _is_tvm_customised() -> bool:
    """Whether a session, a compile callback or a pass context has a part in TVM's builds."""
    context = tvm.transform.PassContext.current()
    settings = (context.config, context.instruments, context.required_pass, context.disabled_pass)
    return (
        hasattr(tvm.tirx.build, "__wrapped__")
        or tvm.get_global_func("tvm_callback_cuda_postproc", allow_missing=True) is not None
        or any(map(len, settings))
        or context.opt_level != tvm.transform.PassContext().opt_level
    )
