"""RMSNorm in bf16: a memory-bound kernel, timed against a copy of its input and `torch.compile`."""

from typing import Any

import torch
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.bench import Check, bench, tensor_bytes

ROWS, COLUMNS, EPSILON = 16384, 4096, 1e-6
Case = list[torch.Tensor]


def halves(word: Any) -> tuple[Any, Any]:
    """The two bfloat16 of a 32-bit word, as float32."""
    low, high = word << T.uint32(16), word & T.uint32(0xFFFF0000)
    return T.reinterpret("float32", low), T.reinterpret("float32", high)


def quad(words: Any, index: Any) -> list[Any]:
    """The four registers of one 16-byte access."""
    return [words[4 * index + i] for i in range(4)]


def rmsnorm(columns: int = COLUMNS, threads: int = 256) -> Any:
    """A block for each row, which it reads once and keeps in registers. `columns` is 8 x any."""
    if columns % 8:
        raise ValueError(f"a row is read 8 elements at a time, so it cannot have {columns}")
    loads, warps = -(-columns // (8 * threads)), threads // 32

    @T.prim_func
    def rmsnorm(x: T.handle, w: T.handle, y: T.handle) -> None:
        rows = T.int32()
        X = T.match_buffer(x, (rows, columns), "bfloat16", align=16)  # noqa: N806
        W = T.match_buffer(w, (columns,), "bfloat16", align=16)  # noqa: N806
        Y = T.match_buffer(y, (rows, columns), "bfloat16", align=16)  # noqa: N806
        T.device_entry()
        block, thread = T.cta_id([rows]), T.thread_id([threads])
        row = T.Cast("int64", block)
        words, weights = T.alloc_local((4 * loads,), "uint32"), T.alloc_local((4,), "uint32")
        sums = T.alloc_buffer((warps,), "float32", scope="shared")

        # All of a thread's loads are in flight before the first is used.
        for i in T.unroll(4 * loads):
            words[i] = T.uint32(0)
        for i in T.unroll(loads):
            column: T.let = (i * threads + thread) * 8
            if column < columns:
                T.ptx["ld.global.v4.b32"](*quad(words, i), X.ptr_to([row, column]))
        total: T.float32 = T.float32(0)
        for i in T.unroll(4 * loads):
            low, high = halves(words[i])
            total = total + low * low + high * high
        for i in T.unroll(5):
            total = total + T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), total, 1 << i, 32, 32)
        if thread % 32 == 0:
            sums[thread // 32] = total
        T.cuda.cta_sync()
        total = T.float32(0)
        for i in T.unroll(warps):
            total = total + sums[i]
        scale = T.rsqrt(total / columns + EPSILON)

        for i in T.unroll(loads):
            column: T.let = (i * threads + thread) * 8  # type: ignore[no-redef]
            if column < columns:
                T.ptx["ld.global.v4.b32"](*quad(weights, 0), W.ptr_to([column]))
                for j in T.unroll(4):
                    low, high = halves(words[4 * i + j])
                    low_weight, high_weight = halves(weights[j])
                    T.ptx["cvt.rn.bf16x2.f32"](
                        words[4 * i + j], high * scale * high_weight, low * scale * low_weight
                    )
                T.ptx["st.global.v4.b32"](Y.ptr_to([row, column]), *quad(words, i))

    return rmsnorm


def inputs(rows: int = ROWS, columns: int = COLUMNS) -> tuple[Case, int]:
    """X, the weights and Y; and their bytes."""
    shapes = ((rows, columns), (columns,), (rows, columns))
    case = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    return case, tensor_bytes(case)


def in_torch(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """The same in torch, in float32 until the result is rounded."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON) * w).to(x.dtype)


def main() -> None:
    """Check it, and time it against `torch.compile`, and then against a copy of as many bytes."""
    built = tp.build(rmsnorm(), "sm_90a")
    if not torch.cuda.is_available():
        print("no GPU: built, but not run")
        return
    compiled = torch.compile(in_torch, dynamic=False)

    def ours(case: Case) -> torch.Tensor:
        built(*case)
        return case[2]

    check = Check(lambda case: in_torch(case[0].float(), case[1].float()))
    peer = {"torch.compile": lambda: lambda case: compiled(*case[:2])}
    print(bench({"tirx": ours}, inputs, references=peer, check=check))
    copy = {"copy": lambda: lambda case: case[2].copy_(case[0])}
    print(bench({"tirx": ours}, inputs, references=copy))


if __name__ == "__main__":
    main()
