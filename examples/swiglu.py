"""H = silu(X @ G.T) * (X @ U.T) in one kernel: two accumulators that share their tiles of X."""

import torch
from tvm.script import tirx as T

import tirx_prof as tp
from tirx_prof.bench import Check, bench, tensor_bytes
from tirx_prof.kernels import hopper

TILE, DEPTH, STAGES, BF16 = 128, 64, 4, "bfloat16"
Case = list[torch.Tensor]


@T.prim_func
def swiglu(x: T.handle, g: T.handle, u: T.handle, h: T.handle, blocks: T.int32) -> None:
    """One warpgroup loads, and two compute 64 rows each. N and K are multiples of 8."""
    m, n, k = T.int32(), T.int32(), T.int32()
    x_map = hopper.TensorMap(T.match_buffer(x, (m, k), BF16, align=16), (TILE, DEPTH))
    g_map = hopper.TensorMap(T.match_buffer(g, (n, k), BF16, align=16), (TILE, DEPTH))
    u_map = hopper.TensorMap(T.match_buffer(u, (n, k), BF16, align=16), (TILE, DEPTH))
    h_map = hopper.TensorMap(T.match_buffer(h, (m, n), BF16, align=16), hopper.TileStore.BOX)
    grid = hopper.TileGrid(T.ceildiv(m, TILE), T.ceildiv(n, TILE), band=16)

    T.device_entry()
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
    block, warp, thread = T.cta_id([blocks]), T.warp_id([12]), T.thread_id([384])
    pool = T.SMEMPool()
    x_tiles = hopper.SharedTiles(pool, STAGES, TILE, DEPTH, BF16)
    g_tiles = hopper.SharedTiles(pool, STAGES, TILE, DEPTH, BF16)
    u_tiles = hopper.SharedTiles(pool, STAGES, TILE, DEPTH, BF16)
    staging = hopper.TileStore.allocate(pool, 2, BF16)
    pipeline = hopper.Pipeline(pool, STAGES, thread, consumers=2)
    pool.commit()
    pipeline.publish()

    if warp < 4:
        hopper.set_registers(40)
        if thread == 0:
            tile, writer = grid.order(block, blocks), pipeline.writer()
            while tile.valid():
                for step in T.serial(T.ceildiv(k, DEPTH), unroll=False):
                    writer.acquire()
                    writer.load(
                        (x_map, x_tiles, (tile.row * TILE, step * DEPTH)),
                        (g_map, g_tiles, (tile.column * TILE, step * DEPTH)),
                        (u_map, u_tiles, (tile.column * TILE, step * DEPTH)),
                    )
                    writer.advance()
                tile.advance()
    else:
        hopper.set_registers(232)
        own, reader = grid.order(block, blocks), pipeline.reader()
        gate, up = hopper.Accumulator(TILE), hopper.Accumulator(TILE)
        store = hopper.TileStore(h_map, staging, warp - 4, thread % 32, TILE)
        row = (warp // 4 - 1) * 64
        while own.valid():
            for step in T.serial(T.ceildiv(k, DEPTH), unroll=False):
                reader.wait()
                at = reader.stage
                with hopper.wgmma_batch():
                    gate.multiply(x_tiles, at, g_tiles, at, a_row=row, accumulate=step > 0)
                    up.multiply(x_tiles, at, u_tiles, at, a_row=row, accumulate=step > 0)
                hopper.wgmma_wait(pending=1)
                if step > 0:
                    reader.release(behind=1)
                reader.advance()
            hopper.wgmma_wait()
            gate.pin()
            up.pin()
            reader.release(behind=1)
            gate.apply(hopper.ACTIVATIONS["silu"])
            gate.combine(up, lambda activated, linear: activated * linear)
            store.send(gate, (own.row * TILE + row, own.column * TILE))
            own.advance()
        store.wait()


def inputs(m: int = 4096, n: int = 14336, k: int = 4096) -> tuple[Case, int]:
    """X, both weights and H, by default of Llama-3-8B's size; and their bytes."""
    shapes = ((m, k), (n, k), (n, k), (m, n))
    x, g, u, h = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    case = [x, g * k**-0.5, u * k**-0.5, h]
    return case, tensor_bytes(case)


def unfused(x: torch.Tensor, g: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    """The same in torch."""
    return torch.nn.functional.silu(x @ g.T) * (x @ u.T)


def main() -> None:
    """Check it, and time it against torch with and without `torch.compile`."""
    built = tp.build(swiglu, "sm_90a")
    if not torch.cuda.is_available():
        print("no GPU: built, but not run")
        return
    blocks = torch.cuda.get_device_properties().multi_processor_count
    compiled = torch.compile(unfused)

    def fused(case: Case) -> torch.Tensor:
        built(*case, blocks)
        return case[3]

    peers = {
        "torch": lambda: lambda case: unfused(*case[:3]),
        "torch.compile": lambda: lambda case: compiled(*case[:3]),
    }
    check = Check(lambda case: unfused(*(it.float() for it in case[:3])), tolerance=0.04)
    print(bench({"tirx": fused}, inputs, references=peers, check=check))


if __name__ == "__main__":
    main()
