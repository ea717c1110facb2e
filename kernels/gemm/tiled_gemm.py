"""C = A @ B.T on Hopper: persistent blocks, a TMA producer and wgmma consumers."""

import functools
from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T

from tirx_prof.codegen.artifact import Artifact
from tirx_prof.codegen.ir import Buffer, Expr, PrimFunc
from tirx_prof.kernels.builds import build_whole
from tirx_prof.kernels.gemm.accumulators import TileAccumulators
from tirx_prof.kernels.gemm.config import Config
from tirx_prof.kernels.gemm.fused import EpilogueVectors
from tirx_prof.kernels.gemm.params import Block, Params, Tile
from tirx_prof.kernels.hopper import (
    ACTIVATIONS,
    held,
    named_barrier,
    set_registers,
    wgmma_wait,
    when,
)
from tirx_prof.probes.profiler import CudaProfiler

_STAGGER_BARRIER, _FIRST_IDLE_BARRIER = 1, 2


@T.meta_class
class _Stagger:
    """Holds the second of two consumers back, so that the first ends each tile earlier.

    Each one's epilogue then overlaps the other's MMAs. Without work to hide in the epilogue, only a
    block's last tile gains from that.
    """

    def __init__(self, block: Block, warp: Expr, is_last: Expr) -> None:
        config, steps = block.config, block.params.k_steps
        self._steps, self._warp = config.lead, warp
        # In a short tile, the first could otherwise arrive twice before the second has once.
        every = config.has_epilogue or not config.defers_stores
        self._applies = T.Or(is_last, steps > config.stages) if every else is_last
        first = T.max(steps - config.lead, 0)
        self._step = held(T.Select(T.And(self._applies, warp >= 4), first, -1))

    def hold(self, step: Expr) -> None:
        if self._steps:
            with when(step == self._step):
                named_barrier("sync", _STAGGER_BARRIER)

    def release(self) -> None:
        if self._steps:
            with when(T.And(self._applies, self._warp < 4)):
                named_barrier("arrive", _STAGGER_BARRIER)


@T.inline
def _produce(block: Block, prof: CudaProfiler) -> None:
    params = T.meta_var(block.params)
    order = block.order()
    ring = block.pipeline.writer()
    stride = block.config.tile_k
    k = block.k_slice * params.k_steps * stride
    while order.valid():
        tile = block.tile(order)
        size_bytes = block.load_bytes(tile)
        for _ in T.serial(params.k_steps, unroll=False):
            with prof.region("wait empty"):
                ring.acquire()
            with prof.region("load"):
                block.load(ring.stage, tile, k, ring.expect(size_bytes))
            ring.advance()
            k = k + stride
        # The next tile goes back along K, and so starts on what is still in L2.
        stride = -stride
        k = k + stride
        order.advance()
    ring.finish()


@T.inline
def _main_loop(
    acc: TileAccumulators, tile: Tile, ring: Any, stagger: _Stagger, steps: Expr, prof: CudaProfiler
) -> None:
    config = T.meta_var(acc.config)
    if config.promotes:
        acc.clear()
    for step in T.serial(steps, unroll=False):
        stagger.hold(step)
        if config.form.block_scales:
            acc.scales.advance(tile, step)
        with prof.region("wait full"):
            ring.wait()
        with prof.region("mma"):
            if config.promotes:
                acc.promote(ring, step)
            else:
                acc.multiply(ring.stage, accumulate=step > 0)
                # Without this branch, ptxas puts the release's arithmetic between the MMAs.
                if step > 0:
                    wgmma_wait(pending=1)
                    ring.release(behind=1)
        ring.advance()
        # The last tile leaves piece by piece while the tensor cores work on this one.
        if config.defers_stores:  # noqa: SIM102
            if acc.store.pending():
                with prof.region("store"):
                    acc.store.step()


@T.inline
def _skip_tile(block: Block, warp: Expr, ring: Any, stagger: _Stagger, steps: Expr) -> None:
    """Only release a tile's stages, in a warpgroup whose rows all lie outside C."""
    for step in T.serial(steps, unroll=False):
        stagger.hold(step)
        ring.wait()
        # No wgmma keeps the other warps up with the one that releases.
        named_barrier("sync", _FIRST_IDLE_BARRIER + warp // 4, warpgroups=1)
        ring.release()
        ring.advance()
    stagger.release()
    if block.config.split > 1:
        block.cluster_sum.stand_by()


@T.inline
def _consume(block: Block, warp: Expr, prof: CudaProfiler) -> None:
    config = T.meta_var(block.config)
    order = block.order()
    ring = block.pipeline.reader()
    acc = TileAccumulators(block, warp)
    acc.anchor()
    steps = held(block.params.k_steps)
    acc.look_ahead(order)
    while order.valid():
        with prof.region("tile", value=order.index):
            tile = block.tile(order)
            order.advance()
            stagger = _Stagger(block, warp, T.Not(order.valid()))
            if config.consumers == 1 or acc.meets_output(tile) != 0:
                _main_loop(acc, tile, ring, stagger, steps, prof)
                with prof.region("epilogue"):
                    stagger.release()
                    acc.look_ahead(order)
                    if config.defers_stores:
                        acc.store.flush()
                    fused = acc.fetch(tile)
                    if not config.promotes:
                        wgmma_wait()
                        acc.pin()
                        ring.release(behind=1)
                    acc.write(fused, tile, has_next=order.valid())
            else:
                _skip_tile(block, warp, ring, stagger, steps)
                acc.look_ahead(order)
    if config.out_dtype != "float32":
        with prof.region("store"):
            acc.store.finish()


def _matrix(handle: Any, shape: tuple[Expr, ...], dtype: str, transposed: bool = False) -> Buffer:
    """A strided matrix or, with three extents, a stack of them."""
    strides = (T.int32(), 1, T.int32()) if transposed else (T.int32(), T.int32(), 1)
    return T.match_buffer(handle, shape, dtype, strides=strides[-len(shape) :], align=1)


def _registers(config: Config) -> tuple[int, int]:
    """The registers of each producer thread, and of each consumer thread."""
    if config.consumers == 3:
        return 32, 160
    return (56, 224) if config.sum_registers <= 128 else (40, 232)


def make_kernel(config: Config, profiler: Callable[[], Any] = CudaProfiler) -> PrimFunc:
    """The TIRx of a GEMM, to build, profile or tune.

    Args:
        config: The tiling and the epilogue.
        profiler: Makes the object whose `role` and `region` mark the kernel.

    Returns:
        A function of `(a, b, c, clusters)`, then FP8's two scales, the bias if any, and ragged
        groups' ends. `prepare` gives those arguments.

    Raises:
        OperandError: The config has a `flaw`.
    """
    config.check()
    form, threads = config.form, 128 * (1 + config.consumers)
    a_axes, b_axes = 2 + (form.groups == "batched"), 2 + bool(form.groups)

    @T.prim_func
    def gemm(a: T.handle, b: T.handle, c: T.handle, clusters: T.int32) -> None:
        groups, m, n, k = T.int32(), T.int32(), T.int32(), T.int32()
        A = _matrix(a, (groups, m, k)[-a_axes:], config.dtype, form.a_transposed)
        B = _matrix(b, (groups, n, k)[-b_axes:], config.dtype, form.b_transposed)
        C = _matrix(c, (groups, m, n)[-a_axes:], config.out_dtype)
        vectors = EpilogueVectors(config, m, n)
        prof = profiler()
        params = Params(config, (A, B, C), vectors, clusters)

        with T.attr({"tirx.device_entry": T.bool(True)}):
            T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
            index = T.cta_id([params.clusters * config.blocks_per_cluster])
            if config.blocks_per_cluster > 1:
                T.cta_id_in_cluster([config.blocks_per_cluster])
            warp = T.warp_id([threads // 32])
            thread = T.thread_id([threads])
            if thread == 32:
                params.prefetch()
            pool = T.SMEMPool()
            block = Block(params, pool, index, thread)
            pool.commit()
            block.pipeline.publish()

            if warp < 4:
                if config.consumers > 1:
                    set_registers(_registers(config)[0])
                prof.role("producer")
                if thread == 0:
                    _produce(block, prof)
                if config.split > 1:
                    block.cluster_sum.stand_by()
            else:
                if config.consumers > 1:
                    set_registers(_registers(config)[1])
                prof.role("consumer")
                _consume(block, warp - 4, prof)
        if config.passes > 1:
            params.workspace.reduce()
            params.workspace.scratch.release()

    return gemm


@functools.cache
def build_kernel(config: Config) -> Artifact:
    """The cached build that `gemm` runs for a config. Its `resources` are the main kernel's."""
    activation = [ACTIVATIONS[name] for name in filter(None, [config.form.activation])]
    built = build_whole(make_kernel, config, type(config.form), *activation)
    built.resources.main = "gemm_kernel"
    return built
