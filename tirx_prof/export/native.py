"""Perfetto's protobuf, fast.

A varint may be padded to any length, so the packets of a batch can all have one size, and numpy
fills them in column by column. Field numbers come from the schema in the `perfetto` package.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as schema

from tirx_prof.export.timeline import ROOT, Batch, Mark, Timeline
from tirx_prof.trace.layouts import BEGIN, END, INSTANT
from tirx_prof.trace.model import Array

_Packet, _Event = schema.TracePacket, schema.TrackEvent
_SEQUENCE = 1
_VALUE_NAME_ID = 1
_PACKETS_AT_ONCE = 1 << 14
_VARINT, _LENGTH_DELIMITED = 0, 2
_INT64_BYTES = 10
_TYPES = np.zeros(3, np.uint8)
_TYPES[[BEGIN, END, INSTANT]] = _Event.TYPE_SLICE_BEGIN, _Event.TYPE_SLICE_END, _Event.TYPE_INSTANT


def write(timeline: Timeline, path: Path) -> None:
    """Write the whole timeline."""
    with path.open("wb") as file:
        file.write(_names(timeline))
        file.writelines(_tracks(timeline))
        for batch in timeline.batches():
            if len(batch.kind):
                file.write(_packets(batch).data)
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
            if number in parents:
                track.child_ordering = schema.TrackDescriptor.EXPLICIT
        yield trace.SerializeToString()


def _single(mark: Mark) -> bytes:
    trace = schema.Trace()
    event = trace.packet.add(
        timestamp=mark.time_ns, trusted_packet_sequence_id=_SEQUENCE
    ).track_event
    event.type, event.track_uuid = int(_TYPES[mark.kind]), mark.track
    if mark.kind != END:
        event.name = mark.name
    event.flow_ids.extend(mark.arrows_from)
    event.terminating_flow_ids.extend(mark.arrows_to)
    for name, value in (mark.arguments or {}).items():
        field = {int: "int_value", float: "double_value"}.get(type(value), "string_value")
        event.debug_annotations.add(name=name, **{field: value})
    return bytes(trace.SerializeToString())


class _Row:
    """The bytes of one packet, with holes for columns."""

    def __init__(self) -> None:
        self.template = bytearray()
        self.holes: list[tuple[int, int, Array]] = []

    def constant(self, message: Any, field: str, value: int) -> None:
        self.template += bytes([_key(message, field, _VARINT), value])

    def column(self, message: Any, field: str, values: Array, width: int | None = None) -> None:
        self.template.append(_key(message, field, _VARINT))
        width = width or max(1, -(-int(values.max()).bit_length() // 7))
        self.holes.append((len(self.template), width, values))
        self.template += bytes(width)

    def submessage(self, message: Any, field: str) -> int:
        """Start a message that runs to the row's end; returns the place of its length."""
        self.template += bytes([_key(message, field, _LENGTH_DELIMITED), 0])
        return len(self.template) - 1

    def fill(self, rows: int, lengths: list[int]) -> Array:
        for place in lengths:
            self.template[place] = len(self.template) - place - 1
        packets = np.tile(np.frombuffer(bytes(self.template), np.uint8), (rows, 1))
        for place, width, values in self.holes:
            for byte in range(width):
                digit = (values >> 7 * byte).astype(np.uint8)
                packets[:, place + byte] = digit | 0x80 if byte < width - 1 else digit
        return packets


def _packets(batch: Batch) -> Array:
    row = _Row()
    lengths = [row.submessage(schema.Trace, "packet")]
    row.column(_Packet, "timestamp", batch.time_ns)
    row.constant(_Packet, "trusted_packet_sequence_id", _SEQUENCE)
    row.constant(_Packet, "sequence_flags", _Packet.SEQ_NEEDS_INCREMENTAL_STATE)
    lengths.append(row.submessage(_Packet, "track_event"))
    row.column(_Event, "type", _TYPES[batch.kind])
    row.column(_Event, "name_iid", batch.name + 1)
    row.column(_Event, "track_uuid", batch.track)
    packets = row.fill(len(batch.kind), lengths)
    if not len(batch.valued):
        return packets.reshape(-1)

    tail = _Row()
    length = tail.submessage(_Event, "debug_annotations")
    tail.constant(schema.DebugAnnotation, "name_iid", _VALUE_NAME_ID)
    tail.column(schema.DebugAnnotation, "int_value", batch.value.view(np.uint64), _INT64_BYTES)
    tails = tail.fill(len(batch.valued), [length])
    for place in lengths:
        packets[batch.valued, place] += tails.shape[1]
    ends = np.repeat((batch.valued + 1) * packets.shape[1], tails.shape[1])
    return np.insert(packets.reshape(-1), ends, tails.reshape(-1))


def _key(message: Any, field: str, wire_type: int) -> int:
    return int(message.DESCRIPTOR.fields_by_name[field].number) << 3 | wire_type
