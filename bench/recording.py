"""What `tirx-prof run` costs a launch-bound loop of small launches, in time and in memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tirx_prof as tp
from tirx_prof.support import text
from tirx_prof.support.errors import BenchError
from tirx_prof.support.gpu import require_gpu
from tirx_prof.support.terminal import run_program

# The loops take turns on stdin, so that all see the same machine.
_LOOP = """
import sys, time, torch
x, launches = torch.zeros(1024, device="cuda"), int(sys.argv[1])
for rounds, _ in enumerate(sys.stdin, 1):
    started = time.perf_counter()
    for _ in range(launches):
        x.add_(1)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    assert x[0].item() == rounds * launches
    print(seconds, flush=True)
"""
# The least that any tool pays for each kernel's time: CUPTI's records, which nobody reads.
_ONLY_CUPTI = """
from tirx_prof.cupti import buffers, library, records
buffers.register()
library.call("cuptiActivityEnable", records.Kind.CONCURRENT_KERNEL)
"""
_MOST_LAUNCHES = 1 << 24  # that a float32 counts
_SETTLE_S = 0.2


def measure(launches: int, rounds: int) -> dict[str, float]:
    """The medians over rounds of a loop's time alone, under bare CUPTI and recorded; its memory."""
    with tempfile.TemporaryDirectory() as folder:
        script, capture = Path(folder, "loop.py"), Path(folder, "loop.tirxprof")
        script.write_text(_LOOP, encoding="utf-8")
        bare = ["-c", _ONLY_CUPTI + _LOOP + "buffers.unregister()"]
        run = ["-m", "tirx_prof.cli", "run", "--quiet", "-o", str(capture)]
        loops = [
            subprocess.Popen(
                [sys.executable, *words, str(launches)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
            )
            for words in ([str(script)], bare, [*run, str(script)])
        ]
        times = [[_round(it) for it in loops] for _ in range(1 + rounds)][1:]
        alone_mb, _, recorded_mb = map(_finish, loops)
        recorded = int(max(tp.load(capture).kernels()["launches"]))
    if recorded != (1 + rounds) * launches:
        raise BenchError(f"{recorded} of {(1 + rounds) * launches} launches were recorded")
    alone_s, cupti_s, recorded_s = map(statistics.median, zip(*times, strict=True))
    return {
        "alone_us": 1e6 * alone_s / launches,
        "only_cupti_us": 1e6 * cupti_s / launches,
        "recorded_us": 1e6 * recorded_s / launches,
        "ratio": statistics.median(recorded / alone for alone, _, recorded in times),
        "only_cupti_ratio": statistics.median(cupti / alone for alone, cupti, _ in times),
        "launches": recorded,
        "alone_peak_mb": alone_mb,
        "recorded_peak_mb": recorded_mb,
    }


def _round(loop: "subprocess.Popen[str]") -> float:
    assert loop.stdin
    assert loop.stdout
    time.sleep(_SETTLE_S)
    loop.stdin.write("\n")
    if not (line := loop.stdout.readline()):
        raise BenchError("the loop failed")
    return float(line)


def _finish(loop: "subprocess.Popen[str]") -> float:
    """End a loop, and return its peak resident memory in MB."""
    assert loop.stdin
    loop.stdin.close()
    _, loop.returncode, usage = os.wait4(loop.pid, 0)
    return usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    """Run the program."""
    parser = argparse.ArgumentParser(prog="python -m bench.recording", description=__doc__)
    parser.add_argument("--launches", type=int, default=100_000, help="in a round")
    parser.add_argument("--rounds", type=int, default=9, help="after one to warm up")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if (
        min(flags.launches, flags.rounds) < 1
        or flags.launches * (flags.rounds + 1) > _MOST_LAUNCHES
    ):
        raise BenchError(f"all rounds together have from 1 to {_MOST_LAUNCHES} launches")
    device, result = require_gpu().name, measure(flags.launches, flags.rounds)
    rows = ([name, f"{value:.7g}"] for name, value in result.items())
    print(json.dumps({"device": device} | result) if flags.json else text.table([device, ""], rows))
    return 0


if __name__ == "__main__":
    sys.exit(run_program(main))
