"""C = A @ B.T in bf16: a pipelined, persistent, profiled GEMM from the building blocks."""

import torch
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.bench import Check, bench, tensor_bytes
from tirx_prof.kernels import hopper

ROWS, COLUMNS, DEPTH, STAGES, BF16 = 128, 256, 64, 4, "bfloat16"


@T.prim_func
def gemm(a: T.handle, b: T.handle, c: T.handle, blocks: T.int32) -> None:
    """One warpgroup loads, and two multiply 64 rows each. N and K are multiples of 8."""
    m, n, k = T.int32(), T.int32(), T.int32()
    A = T.match_buffer(a, (m, k), BF16, align=16)
    B = T.match_buffer(b, (n, k), BF16, align=16)
    C = T.match_buffer(c, (m, n), BF16, align=16)
    a_map, b_map = hopper.TensorMap(A, (ROWS, DEPTH)), hopper.TensorMap(B, (COLUMNS, DEPTH))
    c_map = hopper.TensorMap(C, hopper.TileStore.BOX)
    grid = hopper.TileGrid(T.ceildiv(m, ROWS), T.ceildiv(n, COLUMNS), band=16)

    T.device_entry()
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
    block, warp, thread = T.cta_id([blocks]), T.warp_id([12]), T.thread_id([384])
    prof = tp.CudaProfiler()
    pool = T.SMEMPool()
    a_tiles = hopper.SharedTiles(pool, STAGES, ROWS, DEPTH, BF16)
    b_tiles = hopper.SharedTiles(pool, STAGES, COLUMNS, DEPTH, BF16)
    staging = hopper.TileStore.allocate(pool, 2, BF16)
    pipeline = hopper.Pipeline(pool, STAGES, thread, consumers=2)
    pool.commit()
    pipeline.publish()

    if warp < 4:
        hopper.set_registers(40)
        prof.role("producer")
        if thread == 0:
            tile, ring = grid.order(block, blocks), pipeline.writer()
            while tile.valid():
                top, left = tile.row * ROWS, tile.column * COLUMNS
                for step in T.serial(T.ceildiv(k, DEPTH), unroll=False):
                    with prof.region("wait empty"):
                        ring.acquire()
                    full = T.meta_var(ring.expect(a_tiles.tile_bytes + b_tiles.tile_bytes))
                    a_map.load_tile(a_tiles, ring.stage, (top, step * DEPTH), full)
                    b_map.load_tile(b_tiles, ring.stage, (left, step * DEPTH), full)
                    ring.advance()
                tile.advance()
    else:
        hopper.set_registers(232)
        prof.role("consumer")
        own, reader = grid.order(block, blocks), pipeline.reader()
        sums = hopper.Accumulator(COLUMNS)
        store = hopper.TileStore(c_map, staging, warp - 4, thread % 32, COLUMNS)
        row = (warp // 4 - 1) * 64
        while own.valid():
            for step in T.serial(T.ceildiv(k, DEPTH), unroll=False):
                with prof.region("wait full"):
                    reader.wait()
                with prof.region("mma"):
                    at = reader.stage
                    with hopper.wgmma_batch():
                        sums.multiply(a_tiles, at, b_tiles, at, a_row=row, accumulate=step > 0)
                    hopper.wgmma_wait(pending=1)  # for the step before, whose stage is now free
                    if step > 0:
                        reader.release(behind=1)
                reader.advance()
            with prof.region("epilogue", value=own.index):
                hopper.wgmma_wait()
                sums.pin()
                reader.release(behind=1)
                store.send(sums, (own.row * ROWS + row, own.column * COLUMNS))
            own.advance()
        store.wait()


def main() -> None:
    """Check it, time it against cuBLAS, and trace it."""
    profiled = tp.profile(gemm, arch="sm_90a")
    if not torch.cuda.is_available():
        print("no GPU: built with and without probes, but not run")
        return
    blocks = torch.cuda.get_device_properties().multi_processor_count

    def inputs() -> tuple[list[torch.Tensor], int]:
        case = [torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in "abc"]
        return case, tensor_bytes(case)

    funcs = {
        "tirx": lambda case: profiled.plain(*case, blocks),
        "cublas": lambda case: torch.mm(case[0], case[1].T, out=case[2]),
    }
    check = Check(lambda case: case[0].float() @ case[1].float().T, lambda case: case[2])
    print(bench(funcs, inputs, check=check))
    capture = profiled(*inputs()[0], blocks)
    capture.to_perfetto("hopper_gemm.pftrace")
    print(f"{capture.summary()}\n{capture.diagnose()}\nwrote hopper_gemm.pftrace")


if __name__ == "__main__":
    main()
