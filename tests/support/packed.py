"""Many captures in one file, at under half of their size and without loss.

    python -m tests.support.packed pack FOLDER ARCHIVE
    python -m tests.support.packed unpack ARCHIVE FOLDER

An archive is a tar.xz. `index.json` has the manifests, and any other files of the folder. Each
other member holds one column of all captures, less a guess at it from the other columns.
"""

import atexit
import collections
import functools
import io
import itertools
import json
import lzma
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import tirx_prof as tp
from tests.support.commands import DATA
from tirx_prof.capture.file import load_recording, save_recording

_XZ = {"id": lzma.FILTER_LZMA2, "preset": 6 | lzma.PRESET_EXTREME}
_FOR_TEXT, _FOR_WORDS = _XZ | {"lc": 4, "pb": 0}, _XZ | {"lc": 1, "lp": 1, "pb": 1}
# Columns whose steps would be larger than their values.
_UNORDERED = ("records/cycles", "records/time", "sums/cycles", "launches/end", "stalls/", "choice/")
_STEADY_CYCLES = 1500  # a correction after fewer cycles changes the clock's rate little


def fault_file(name):
    """A capture of one of `faults.SLOW`. Those that the docs use are not packed.

    "slow-block" and "133-tiles" have the times of all lanes, but the records of only 12 blocks.
    """
    file = DATA / "faults" / f"{name}.tirxprof"
    return file if file.exists() else unpacked("faults/others.tar.xz") / file.name


def load_fault(name):
    return tp.load(fault_file(name))


@functools.cache
def unpacked(name):
    """A folder with the files of an archive in tests/data, until this process ends."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    unpack(DATA / name, folder)
    return folder


def pack(folder, out):
    files, streams, types = {}, collections.defaultdict(list), {}
    for file in sorted(Path(folder).iterdir()):
        if file.suffix != ".tirxprof":
            files[file.name] = file.read_text()
            continue
        recording = load_recording(file)
        files[file.name] = manifest = _manifest_of(recording)
        parts = filter(None, [recording.program, *recording.traces])
        for part, fields in zip(parts, _parts(manifest).values(), strict=True):
            columns = {
                f"{table}/{name}": column
                for table in filter(fields["rows"].get, fields["rows"])
                for name, column in getattr(part, table).columns().items()
            }
            for name, column in columns.items():
                types[name] = column.dtype.str
                streams[name].append(_recoded(name, columns, -1).astype(np.int64))
    instructions = [it for kernel in _sampled(files) for it in kernel["instructions"]]
    stalls = [it.pop("stalls") for it in instructions]
    streams["offset"] = [[it.pop("offset") for it in instructions]]
    for reason in sorted(set().union(*stalls)):
        streams[f"stalls/{reason}"] = [[it.get(reason, 0) for it in stalls]]
    for kernel in _sampled(files):  # keeps each field's distinct values, and a number for each use
        distinct = collections.defaultdict(list)
        for name, value in (item for it in kernel["instructions"] for item in it.items()):
            if value not in distinct[name]:
                distinct[name].append(value)
            streams[f"choice/{name}"].append([distinct[name].index(value)])
        kernel["instructions"] = len(kernel["instructions"]), distinct
    members = {"index.json": json.dumps([types, files], separators=(",", ":")).encode()}
    members |= {name: _encoded(name, np.concatenate(it)) for name, it in streams.items()}
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    tar.seek(0)
    index = tar.read(tarfile.BLOCKSIZE + len(members["index.json"]) // 2 * 2)
    Path(out).write_bytes(
        lzma.compress(index, filters=[_FOR_TEXT]) + lzma.compress(tar.read(), filters=[_FOR_WORDS])
    )


def unpack(path, folder):
    with tarfile.open(path) as archive:
        members = {it.name: archive.extractfile(it).read() for it in archive}
    types, files = json.loads(members.pop("index.json"))
    streams = {name: iter(_decoded(name, it).tolist()) for name, it in members.items()}
    reasons = {name[7:]: it for name, it in streams.items() if name.startswith("stalls/")}
    for kernel in _sampled(files):
        count, distinct = kernel["instructions"]
        kernel["instructions"] = [
            {name: it[next(streams[f"choice/{name}"])] for name, it in distinct.items()}
            for _ in range(count)
        ]
        for instruction in kernel["instructions"]:
            stalls = +collections.Counter({name: next(it) for name, it in reasons.items()})
            instruction.update(offset=next(streams["offset"]), stalls=dict(stalls.most_common()))
    Path(folder).mkdir(exist_ok=True)
    for name, content in files.items():
        if isinstance(content, str):
            Path(folder, name).write_text(content)
        else:
            _write_capture(Path(folder, name), content, types, streams)


def _write_capture(path, manifest, types, streams):
    with zipfile.ZipFile(path, "w") as capture:
        capture.writestr("manifest.json", json.dumps(manifest))
        for folder, fields in _parts(manifest).items():
            columns = {
                name: np.fromiter(streams[name], np.int64, rows)
                for name in types
                if (rows := fields["rows"].get(name.split("/")[0]))
            }
            for name in sorted(columns):  # cycles before times
                columns[name] = _recoded(name, columns, 1)
                steps = np.diff(columns[name], prepend=0).astype(types[name])
                capture.writestr(f"{folder}/{name}", _planes(steps, np.uint8))


def _recoded(name, columns, sign):
    """A column less (-1) or plus (1) the guess at it. An end is near its start."""
    if name == "records/time_ns":
        return np.fromiter(_recoded_times(columns, sign), np.int64)
    if name == "records/cycles":  # steps within each lane
        lanes = np.split(columns[name], np.cumsum(columns["lanes/records"])[:-1])
        return np.concatenate([np.diff(it, prepend=0) if sign < 0 else it.cumsum() for it in lanes])
    guess = columns[name.replace("/end_ns", "/start_ns")] if name.endswith("/end_ns") else 0
    return columns[name] + sign * guess


def _recoded_times(columns, sign):
    """Times were rounded from cycles, so a clock that each time corrects guesses the next well."""
    lanes = (columns[f"lanes/{it}"].tolist() for it in ("start_ns", "end_ns", "cycles", "records"))
    records = zip(*(columns[f"records/{it}"].tolist() for it in ("cycles", "time_ns")), strict=True)
    for start_ns, end_ns, length, count in zip(*lanes, strict=True):
        clock_ns, rate, last = start_ns, (end_ns - start_ns) / max(length, 1), 0
        for cycles, given in itertools.islice(records, count):
            guess_ns = clock_ns + rate * (cycles - last)
            recoded = given + sign * round(guess_ns)
            yield recoded
            time_ns = given if sign < 0 else recoded
            clock_ns = min(max(guess_ns, time_ns - 0.45), time_ns + 0.45)
            rate += (clock_ns - guess_ns) / (cycles - last + _STEADY_CYCLES)
            last = cycles


def _encoded(name, values):
    """The sign goes into the lowest bit, so that the high bytes of small numbers are zero."""
    steps = values if name.startswith(_UNORDERED) else np.diff(values, prepend=0)
    steps = steps.astype(np.int64)
    return _planes(((steps << 1) ^ (steps >> 63)).astype(">i8"), np.uint16)


def _decoded(name, content):
    folded = np.frombuffer(content, np.uint16).reshape(4, -1).T.copy().view(">i8").ravel()
    steps = (folded >> 1) ^ -(folded & 1)
    return steps if name.startswith(_UNORDERED) else np.cumsum(steps)


def _planes(values, word):
    """The first words of all values, then the second ones."""
    return values.view(word).reshape(-1, values.itemsize // word().itemsize).T.tobytes()


def _manifest_of(recording):
    with tempfile.TemporaryDirectory() as folder:
        save_recording(recording, Path(folder, "capture"))
        return json.loads(zipfile.Path(Path(folder, "capture"), "manifest.json").read_bytes())


def _parts(manifest):
    """The fields of the program and of each trace, by their folder in a capture file."""
    parts = {"program": manifest["program"]} if manifest["program"] else {}
    return parts | {f"traces/{n}": it for n, it in enumerate(manifest["traces"])}


def _sampled(files):
    traces = (trace for it in files.values() if isinstance(it, dict) for trace in it["traces"])
    return [kernel for it in traces if it["samples"] for kernel in it["samples"]["kernels"]]


if __name__ == "__main__":
    {"pack": pack, "unpack": unpack}[sys.argv[1]](*sys.argv[2:])
