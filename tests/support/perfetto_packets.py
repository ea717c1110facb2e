"""Slices from a trace's packets, by protobuf's own parser, for machines without node."""

import collections
from pathlib import Path
from typing import NamedTuple

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent


class Slice(NamedTuple):
    track: tuple[str, ...]
    start: int
    duration: int
    depth: int
    name: str
    value: int | None
    arguments: dict


def read_slices(path):
    names, keys, tracks, stacks, slices = {}, {}, {0: ()}, collections.defaultdict(list), []
    for packet in Trace.FromString(Path(path).read_bytes()).packet:
        names |= {entry.iid: entry.name for entry in packet.interned_data.event_names}
        keys |= {entry.iid: entry.name for entry in packet.interned_data.debug_annotation_names}
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            tracks[track.uuid] = (*tracks[track.parent_uuid], track.name)
        if not packet.HasField("track_event") or packet.track_event.type == TrackEvent.TYPE_COUNTER:
            continue
        event, now = packet.track_event, packet.timestamp
        stack = stacks[event.track_uuid]
        if event.type == TrackEvent.TYPE_SLICE_END:
            begun = stack.pop()
            slices.append(begun._replace(duration=now - begun.start))
            continue
        value = event.debug_annotations[0].int_value if event.debug_annotations else None
        found = Slice(
            tracks[event.track_uuid],
            now,
            0,
            len(stack),
            event.name or names[event.name_iid],
            value,
            {
                it.name or keys[it.name_iid]: getattr(it, it.WhichOneof("value"))
                for it in event.debug_annotations
            },
        )
        (stack if event.type == TrackEvent.TYPE_SLICE_BEGIN else slices).append(found)
    assert not any(stacks.values())
    return sorted(slices, key=lambda found: found[:5])
