"""Perfetto's protobuf, fast.

A varint may be padded to any length, so the packets of a batch can all have one size, and numpy
fills them in column by column. Field numbers come from the schema in the `perfetto` package.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as schema

from tirx_prof.capture.layouts import BEGIN, END, INSTANT
from tirx_prof.capture.model import Array
from tirx_prof.report.perfetto.timeline import (
    ROOT,
    Batch,
    Counter,
    Label,
    Mark,
    Slices,
    Timeline,
    encodable,
    in_batches,
)
from tirx_prof.support.integers import ceil_div

_Packet, _Event = schema.TracePacket, schema.TrackEvent
_SEQUENCE = 1
_VALUE_NAME_ID = 1
_PACKETS_AT_ONCE = 1 << 14
_VARINT, _FIXED64, _LENGTH_DELIMITED = 0, 1, 2
_MOST_PLAIN_BYTES, _FLOW_BYTES = 72, 10  # of a packet without flows, and of each flow
_VALUE_FIELDS = {int: "int_value", float: "double_value"}
_TYPES = np.zeros(3, np.uint8)
_TYPES[[BEGIN, END, INSTANT]] = _Event.TYPE_SLICE_BEGIN, _Event.TYPE_SLICE_END, _Event.TYPE_INSTANT


def write(timeline: Timeline, path: Path) -> None:
    """Write a timeline as Perfetto's protobuf."""
    with path.open("wb") as file:
        file.write(_names(timeline))
        file.writelines(_tracks(timeline))
        for batch in timeline.batches():
            if len(batch.kind):
                file.write(_packets(batch).data)
        interner = _Interner(len(timeline.names))
        for slices in timeline.slices:
            file.writelines(_slices(slices, interner))
        file.writelines(itertools.starmap(_counter, timeline.counters.items()))
        file.writelines(map(_single, timeline.single_marks))


def _names(timeline: Timeline) -> bytes:
    trace = schema.Trace()
    packet = trace.packet.add(
        trusted_packet_sequence_id=_SEQUENCE, sequence_flags=_Packet.SEQ_INCREMENTAL_STATE_CLEARED
    )
    packet.interned_data.debug_annotation_names.add(iid=_VALUE_NAME_ID, name="value")
    for index, name in enumerate(timeline.names):
        packet.interned_data.event_names.add(iid=index + 1, name=name)
    return bytes(trace.SerializeToString())


def _tracks(timeline: Timeline) -> Iterator[bytes]:
    parents = {track.parent for track in timeline.tracks}
    for first in range(0, len(timeline.tracks), _PACKETS_AT_ONCE):
        trace = schema.Trace()
        for number, parent, name in timeline.tracks[first : first + _PACKETS_AT_ONCE]:
            track = trace.packet.add(trusted_packet_sequence_id=_SEQUENCE).track_descriptor
            track.uuid, track.name, track.sibling_order_rank = number, name, number
            if parent != ROOT:
                track.parent_uuid = parent
            if number in timeline.counters:
                track.counter.unit_name = "%"
                track.counter.y_axis_share_key = "percent"
            if number in parents:
                track.child_ordering = schema.TrackDescriptor.EXPLICIT
        yield trace.SerializeToString()


def _counter(track: int, counter: Counter) -> bytes:
    trace = schema.Trace()
    for time_ns, percent in zip(*counter, strict=True):
        event = trace.packet.add(
            timestamp=time_ns, trusted_packet_sequence_id=_SEQUENCE
        ).track_event
        event.type, event.track_uuid = _Event.TYPE_COUNTER, track
        event.double_counter_value = percent
    return bytes(trace.SerializeToString())


def _single(mark: Mark) -> bytes:
    trace = schema.Trace()
    event = trace.packet.add(
        timestamp=mark.time_ns, trusted_packet_sequence_id=_SEQUENCE
    ).track_event
    event.type, event.track_uuid = int(_TYPES[mark.kind]), mark.track
    if mark.kind != END:
        event.name = mark.name
    for name, value in (mark.arguments or {}).items():
        event.debug_annotations.add(
            name=name, **{_VALUE_FIELDS.get(type(value), "string_value"): value}
        )
    return bytes(trace.SerializeToString())


class _Interner:
    """Encodes labels, with numbers in place of the names that they repeat."""

    def __init__(self, names_before: int) -> None:
        self._numbers = itertools.count(max(names_before, _VALUE_NAME_ID) + 1)
        self._new = schema.InternedData()
        self._number = functools.cache(self._intern)
        self._name = functools.cache(self._encode_name)
        self._argument = functools.lru_cache(maxsize=None, typed=True)(self._encode_argument)

    def encode(self, label: Label) -> bytes:
        """The fields of a track event that hold a label."""
        name, arguments = label
        return self._name(name) + b"".join(itertools.starmap(self._argument, arguments.items()))

    def definitions(self) -> bytes:
        """The packet that defines the numbers that have been given out since the last one."""
        trace = schema.Trace()
        trace.packet.add(trusted_packet_sequence_id=_SEQUENCE, interned_data=self._new)
        self._new = schema.InternedData()
        return bytes(trace.SerializeToString())

    def _intern(self, table: str, name: str) -> int:
        number = next(self._numbers)
        getattr(self._new, table).add(iid=number, name=encodable(name))
        return number

    def _encode_name(self, name: str) -> bytes:
        return bytes(_Event(name_iid=self._number("event_names", name)).SerializeToString())

    def _encode_argument(self, name: str, value: float | str) -> bytes:
        event = _Event()
        event.debug_annotations.add(
            name_iid=self._number("debug_annotation_names", name),
            **{_VALUE_FIELDS.get(type(value), "string_value"): value},
        )
        return bytes(event.SerializeToString())


def _slices(slices: Slices, interner: _Interner) -> Iterator[bytes]:
    """For each slice, a begin whose fixed part is followed by its label, and an end."""
    labels = np.array([interner.encode(label) for label in slices.labels], object)
    label_bytes = np.array([len(label) for label in labels], np.int64)
    yield interner.definitions()
    for rows in in_batches(np.arange(len(slices.track))):
        label, halves = slices.label[rows], []
        for kind, time_ns in ((BEGIN, slices.start_ns), (END, slices.end_ns)):
            following = label_bytes[label] * (kind == BEGIN)
            row = _Row(len(_varint(_MOST_PLAIN_BYTES + int(following.max()))))
            row.start_event(time_ns[rows])
            row.constant(_Event, "type", int(_TYPES[kind]))
            row.column(_Event, "track_uuid", slices.track[rows])
            packets = row.fill(len(rows), following)
            halves.append(packets.view(f"V{packets.shape[1]}").reshape(-1).tolist())
        pieces = zip(halves[0], labels[label].tolist(), halves[1], strict=True)
        yield b"".join(itertools.chain.from_iterable(pieces))


class _Row:
    """The bytes of one packet, with holes for columns. Lengths take `length_bytes` each."""

    def __init__(self, length_bytes: int = 1) -> None:
        self.template = bytearray()
        self.lengths: list[int] = []  # where the length of each submessage stands
        self._length_bytes = length_bytes
        self._varints: list[tuple[int, int, Array]] = []
        self._blocks: list[tuple[int, Array]] = []

    def constant(self, message: Any, field: str, value: int) -> None:
        self.template += _key(message, field, _VARINT) + _varint(value)

    def column(self, message: Any, field: str, values: Array) -> None:
        self.template += _key(message, field, _VARINT)
        width = len(_varint(int(values.max())))
        self._varints.append((len(self.template), width, values))
        self.template += bytes(width)

    def repeated_fixed64(self, message: Any, field: str, values: Array) -> None:
        """Add a field that is repeated for each column of a 2-D array."""
        key = np.frombuffer(_key(message, field, _FIXED64), np.uint8)
        fields = np.empty((*values.shape, len(key) + 8), np.uint8)
        fields[..., : len(key)] = key
        fields[..., len(key) :] = values.astype("<u8")[..., None].view(np.uint8)
        self._blocks.append((len(self.template), fields.reshape(len(values), -1)))
        self.template += bytes(fields[0].size)

    def submessage(self, message: Any, field: str) -> None:
        """Start a message that runs to the row's end."""
        self.template += _key(message, field, _LENGTH_DELIMITED)
        self.lengths.append(len(self.template))
        self.template += bytes(self._length_bytes)

    def start_event(self, time_ns: Array) -> None:
        """Start a packet, and in it a track event."""
        self.submessage(schema.Trace, "packet")
        self.column(_Packet, "timestamp", time_ns)
        self.constant(_Packet, "trusted_packet_sequence_id", _SEQUENCE)
        self.constant(_Packet, "sequence_flags", _Packet.SEQ_NEEDS_INCREMENTAL_STATE)
        self.submessage(_Packet, "track_event")

    def fill(self, rows: int, following_bytes: Array | None = None) -> Array:
        """The packets. Their lengths include `following_bytes`, which the caller appends."""
        varints = list(self._varints)
        for place in self.lengths:
            end = place + self._length_bytes
            length = len(self.template) - end
            self.template[place:end] = _varint(length, self._length_bytes)
            if following_bytes is not None:
                varints.append((place, self._length_bytes, length + following_bytes))
        packets = np.tile(np.frombuffer(bytes(self.template), np.uint8), (rows, 1))
        for place, width, values in varints:
            for byte in range(width):
                digit = (values >> 7 * byte).astype(np.uint8)
                packets[:, place + byte] = digit | 0x80 if byte < width - 1 else digit
        for place, block in self._blocks:
            packets[:, place : place + block.shape[1]] = block
        return packets


def _packets(batch: Batch) -> Array:
    flows = {"flow_ids": batch.arrows_from, "terminating_flow_ids": batch.arrows_to}
    flow_count = sum(ids.shape[1] for ids in flows.values() if ids is not None)
    row = _Row(len(_varint(_MOST_PLAIN_BYTES + _FLOW_BYTES * flow_count)))
    row.start_event(batch.time_ns)
    row.column(_Event, "type", _TYPES[batch.kind])
    row.column(_Event, "name_iid", batch.name + 1)
    row.column(_Event, "track_uuid", batch.track)
    for field, ids in flows.items():
        if ids is not None:
            row.repeated_fixed64(_Event, field, ids)
    rows, valued = len(batch.kind), batch.valued
    if not len(valued):
        return row.fill(rows).reshape(-1)

    plain_bytes, outer_lengths = len(row.template), list(row.lengths)
    row.submessage(_Event, "debug_annotations")
    row.constant(schema.DebugAnnotation, "name_iid", _VALUE_NAME_ID)
    values = np.zeros(rows, np.uint64)
    values[valued] = batch.value.view(np.uint64)
    row.column(schema.DebugAnnotation, "int_value", values)
    packets = row.fill(rows)
    if len(valued) == rows:
        return packets.reshape(-1)
    # The rows without a value are cut short. Such a batch has no flows, so a length is one byte.
    plain = np.ones(rows, bool)
    plain[valued] = False
    for place in outer_lengths:
        packets[:, place] -= plain * np.uint8(packets.shape[1] - plain_bytes)
    kept = np.ones(packets.shape, bool)
    kept[:, plain_bytes:] = ~plain[:, None]
    return np.asarray(packets[kept])


def _key(message: Any, field: str, wire_type: int) -> bytes:
    return _varint(int(message.DESCRIPTOR.fields_by_name[field].number) << 3 | wire_type)


def _varint(value: int, least_bytes: int = 1) -> bytes:
    width = max(least_bytes, ceil_div(value.bit_length(), 7))
    return bytes(value >> 7 * byte & 0x7F | 0x80 * (byte < width - 1) for byte in range(width))
