"""The trace's pass on random control flow, followed step by step as a thread would."""

import random
import re

import numpy as np
import pytest
from tvm import tirx

from tirx_prof.codegen import ir
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.probes.markers import Kind, Marker
from tirx_prof.probes.passes.strategy import Body, Calls
from tirx_prof.probes.passes.tracing import Tracing

REGIONS = [f"region {number}" for number in range(900)]
CONDITION = tirx.Var("condition", "bool")


def random_block(draw, markers, depth, in_loop=False):
    steps = []
    for _ in range(draw.randint(1, 6)):
        kind = draw.choice(
            ["mark"] * 4 + ["work", *["if", "loop"] * (depth > 0), *["jump"] * in_loop]
        )
        if kind == "mark":
            number = len(markers)
            value = draw.choice([(), (ir.const(number, "int32"),), (ir.const(number, "int64"),)])
            marker = Marker(Kind.INSTANT, REGIONS[number], value)
            steps.append(marker.statement(None))
            markers[steps[-1]] = (marker, None)
        elif kind == "work":
            steps.append(ir.Evaluate(ir.device_call("work", source=draw.choice(["", "for (;;)"]))))
        elif kind == "loop":
            body, trips = random_block(draw, markers, depth - 1, True), draw.randrange(4)
            loop = tirx.For(tirx.Var("i", "int32"), 0, trips, tirx.ForKind.SERIAL, body)
            steps.append(loop if trips else tirx.While(CONDITION, body))
        elif kind == "jump":
            jump = draw.choice([tirx.stmt.Break, tirx.stmt.Continue])()
            steps.append(tirx.IfThenElse(CONDITION, jump, None))
        else:
            then = random_block(draw, markers, depth - 1, in_loop)
            other = random_block(draw, markers, depth - 1, in_loop) if draw.randrange(2) else None
            steps.append(tirx.IfThenElse(CONDITION, then, other))
    return ir.sequence(*steps)


def follow(statement, draw, path):
    """Appends the simple statements of one random path; returns the jump that ends it, if any."""
    blocks = ir.blocks_of(statement)
    if ir.is_loop(statement):
        for _ in range(int(getattr(statement, "extent", draw.randrange(4)))):
            if follow(statement.body, draw, path) == "Break":
                break
        return None
    if isinstance(statement, tirx.stmt.Break | tirx.stmt.Continue):
        return type(statement).__name__
    path += [] if blocks else [statement]
    if isinstance(statement, tirx.IfThenElse):
        blocks = blocks[draw.randrange(2) :][:1]
    return next(filter(None, (follow(block, draw, path) for block in blocks)), None)


def record(path, packets):
    """The (region, work done before, value) of each record, and the most packets in a stretch."""
    records, fields, work, clock, stretches = [], {}, 0, None, [0]
    for statement in path:
        name, *arguments = (it.value for it in statement.value.args if hasattr(it, "value"))
        method = name.rpartition("::")[2]
        work += method == "work"
        if method == "time":
            fields[arguments[0]] = clock = work if arguments[1] else clock
        elif method == "value":
            fields[arguments[0]] = arguments[1]
        elif method == "put":
            for it in packets[arguments[0]]:
                value = fields[it.payload_field] if it.payload else None
                records.append((it.tag >> 2, fields[it.clock_field], value))
            assert max(fields) < arguments[1] <= 4
            fields, stretches[-1] = {}, stretches[-1] + 1
        elif method == "sync_if_due":
            assert not fields
            clock, stretches[-1] = None, stretches[-1] + 1
        elif method == "flush":
            assert not fields
            stretches, clock = [*stretches, 0], None
    assert not fields
    return records, max(stretches)


@pytest.mark.parametrize("shared_bytes", [0, 231_500])
def test_every_path_records_its_markers_in_order_and_within_the_staging(shared_bytes):
    plain = KernelResources("k", "sm_90a", 32, 0, 0, 0, 0, (), shared_bytes, 32)
    for seed in range(40):
        markers = {}
        block = random_block(random.Random(seed), markers, 3)
        body = Body(block, markers, (), (), True, lambda _: np.ones(1, bool))
        tracing = Tracing(body, Calls(0, 1), plain, REGIONS, (), 1)
        slack = int(re.search(r"SharedSink<\d+, \d+, \d+, (\d+)", tracing.recorder)[1])
        for trial in range(5):
            marked, probed, expected, work = [], [], [], 0
            follow(block, random.Random(trial), marked)
            follow(tracing.statement, random.Random(trial), probed)
            for statement in marked:
                work += statement not in markers
                if marker := markers.get(statement, [None])[0]:
                    number = REGIONS.index(marker.name)
                    expected.append((number, work, number if marker.operands else None))
            records, most = record(probed, tracing.encoding.packets)
            assert records == expected, seed
            assert most < slack, seed
