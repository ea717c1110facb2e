"""A script that knows nothing of tirx-prof. One row is far longer than the others.

tirx-prof run examples/unmodified.py
"""

import torch
import tvm
from tvm.script import tirx as T

ROWS, COLUMNS, THREADS = 128, 1 << 16, 256


@T.prim_func
def row_sums(a: T.handle, lengths: T.handle, sums: T.handle) -> None:
    """Adds the first `lengths[row]` elements of each row to `sums[row]`."""
    A = T.match_buffer(a, (ROWS, COLUMNS), "float32")
    ends = T.match_buffer(lengths, (ROWS,), "int32")
    totals = T.match_buffer(sums, (ROWS,), "float32")
    T.device_entry()
    row = T.cta_id([ROWS])
    thread = T.thread_id([THREADS])
    parts = T.alloc_buffer((THREADS,), "float32", scope="shared")
    parts[thread] = 0
    for step in T.serial(ends[row] // THREADS):
        parts[thread] += A[row, step * THREADS + thread]
    T.cuda.cta_sync()
    if thread == 0:
        for index in T.serial(1, THREADS):
            parts[0] += parts[index]
        totals[row] += parts[0]


def main() -> None:
    """Compile with TVM alone, and launch three times."""
    target = tvm.target.Target("cuda")
    with target:
        kernel = tvm.compile(row_sums, target=target, tir_pipeline="tirx")
    if not torch.cuda.is_available():
        print("no GPU: built, but not run")
        return
    lengths = torch.full((ROWS,), COLUMNS // 8, dtype=torch.int32, device="cuda")
    lengths[40] = COLUMNS
    a, sums = torch.ones(ROWS, COLUMNS, device="cuda"), torch.zeros(ROWS, device="cuda")
    for _ in range(3):
        kernel(a, lengths, sums)
    print(f"total {sums.sum().item():.0f}")


if __name__ == "__main__":
    main()
