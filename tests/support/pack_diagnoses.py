"""Packs the captures of the diagnosis benchmark into one small file, for tests without a GPU.

    python -m bench.diagnosis --keep FOLDER
    python -m tests.support.pack_diagnoses FOLDER tests/data/diagnosis.tar.xz

Each timeline is cut down to its first block, and samples lose their CUDA and their operands, which
no rule reads. Counters, stalls and experiments stay whole.
"""

import dataclasses
import io
import lzma
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tirx_prof.capture.file import load_recording, save_recording

LEFT_OUT = "our_prefill"  # even one block of it is a third of the file
FOR_TEXT = {"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "lc": 4, "pb": 0}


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


def without_cuda(sources):
    return tuple(it for it in sources if not it.file.endswith(".cu"))


def without_listing(trace):
    trace = dataclasses.replace(trace, sources=without_cuda(trace.sources))
    if not trace.samples:
        return trace
    kernels = tuple(
        dataclasses.replace(
            kernel,
            instructions=tuple(
                dataclasses.replace(it, sass=it.opcode, cuda=None, cuda_line=None)
                for it in kernel.instructions
            ),
        )
        for kernel in trace.samples.kernels
    )
    sources = without_cuda(trace.samples.sources)
    samples = dataclasses.replace(trace.samples, kernels=kernels, sources=sources)
    return dataclasses.replace(trace, samples=samples)


def small_capture(file):
    """Its members are not deflated, so that xz finds what the captures have in common."""
    recording, content = load_recording(file), io.BytesIO()
    traces = tuple(without_listing(first_block(it)) for it in recording.traces)
    with tempfile.TemporaryDirectory() as folder:
        save_recording(dataclasses.replace(recording, traces=traces), Path(folder, "cut"))
        with zipfile.ZipFile(Path(folder, "cut")) as cut, zipfile.ZipFile(content, "w") as stored:
            for name in cut.namelist():
                stored.writestr(zipfile.ZipInfo(name), cut.read(name))
    return content.getvalue()


def main(folder, out):
    kept = (it for it in sorted(Path(folder).glob("*.tirxprof")) if it.stem != LEFT_OUT)
    files = {it.name: small_capture(it) for it in kept}
    files["twins.json"] = Path(folder, "twins.json").read_bytes()
    with (
        lzma.open(out, "w", filters=[FOR_TEXT]) as xz,
        tarfile.open(fileobj=xz, mode="w") as archive,
    ):
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    main(*sys.argv[1:])
