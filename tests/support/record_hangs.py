"""Records what the watchdog logs for each planted deadlock. It needs a Hopper GPU to itself.

    python -m tests.support.record_hangs FOLDER
    python -m tests.support.packed pack FOLDER tests/data/hangs.tar.xz

Each file holds the watched waits of the kernel, and the log's lines of its first two blocks.
"""

import dataclasses
import json
import sys
from pathlib import Path

import tirx_prof as tp
from tests.support.commands import python
from tests.support.faults import HANGING
from tirx_prof.capture.layouts import Hang
from tirx_prof.probes.recorders.hangs import hang_log

BLOCKS = 2


def record(name, file):
    fault = HANGING[name]
    profiled = tp.profile(fault.kernel(), auto=True, hang_timeout=0.5)
    watched = [dataclasses.asdict(it) for it in profiled._probed.watchdog.watched]
    try:
        profiled(*fault.arguments())
    except tp.HangError:
        lines = hang_log()[1:].reshape(-1, len(Hang))
        kept = lines[(lines[:, Hang.SITE] > 0) & (lines[:, Hang.BLOCK] < BLOCKS)]
        file.write_text(json.dumps({"watched": watched, "lines": kept.tolist()}) + "\n")


def main(folder, name=None):
    """A hang costs a process its GPU, so each has a process of its own."""
    if name:
        record(name, Path(folder, f"{name}.json"))
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    for fault in HANGING:
        file = Path(folder, f"{fault}.json")
        file.unlink(missing_ok=True)
        done = python("-m", __spec__.name, folder, fault)
        if not file.exists():
            sys.exit(f"{fault} was not recorded:\n{done.stderr}")
        print(f"wrote {file}")


if __name__ == "__main__":
    main(*sys.argv[1:])
