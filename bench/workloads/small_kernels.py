"""Two kernels on which probes are hard to hide: short blocks, and no slack in registers."""

from typing import Any

import torch
from tvm.script import tirx as T

from tirx_prof.codegen.ir import PrimFunc

F32, I32 = "float32", "int32"
_ROWS, _KEYS, _RANK, _BINS = 128, 32768, 1000, 256
_STATES, _HEAD_DIM, _STATE_DIM, _WARPS = 8192, 60, 128, 5


def radix_select() -> PrimFunc:
    """The 1000th smallest key of each row, a byte at a time: 44 barriers in about 20 us."""
    threads = 512

    @T.prim_func
    def select(keys: T.Buffer((_ROWS, _KEYS), I32), found: T.Buffer((_ROWS,), I32)) -> None:
        T.device_entry()
        row = T.cta_id([_ROWS])
        thread = T.thread_id([threads])
        counts = T.alloc_buffer((2, _BINS), I32, scope="shared")
        choice = T.alloc_buffer((2,), I32, scope="shared")
        own = T.alloc_local((16,), I32)
        prefix: T.int32 = 0
        rank: T.int32 = _RANK
        for shift in T.serial(4, unroll=False):
            if thread < _BINS:
                counts[0, thread] = 0
            T.cuda.cta_sync()
            for part in T.serial(_KEYS // threads // 16, unroll=False):
                for i in T.unroll(16):
                    own[i] = keys[row, (part * 16 + i) * threads + thread]
                for i in T.unroll(16):
                    high: T.int32 = own[i] >> 24 - 8 * shift
                    if high >> 8 == prefix:
                        T.cuda.atomic_add(counts.ptr_to([0, high & 255]), 1)
            T.cuda.cta_sync()
            for step in T.unroll(8):
                if thread < _BINS:
                    below: T.int32 = counts[step % 2, T.max(thread - (1 << step), 0)]
                    more: T.int32 = T.Select(thread >= 1 << step, below, 0)
                    counts[1 - step % 2, thread] = counts[step % 2, thread] + more
                T.cuda.cta_sync()
            if thread < _BINS:
                before: T.int32 = T.Select(thread > 0, counts[0, T.max(thread - 1, 0)], 0)
                if before < rank and rank <= counts[0, thread]:
                    choice[0] = thread
                    choice[1] = rank - before
            T.cuda.cta_sync()
            prefix = prefix * _BINS + choice[0]
            rank = choice[1]
        if thread == 0:
            found[row] = prefix

    return select


def radix_select_arguments() -> tuple[Any, ...]:
    """Random keys, and the output."""
    keys = torch.randint(0, 2**31 - 1, (_ROWS, _KEYS), dtype=torch.int32, device="cuda")
    return keys, torch.zeros(_ROWS, dtype=torch.int32, device="cuda")


def state_update() -> PrimFunc:
    """A step of a state-space model, one head a block: 12 blocks of 32 registers on an SM."""

    @T.prim_func
    def update(
        state: T.Buffer((_STATES, _HEAD_DIM, _STATE_DIM), F32),
        vectors: T.Buffer((_STATES, 3, _STATE_DIM), F32),
        y: T.Buffer((_STATES, _HEAD_DIM), F32),
    ) -> None:
        T.device_entry()
        head = T.cta_id([_STATES])
        thread = T.thread_id([32 * _WARPS])
        shared = T.alloc_buffer((3, _STATE_DIM), F32, scope="shared")
        sums = T.alloc_buffer((_HEAD_DIM,), F32, scope="shared")
        if thread < _STATE_DIM:
            for i in T.unroll(3):
                shared[i, thread] = vectors[head, i, thread]
        T.cuda.cta_sync()
        for step in T.serial(_HEAD_DIM // _WARPS):
            row: T.int32 = step * _WARPS + thread // 32
            total: T.float32 = 0
            for i in T.unroll(_STATE_DIM // 32):
                at: T.int32 = i * 32 + thread % 32
                new: T.float32 = state[head, row, at] * 0.9 + shared[0, at] * shared[1, row]
                total = total + new * shared[2, at]
            total = T.cuda.warp_sum(total)
            if thread % 32 == 0:
                sums[row] = total
        T.cuda.cta_sync()
        if thread < _HEAD_DIM:
            y[head, thread] = sums[thread]

    return update


def state_update_arguments() -> tuple[Any, ...]:
    """A random state and vectors, and the output."""
    shapes = ((_HEAD_DIM, _STATE_DIM), (3, _STATE_DIM), (_HEAD_DIM,))
    return tuple(torch.randn(_STATES, *it, device="cuda") for it in shapes)
