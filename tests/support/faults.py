"""Our GEMM without its markers, and with one planted fault."""

import contextlib
from dataclasses import dataclass, field

import pytest
from tvm.script import tirx as T

import tirx_prof as tp
from bench.workloads import gemm as gemm_workload
from tests.support.subjects import spin_cycles
from tirx_prof.kernels import gemm
from tirx_prof.kernels.hopper import TileStore, pipeline
from tirx_prof.kernels.hopper.threads import when

SLOW_BLOCK = 7


def unmarked(**_):
    return tp.CudaProfiler(profiler_enabled=False)


def after(owner, method, extra):
    original = getattr(owner, method)
    return owner, method, lambda self, *a, **k: (original(self, *a, **k), extra(self))[0]


def spin_if(condition, cycles):
    def extra(_):
        with when(condition(T.cuda.mov_sreg(32, "ctaid.x"), T.cuda.mov_sreg(32, "tid.x"))):
            T.evaluate(spin_cycles(cycles))

    return extra


@dataclass(frozen=True)
class Fault:
    shape: tuple[int, int, int]
    patch: tuple | None = None
    config: gemm.Config = field(default_factory=gemm.Config)
    blocks: int | None = None

    def kernel(self):
        with pytest.MonkeyPatch.context() if self.patch else contextlib.nullcontext() as patches:
            if self.patch:
                patches.setattr(*self.patch)
            return gemm.make_kernel(self.config, unmarked)

    def arguments(self):
        case = gemm_workload.make_case(gemm.Problem(*self.shape))
        return *case, self.blocks or gemm.prepare(*case, self.config)[1][-1]


def _init(self, ring, original=pipeline.Writer.__init__):
    original(self, ring)
    self._state.init(0)


def _one_release(self, behind=0, original=pipeline.Reader.release):
    # The grid is flat, which the check of a pipeline's consumers cannot know.
    with when(self._pipeline.thread < 256 + 128 * T.cuda.mov_sreg(32, "ctaid.y")):
        original(self, behind)


def _more_bytes(self, size_bytes, original=pipeline.Writer.expect):
    return original(self, size_bytes + 1024)


WAVES, ONE_WAVE = (4224, 4096, 1024), (132 * 128, 256, 1024)
SLOW = {
    "tuned": Fault((4096, 4096, 4096)),
    "few-stages": Fault((4224, 4096, 2048), config=gemm.Config(stages=2)),
    "serial-epilogue": Fault((8448, 8192, 256), after(TileStore, "take", TileStore.finish)),
    # In one column, these tiles would also wait for DRAM.
    "133-tiles": Fault((19 * 128, 7 * 256, 1024), blocks=132),
    "slow-block": Fault(
        ONE_WAVE, after(pipeline.Reader, "wait", spin_if(lambda b, _: b == SLOW_BLOCK, 2000))
    ),
    "slow-consumer": Fault(
        WAVES, after(pipeline.Reader, "wait", spin_if(lambda _, thread: thread >= 256, 1500))
    ),
    "slow-producer": Fault(
        WAVES, after(pipeline.Writer, "acquire", spin_if(lambda _, thread: thread == 0, 1500))
    ),
}
HANGING = {
    "wrong-phase": Fault(ONE_WAVE, (pipeline.Writer, "__init__", _init)),
    "missing-arrival": Fault(ONE_WAVE, (pipeline.Reader, "release", _one_release)),
    "wrong-bytes": Fault(ONE_WAVE, (pipeline.Writer, "expect", _more_bytes)),
}

if __name__ == "__main__":
    import sys

    fault = (SLOW | HANGING)[sys.argv[1]]
    tp.build(fault.kernel())(*fault.arguments())
