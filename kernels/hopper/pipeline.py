"""A ring of stages between a TMA producer and warpgroups that consume."""

from collections.abc import Sequence
from typing import Any

from tvm.backend.cuda import lang
from tvm.script import tirx as T

from tirx_prof.codegen.arch import WARPGROUP_THREADS
from tirx_prof.codegen.ir import Expr
from tirx_prof.kernels.hopper.checks import Kind, Ring, noted, refusal, require_uncommitted
from tirx_prof.kernels.hopper.shared import SharedTiles
from tirx_prof.kernels.hopper.threads import when
from tirx_prof.kernels.hopper.tma import TensorMap, copy_bytes


@T.meta_class
class Pipeline:
    """The full and empty mbarriers of a ring of stages between a TMA producer and consumers.

    Create all pipelines, call `publish` once, then take a `writer` or a `reader` in each role. In a
    cluster, a stage is free once every block has released it.
    """

    def __init__(
        self, pool: Any, stages: int, thread: Expr, *, consumers: int, cluster: int = 1
    ) -> None:
        self.stages, self.thread, self.cluster = stages, thread, cluster
        if min(stages, consumers, cluster) < 1:
            raise refusal("a pipeline's stages, consumers and cluster are each at least 1")
        releases = consumers * cluster
        with noted(Kind.PIPELINE) as event:
            self.barriers = lang.Pipeline(
                pool, stages, full="tma", empty="mbar", init_empty=releases, leader=thread == 0
            )
            full, empty = self.barriers.full.buf, self.barriers.empty.buf
            self._ring = event.subject = Ring(stages, consumers, cluster, full, empty)
            event.amount = pool.max_offset
        require_uncommitted(pool)

    def publish(self) -> None:
        """Make the new barriers visible to TMA and to all threads of the cluster."""
        with noted(Kind.PUBLISH):
            T.evaluate(T.ptx["fence.mbarrier_init.release.cluster"]())
            if self.cluster == 1:
                T.evaluate(T.cuda.cta_sync())
            else:
                T.evaluate(T.ptx["barrier.cluster.arrive.relaxed.aligned"]())
                T.evaluate(T.ptx["barrier.cluster.wait.aligned"]())

    def writer(self) -> "Writer":
        """A new pipeline state for the producer."""
        return Writer(self)

    def reader(self) -> "Reader":
        """A new pipeline state for a consumer."""
        return Reader(self)


class _End:
    """A role's place in the ring."""

    def __init__(self, pipeline: Pipeline, phase: int) -> None:
        self._pipeline = pipeline
        with noted(Kind.END, pipeline._ring) as event:
            self._state = lang.PipelineState(pipeline.stages, phase)
            self.stage = self._state.stage
            event.stage = self.stage.source

    def _noted(self, kind: Kind, amount: Expr = None) -> Any:
        return noted(kind, self._pipeline._ring, amount=amount, stage=self.stage.source)


@T.meta_class
class Writer(_End):
    """The producer's state: for each stage, `acquire`, `load` and `advance`."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline, 1)  # all stages start free

    def acquire(self) -> None:
        """Wait until the stage is free."""
        with self._noted(Kind.ACQUIRE):
            self._pipeline.barriers.empty.wait(self.stage, self._state.phase)

    def load(self, *copies: tuple[TensorMap, SharedTiles, Sequence[Expr]]) -> None:
        """Fill the stage, and count its bytes. Each copy is a map, its tiles, and coordinates."""
        if not copies or any(not isinstance(it, tuple | list) or len(it) != 3 for it in copies):
            raise refusal("load() takes a tuple (tensor_map, tiles, at) for each tile of the stage")
        sizes = [copy_bytes(source, tiles) for source, tiles, _ in copies]
        if None in sizes:
            raise refusal("load() counts only boxes of constant size; use expect() for others")
        barrier = self.expect(sum(filter(None, sizes)))
        for source, tiles, at in copies:
            source.load_tile(tiles, self.stage, at, barrier)

    def expect(self, size_bytes: Expr) -> Expr:
        """Instead of `load`: announce all the bytes of your own copies; returns their barrier."""
        full = self._pipeline.barriers.full
        with self._noted(Kind.EXPECT, size_bytes):
            full.arrive(self.stage, size_bytes)
        return full.ptr_to([self.stage])

    def advance(self) -> None:
        """Go to the next stage."""
        with self._noted(Kind.WRITER_ADVANCE):
            self._state.advance()

    def finish(self) -> None:
        """Keep the block alive until its peers have sent their last releases."""
        if self._pipeline.cluster > 1:
            with T.serial(self._pipeline.stages, unroll=False):
                self.acquire()
                self.advance()


@T.meta_class
class Reader(_End):
    """A consumer's state: `wait`, use `stage`, `advance`; `release` each finished stage."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline, 0)

    def wait(self) -> None:
        """Wait until the stage is full."""
        with self._noted(Kind.WAIT):
            self._pipeline.barriers.full.wait(self.stage, self._state.phase)

    def advance(self) -> None:
        """Go to the next stage."""
        with self._noted(Kind.READER_ADVANCE):
            self._state.advance()

    def release(self, behind: int = 0) -> None:
        """Hand back the current stage, or the one that many before it."""
        pipeline = self._pipeline
        if not 0 <= behind <= pipeline.stages:
            raise refusal(
                f"behind is from 0 to the pipeline's {pipeline.stages} stages, not {behind}"
            )
        stage = self.stage
        if behind:
            stage = T.Select(stage < behind, stage + pipeline.stages, stage) - behind
        thread = pipeline.thread % WARPGROUP_THREADS
        with self._noted(Kind.RELEASE, behind), when(thread < pipeline.cluster):
            pipeline.barriers.empty.arrive(stage, remote=thread if pipeline.cluster > 1 else None)
