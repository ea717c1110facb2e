"""The .tirxprof file: a zip of `manifest.json` and one entry for each column.

A column is stored as the differences of its little-endian integers, with the first bytes of all
before the second bytes of all, which deflate shrinks well. Nothing in a file is ever executed.
"""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tirx_prof.capture.model import (
    MAX_LANES,
    MAX_RECORDS,
    Array,
    Lanes,
    Trace,
)
from tirx_prof.capture.program import Program
from tirx_prof.capture.recording import Recording
from tirx_prof.capture.table import Table
from tirx_prof.capture.validation import require, validate
from tirx_prof.support.errors import TraceError
from tirx_prof.support.file_kinds import EMPTY, OTHER_ZIP, identify
from tirx_prof.support.files import (
    CAPTURE_MANIFEST,
    CAPTURE_SUFFIX,
    StrPath,
    holds_capture,
    replacing,
)
from tirx_prof.support.frames import Source
from tirx_prof.support.schema import FieldError, hints_of, typed_fields

FORMAT, VERSION = "tirx-prof capture", 4
_MOST_MANIFEST_BYTES = 1 << 28
_MANIFEST = {
    "program": dict | None,
    "traces": list[dict[str, Any]],
    "sources": list,
    "warnings": tuple[str, ...],
    "merged": bool,
}
PartT = TypeVar("PartT", Trace, Program)


def save_recording(recording: Recording, path: StrPath) -> None:
    """Write a capture file, atomically."""
    tables: dict[str, Table] = {}
    sources: dict[Source, int] = {}  # each text is stored once, however many traces point into it

    def describe(folder: str, part: Trace | Program) -> dict[str, Any]:
        fields = {f.name: getattr(part, f.name) for f in dataclasses.fields(part)}
        own = {name: fields.pop(name) for name in _tables_of(type(part))}
        tables.update({f"{folder}/{name}": table for name, table in own.items() if len(table)})
        if isinstance(part, Trace):
            fields["sources"] = [sources.setdefault(it, len(sources)) for it in part.sources]
        if isinstance(part, Trace) and part.samples:
            numbers = [sources.setdefault(it, len(sources)) for it in part.samples.sources]
            fields["samples"] = vars(part.samples) | {"sources": numbers}
        return fields | {"rows": {name: len(table) for name, table in own.items()}}

    content = vars(recording) | {
        "program": recording.program and describe("program", recording.program),
        "traces": [describe(f"traces/{n}", it) for n, it in enumerate(recording.traces)],
        "sources": list(sources),
    }
    manifest = json.dumps({"format": FORMAT, "version": VERSION} | content, default=vars)
    if len(manifest) > _MOST_MANIFEST_BYTES:
        raise TraceError(
            f"cannot write {path}: describing its examined launches takes {len(manifest)} bytes, "
            f"and a capture holds at most {_MOST_MANIFEST_BYTES}"
        )
    with (
        replacing(path, is_capture=True) as scratch,
        zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive,
    ):
        archive.writestr(CAPTURE_MANIFEST, manifest)
        for name, table in tables.items():
            for column, array in table.columns().items():
                steps = np.diff(array, prepend=array.dtype.type(0))
                planes = steps.view(np.uint8).reshape(-1, array.dtype.itemsize).T
                archive.writestr(f"{name}/{column}", planes.tobytes())


def is_capture_file(path: StrPath) -> bool:
    """Whether a file is named like a capture or starts like one, whole or not."""
    try:
        Path(path).open("rb").close()
        return Path(path).suffix == CAPTURE_SUFFIX or holds_capture(os.path.realpath(path))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def load_recording(path: StrPath) -> Recording:
    """Read a capture file, or refuse it by name."""
    is_named_so = is_capture_file(path)
    if not holds_capture(os.path.realpath(path)):
        kind = identify(path)
        if not is_named_so or kind not in (None, EMPTY, OTHER_ZIP):
            raise TraceError(
                f"{path} is not a tirx-prof capture" + (f": it is {kind}" if kind else "")
            )
    try:
        with zipfile.ZipFile(path) as archive:
            recording = _Reader(archive, path).read()
        validate(recording)
    except TraceError:
        raise
    except FieldError as error:
        raise TraceError(f"{path} is damaged by a wrong field: {error}") from None
    except MemoryError:
        raise TraceError(f"{path} is too large for the memory that is free") from None
    except Exception as error:  # zipfile, zlib and json each have their own
        raise TraceError(f"{path} is cut short or damaged: {error}") from None
    return recording


class _Reader:
    """Reads an open capture file of any format."""

    def __init__(self, archive: zipfile.ZipFile, path: StrPath) -> None:
        self._archive, self._path = archive, path

    def read(self) -> Recording:
        size_bytes = self._archive.getinfo(CAPTURE_MANIFEST).file_size
        require(size_bytes <= _MOST_MANIFEST_BYTES, "manifest size")
        manifest = json.loads(self._archive.read(CAPTURE_MANIFEST))
        typed_fields(manifest, {"format": str, "version": int})
        require(manifest["format"] == FORMAT, "format name")
        if manifest["version"] not in range(1, VERSION + 1):
            raise TraceError(
                f"{self._path} is in capture format {manifest['version']!r}, and this release "
                f"reads formats up to {VERSION}; upgrade tirx-prof"
            )
        if manifest["version"] < 3:
            trace = self._part(Trace, "", _from_format_3(_upgraded_trace(manifest)))
            return Recording((trace,), merged=manifest.get("merged") is True)
        fields = typed_fields(manifest, _MANIFEST)
        sources, program = fields.pop("sources"), fields.pop("program")
        upgraded = _from_format_3 if manifest["version"] == 3 else dict
        traces = [
            self._part(Trace, f"traces/{n}/", _with_sources(upgraded(it), sources))
            for n, it in enumerate(fields.pop("traces"))
        ]
        program = None if program is None else self._part(Program, "program/", program)
        return Recording(tuple(traces), program, **fields)

    def _part(self, kind: type[PartT], folder: str, fields: dict[str, Any]) -> PartT:
        kinds = _tables_of(kind)
        rows = typed_fields(typed_fields(fields, {"rows": dict})["rows"], dict.fromkeys(kinds, int))
        tables = {name: self._table(it, folder + name, rows[name]) for name, it in kinds.items()}
        described: type = kind
        hints = {name: hint for name, hint in hints_of(described).items() if name not in kinds}
        return kind(**typed_fields(fields, hints), **tables)  # type: ignore[arg-type]

    def _table(self, kind: type[Table], name: str, rows: int) -> Table:
        most = MAX_LANES if kind is Lanes else MAX_RECORDS
        if not 0 <= rows <= most:
            raise TraceError(f"{self._path} claims {rows} {name}; at most {most} can be read")
        if not rows:
            return kind.of(0)
        types = kind.dtypes().items()
        return kind(**{c: _column(self._archive, f"{name}/{c}", t, rows) for c, t in types})


def _tables_of(kind: type) -> dict[str, type[Table]]:
    """The fields of a dataclass that are tables."""
    return {name: it for name, it in hints_of(kind).items() if it in Table.__subclasses__()}


def _with_sources(fields: dict[str, Any], sources: list[Any]) -> dict[str, Any]:
    """A trace's fields, or its samples', with the sources in place of their numbers."""
    numbers = typed_fields(fields, {"sources": list[int]})["sources"]
    require(all(number in range(len(sources)) for number in numbers), "source")
    fields = fields | {"sources": [sources[number] for number in numbers]}
    if isinstance(fields.get("samples"), dict):
        fields["samples"] = _with_sources(fields["samples"], sources)
    return fields


def _upgraded_trace(manifest: dict[str, Any]) -> dict[str, Any]:
    """A trace's fields in format 3, from a manifest of format 1 or 2, which described just one."""
    trace: dict[str, Any] = {"examination": None}
    launch: dict[str, Any] = {"kernel_id": "", "namesake": 0, "row": None}
    if manifest["version"] == 1:
        trace |= {"counters": None, "samples": None, "places": [], "sources": [], "card": None}
        launch |= {"groups": [], "rank": None, "frames": []}
    launches = typed_fields(manifest, {"launches": list[dict[str, Any]]})["launches"]
    return manifest | trace | {"launches": [it | launch for it in launches]}


def _from_format_3(trace: dict[str, Any]) -> dict[str, Any]:
    """A trace's fields, with those that format 4 added."""

    def with_fields(parent: dict[str, Any], name: str, **added: Any) -> dict[str, Any]:
        own = typed_fields(parent, {name: dict | None})[name]
        return parent | {name: own and own | added}

    launches = typed_fields(trace, {"launches": list[dict[str, Any]]})["launches"]
    launches = [with_fields(it, "disturbance", method=None) | {"slowdown": None} for it in launches]
    return with_fields(trace, "examination", tracks=None, sampled_waits=[]) | {"launches": launches}


def _column(archive: zipfile.ZipFile, name: str, dtype: np.dtype[Any], rows: int) -> Array:
    require(archive.getinfo(name).file_size == rows * dtype.itemsize, f"length of {name}")
    planes = np.frombuffer(archive.read(name), np.uint8).reshape(dtype.itemsize, rows)
    steps = planes.T.copy().view(dtype).reshape(rows)
    return np.cumsum(steps, dtype=dtype, out=steps)
