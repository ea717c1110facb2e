"""Programs for tests, built around the real traces in tests/data/."""

import dataclasses
import functools

import numpy as np

from tests.support.packed import fault_file
from tirx_prof.capture.examination import Examination, Shape
from tirx_prof.capture.file import load_recording
from tirx_prof.capture.model import Lanes, Launch, Trace
from tirx_prof.capture.program import (
    Cause,
    Kernel,
    Launches,
    Pauses,
    Process,
    Program,
    Scopes,
    Stream,
    kernel_id,
)
from tirx_prof.capture.recording import Recording, number_namesakes
from tirx_prof.report.capture import Capture

DEVICE = "NVIDIA H200"
FOREIGN = "TVM did not compile it"
CUBLAS = (
    "sm90_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_segment_"
    "k_off_kernel__5x_cublas"
)
ADD = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, "
    "std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<float>, std::array<char*, 3ul>)"
)


@functools.cache
def real_trace(name):
    (trace,) = load_recording(fault_file(name)).traces
    return trace


class Builder:
    """Launches follow one another, `gap_ns` apart."""

    def __init__(self, rank=None, started_ns=10**18, *, is_complete=True):
        self.process = Process("model.py", rank, started_ns, DEVICE, is_complete)
        self.kernels, self.shapes, self.streams, self.names = {}, {}, {}, {}
        self.launches, self.scopes, self.pauses, self.traces = [], [], [], []
        self.now_ns, self.rows, self.scope = 1000, 0, -1

    def launch(
        self, name, ns, count=1, *, grid=132, gap_ns=500, stream=7, graph=0, code="", **more
    ):
        """`ns` is one duration or a list of them; `more` are fields of the kernel."""
        if more.get("kind", "kernel") == "kernel" and not more.get("by_tvm"):
            more.setdefault("not_examined", FOREIGN)
        kernel = Kernel(kernel_id(name, code.encode()), name, **more)
        shape = Shape((grid, 1, 1), (256, 1, 1)) if kernel.kind == "kernel" else Shape()
        durations = np.tile(np.asarray(ns, np.int64), count)
        end_ns = self.now_ns + np.cumsum(durations + gap_ns)
        self.launches.append(
            Launches.of(
                len(durations),
                kernel=self.kernels.setdefault(kernel, len(self.kernels)),
                shape=self.shapes.setdefault(shape, len(self.shapes)),
                stream=self.streams.setdefault(Stream(0, 0, stream), len(self.streams)),
                graph=graph,
                scope=self.scope,
                start_ns=end_ns - durations,
                end_ns=end_ns,
                size_bytes=0 if kernel.kind == "kernel" else 1 << 20,
            )
        )
        self.now_ns, self.rows = int(end_ns[-1]), self.rows + len(durations)
        return self

    def probed(self, fault, ns, count=1, *, name=None, **facts):
        """A kernel whose first launch has the lanes of a real trace; `facts` are examined ones."""
        trace = real_trace(fault)
        return self._examined(trace, name or trace.launches[0].kernel, ns, count, fault, facts)

    def unprobed(self, name, ns, count=1, *, grid=132, readings=None, **facts):
        """A kernel that was examined without probes; `readings` are fields of its trace."""
        launch = Launch(name, grid, "warp")
        trace = Trace("managed", "trace", (), (launch,), Lanes.of(0), device=DEVICE)
        return self._examined(
            dataclasses.replace(trace, **readings or {}), name, ns, count, "", facts
        )

    def pause(self, cause, ns):
        start_ns, self.now_ns = self.now_ns, self.now_ns + ns
        self.pauses.append(Pauses.of(1, cause=cause, start_ns=start_ns, end_ns=self.now_ns))
        return self

    def begin(self, name):
        number = self.names.setdefault(name, len(self.names))
        self.scopes.append({"name": number, "parent": self.scope, "start_ns": self.now_ns})
        self.scope = len(self.scopes) - 1
        return self

    def end(self):
        self.scopes[self.scope]["end_ns"] = self.now_ns
        self.scope = self.scopes[self.scope]["parent"]
        return self

    def recording(self):
        program = Program(
            self.process.started_ns,
            (self.process,),
            tuple(self.kernels),
            tuple(self.shapes),
            tuple(self.streams),
            tuple(self.names),
            launches=Launches.concatenate(self.launches),
            scopes=Scopes.concatenate([Scopes.of(1, thread=1, **it) for it in self.scopes]),
            pauses=Pauses.concatenate(self.pauses),
        )
        return number_namesakes(Recording(tuple(self.traces), program))

    def capture(self):
        return Capture(self.recording())

    def _examined(self, trace, name, ns, count, code, facts):
        launch = dataclasses.replace(
            trace.launches[0],
            kernel=name,
            rank=self.process.rank,
            kernel_id=kernel_id(name, code.encode()),
            row=self.rows,
        )
        shape = Shape((launch.blocks, 1, 1), (256, 1, 1))
        examination = Examination(shape, "sm_90a", 132, 168, 0, 0, float(np.median(ns)), **facts)
        origin_ns = trace.origin_ns + self.process.started_ns % 10**15 + self.now_ns
        self.traces.append(
            dataclasses.replace(
                trace, launches=(launch,), examination=examination, origin_ns=origin_ns
            )
        )
        self.pause(Cause.EXAMINING, 400_000)
        return self.launch(name, ns, count, grid=launch.blocks, code=code, by_tvm=True)


def model(rank=None, *, fault="slow-producer", gemm_ns=80_000, started_ns=10**18):
    """A copy, and then a GEMM of ours, a kernel without probes, and two of other libraries."""
    built = Builder(rank, started_ns).pause(Cause.COMPILING, 200_000)
    built.launch("memcpy HtoD", 20_000, kind="memcpy", stream=9)
    built.begin("step").begin("attention").probed(fault, gemm_ns, 10).end()
    built.unprobed("softmax_kernel", 2_000, 10, grid=64)
    built.launch(CUBLAS, 300_000, 10, graph=3).launch(ADD, 4_000, 40, grid=512)
    return built.end()
