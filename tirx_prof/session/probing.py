"""A build of one kernel with probes that takes the plain kernel's parameters, and its replay."""

import ctypes
import dataclasses
import struct
import time
from collections.abc import Mapping, Sequence

import numpy as np

from tirx_prof.capture.examination import SampledWait, Shape
from tirx_prof.capture.instructions import KernelSamples
from tirx_prof.capture.layouts import HEADER_WORDS, PREFIX_WORDS, Header
from tirx_prof.capture.model import Array, ProbeOverhead, Slowdown, Trace
from tirx_prof.codegen import ir
from tirx_prof.codegen.callback import source_of
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.cupti.driver import query
from tirx_prof.probes.options import ProbeOptions
from tirx_prof.probes.passes.placement import place_markers
from tirx_prof.probes.passes.refusal import naming_the_kernel
from tirx_prof.probes.probed import Probed, occupancy_flags, probe_overhead
from tirx_prof.probes.recorders.plan import LAUNCH_CONSTANTS, LAUNCH_FIELDS
from tirx_prof.probes.recorders.record_buffer import RecordBuffer
from tirx_prof.probes.recorders.sizing import check_blocks, choose_blocks, choose_capacity
from tirx_prof.session.builds import Build, signatures_in
from tirx_prof.session.replay import Replay
from tirx_prof.session.sampled_waits import sampled_waits
from tirx_prof.support.errors import MarkerError

MOST_LANES = 1 << 16  # unless the user names the blocks
_FIRST_TRY_BYTES = 1 << 29


class ProbedKernel:
    """One kernel of a build, with probes. `plain` describes it without, at its launch's size.

    Raises:
        MarkerError: It cannot have probes.
        CompileError: It does not build with them.
    """

    def __init__(self, build: Build, plain: KernelResources, options: ProbeOptions) -> None:
        name, lowering = plain.name, build.lowering
        module = ir.with_one_kernel(lowering.module, name) if lowering else None
        if lowering is None or module is None:
            raise MarkerError("its IR is not known, as it was built before the session began")
        with naming_the_kernel(module):
            everyone = {it: dataclasses.replace(plain, name=it) for it in build.signatures}
            self.probed = Probed(place_markers(module), options, everyone, for_replay=True)
            instrumented = self.probed.instrumented
            cuda = source_of(lowering, instrumented.module, postprocess=True)
            self.compilation = build.compile(cuda)
        plans = [it for it in instrumented.kernels if it.name == name]
        if not plans or signatures_in(cuda).get(name) != build.signatures[name]:
            raise MarkerError("its markers need parameters that the kernel itself does not take")
        self.plan = plans[0]
        staged_bytes = self.plan.encoding.shared_end_bytes
        self.dynamic_shared_bytes = max(staged_bytes, plain.dynamic_shared_bytes or 0)
        # The driver cannot tell spills from arrays.
        spilled = build.code(name).lined.resources[name].spill_store_bytes
        self._plain = dataclasses.replace(plain, spill_store_bytes=spilled)
        if flags := occupancy_flags(self.overhead):
            roomy, self.compilation = self.compilation, build.compile(cuda, flags)
            self.compilation = roomy if self.overhead.harms else self.compilation

    @property
    def overhead(self) -> ProbeOverhead:
        """What its probes take of an SM."""
        probed = dataclasses.replace(
            self.compilation.resources[self.plan.name],
            threads=self._plain.threads,
            dynamic_shared_bytes=self.dynamic_shared_bytes,
        )
        return probe_overhead(self.plan, self._plain, probed)

    def sampled_waits(self, samples: KernelSamples) -> tuple[SampledWait, ...]:
        """The shares that the plain build's samples give the waits that it has probes for."""
        reach = self.probed.instrumented.reaches.get(self.plan.name)
        warps_at = reach.warps_by_line() if reach else {}
        return tuple(sampled_waits(samples, self.plan, self.probed.places, warps_at))

    def record(self, replay: Replay, blocks: Sequence[int] | None) -> Trace:
        """Replay the launch with probes; once more with larger buffers if records did not fit."""
        trace = self._record(replay, self._blocks(replay.shape, blocks), 0)
        if trace.lanes.lost.any():
            most = int((trace.lanes.records + trace.lanes.lost).max())
            trace = self._record(replay, self._blocks(replay.shape, blocks), most)
        return trace

    def _blocks(self, shape: Shape, blocks: Sequence[int] | None) -> Array:
        groups = self.plan.groups(shape.threads)
        wanted = range(MOST_LANES // groups) if blocks is None else check_blocks(blocks)
        chosen = choose_blocks(wanted, shape.blocks, groups)
        if not len(chosen):
            raise MarkerError(f"none of the chosen blocks is in its grid of {shape.blocks}")
        return chosen

    def _record(self, replay: Replay, blocks: Array, expected_records: int) -> Trace:
        bench, groups = replay.bench, self.plan.groups(replay.shape.threads)
        free_bytes = query("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))
        capacity = choose_capacity(
            self.plan,
            len(blocks) * groups,
            free_bytes=free_bytes if expected_records else min(free_bytes, _FIRST_TRY_BYTES),
            expected_records=expected_records,
        )
        layout = RecordBuffer(self.plan, replay.shape.blocks, blocks, groups, capacity)
        buffer, table_address = bench.zeros(8 * layout.words), 0
        if (places := layout.table()) is not None:
            table = bench.allocate(places.nbytes)
            table.write(places.tobytes())
            table_address = table.address
        function = replay.load(
            self.compilation.cubin,
            self.plan.name,
            launch_constants(layout.fields(buffer.address, table_address)),
            self.dynamic_shared_bytes,
        )
        with replay.turn():
            # This also loads its code, which would read as a slow first wave.
            plain_ns, probed_ns = replay.time([replay.original, function])
            buffer.clear()
            replay.run(function)
        finished_ns, (rows, pitch) = time.time_ns(), layout.shape
        headers = buffer.read_rows(PREFIX_WORDS, pitch, rows, HEADER_WORDS)
        width = layout.used_words(int(buffer.read_rows(0, 1, 1, 1)[0, 0]), headers)
        words = buffer.read_rows(PREFIX_WORDS + HEADER_WORDS, pitch, rows, width)
        buffer.free()
        used = words[np.arange(width) < headers[:, Header.WORDS_STORED, None]]
        trace = self.probed.decode([layout.contents(headers, [used])], bench.gpu, finished_ns, None)
        slowdown = Slowdown(plain_ns / 1e3, probed_ns / 1e3)
        launch = dataclasses.replace(
            trace.launches[0], disturbance=self.overhead, slowdown=slowdown
        )
        return dataclasses.replace(trace, launches=(launch,))


def launch_constants(fields: Mapping[str, int]) -> dict[str, bytes]:
    """The variable of a probed module that holds these of the `LAUNCH_FIELDS`, and its bytes."""
    values = (fields.get(name, 0) for name in LAUNCH_FIELDS)
    return {LAUNCH_CONSTANTS: struct.pack(f"<{len(LAUNCH_FIELDS)}q", *values)}
