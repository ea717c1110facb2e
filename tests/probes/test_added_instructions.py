"""A guard on the probes' cost that needs no GPU: what they add to each kernel's main loop."""

import re

import pytest

from bench import auto

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore::tirx_prof.CompileWarning")]
# A quarter above what nvcc 13.0 gives. Before raising one, see `python -m bench.auto`.
MOST_ADDED = {
    ("gemm", "trace"): 19,
    ("gemm", "summary"): 6,
    ("gemm", "marked trace"): 18,
    ("full", "trace"): 53,
    ("full", "summary"): 24,
    ("barriers", "trace"): 95,
}
MOST_SPILLED_BYTES = 16  # outside prefill's main loop
LINE = re.compile(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(.*?);", re.MULTILINE)


def usual_path(sass, landmark):
    """The fewest instructions in a pass of the innermost loop that has a landmark.

    That path skips flushes, and all else that is behind a forward branch.
    """
    code, labels = [], {}
    for label, instruction in LINE.findall(sass):
        labels |= {label: len(code)} if label else {}
        code += [instruction] if instruction else []
    branches = (re.match(r"(@\S+ )?BRA (?:.*, )?`\((\S+)\)", it) for it in code)
    targets = {at: labels[it[2]] for at, it in enumerate(branches) if it}
    loops = [
        (last - first, first, last)
        for last, first in targets.items()
        if any(landmark in it for it in code[first:last])
        and not any("EXIT" in it for it in code[first:last])
    ]
    _, first, last = min(loops)
    to_end = {last: 1}
    for at in range(last - 1, first - 1, -1):
        to_end[at] = 1 + min(to_end[at + 1], to_end.get(targets.get(at), len(code)))
    return to_end[first]


@pytest.mark.parametrize(("kernel", "variant"), MOST_ADDED)
def test_probes_add_few_instructions_to_the_main_loop(kernel, variant):
    profiled = auto.profiled(auto.subject(kernel), variant)
    landmark = "BAR.SYNC" if kernel == "barriers" else "HGMMA"
    plain, probed = (usual_path(it.sass, landmark) for it in (profiled.plain, profiled.artifact))
    assert profiled.artifact.resources.spill_store_bytes <= MOST_SPILLED_BYTES * (kernel == "full")
    assert 0 < probed - plain <= MOST_ADDED[kernel, variant]
