"""The autotuner on a kernel of your own."""

from typing import Any

import torch
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.bench import Check, tensor_bytes
from tirx_prof.tuning import screen

SIZE = 4096


def transpose(tile: int, rows: int) -> Any:
    """B = A.T through shared memory; a block has `tile` x `rows` threads."""

    @T.prim_func
    def transpose(a: T.handle, b: T.handle) -> None:
        A = T.match_buffer(a, (SIZE, SIZE), "float32")
        B = T.match_buffer(b, (SIZE, SIZE), "float32")
        T.device_entry()
        block, thread = T.cta_id([(SIZE // tile) ** 2]), T.thread_id([tile * rows])
        top, left = block // (SIZE // tile) * tile, block % (SIZE // tile) * tile
        x, y = thread % tile, thread // tile
        shared = T.alloc_buffer((tile, tile + 1), "float32", scope="shared")
        for i in T.unroll(tile // rows):
            shared[y + i * rows, x] = A[top + y + i * rows, left + x]
        T.cuda.cta_sync()
        for i in T.unroll(tile // rows):
            B[left + y + i * rows, top + x] = shared[x, y + i * rows]

    return transpose


def inputs() -> tuple[list[torch.Tensor], int]:
    """A case, and its size."""
    case = [torch.randn(SIZE, SIZE, device="cuda") for _ in "ab"]
    return case, tensor_bytes(case)


if __name__ == "__main__":
    # Two of these make no sense: one has too many threads, and one writes nothing.
    space = {"tile": [16, 32, 64], "rows": [4, 8, 32]}
    if torch.cuda.is_available():
        check = Check(lambda case: case[0].T, lambda case: case[1])
        tuned = tp.autotune(transpose, space, inputs, check=check)
        print(f"{tuned}\nbest: {tuned.config}")
    else:
        trials = screen(transpose, space)
        print(f"no GPU: built and pruned {len(trials)} configs, but not run")
