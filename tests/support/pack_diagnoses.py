"""Packs the captures of the diagnosis benchmark into one small file, for tests without a GPU.

    python -m bench.diagnosis --keep FOLDER
    python -m tests.support.pack_diagnoses FOLDER tests/data/diagnosis.tar.xz

Each timeline is cut down to its first block. No rule reads the texts of source files, or the CUDA,
operands and `not_issued` of samples, so these go. A case with a fault of the host keeps all its
launches; the others lose those that make their inputs. Counters, stalls and experiments stay whole.
"""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.diagnosis.cases import CASES
from tests.support.packed import pack
from tirx_prof.capture.file import load_recording, save_recording

LEFT_OUT = "our_prefill"  # even one block of it is very large


def first_block(trace):
    count = int(np.count_nonzero(trace.lanes.block == 0))
    assert not trace.lanes.block[:count].any()
    records = trace.first_records()[count]
    return dataclasses.replace(
        trace,
        lanes=trace.lanes.take(slice(count)),
        records=trace.records.take(slice(records)),
        values=trace.values.take(trace.values.record < records),
        sums=trace.sums.take(trace.sums.lane < count),
    )


def without_listing(trace):
    if not trace.samples:
        return dataclasses.replace(trace, sources=())
    kernels = tuple(
        dataclasses.replace(
            kernel,
            instructions=tuple(
                dataclasses.replace(it, not_issued={}, sass=it.opcode, cuda=None, cuda_line=None)
                for it in kernel.instructions
            ),
        )
        for kernel in trace.samples.kernels
    )
    samples = dataclasses.replace(trace.samples, kernels=kernels, sources=())
    return dataclasses.replace(trace, samples=samples, sources=())


def without_set_up(recording):
    """Only the launches in a case's NVTX ranges, and their kernels."""
    program = recording.program
    rows = np.flatnonzero(program.launches.scope >= 0)
    launches = program.launches.take(rows)
    used, kernel = np.unique(launches.kernel, return_inverse=True)
    program = dataclasses.replace(
        program,
        kernels=tuple(program.kernels[it] for it in used),
        launches=dataclasses.replace(launches, kernel=kernel.astype(launches.kernel.dtype)),
    )

    def renumbered(trace):
        moved = (dataclasses.replace(it, row=rows.tolist().index(it.row)) for it in trace.launches)
        return dataclasses.replace(trace, launches=tuple(moved))

    traces = tuple(map(renumbered, recording.traces))
    return dataclasses.replace(recording, program=program, traces=traces)


def main(folder, out):
    with tempfile.TemporaryDirectory() as cut:
        shutil.copy(Path(folder, "twins.json"), cut)
        for name in CASES.keys() - {LEFT_OUT}:
            recording = load_recording(Path(folder, f"{name}.tirxprof"))
            traces = tuple(without_listing(first_block(it)) for it in recording.traces)
            recording = dataclasses.replace(recording, traces=traces)
            if not CASES[name].is_of_host:
                recording = without_set_up(recording)
            save_recording(recording, Path(cut, f"{name}.tirxprof"))
        pack(cut, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
