"""A GEMM from the building blocks, whose options are mistakes or other right ways to write it."""

from tvm.script import tirx as T

from tirx_prof.kernels import hopper

BF16 = "bfloat16"


def grouped_gemm(
    *quirks, stages=3, registers=(40, 232), consumers=2, a_box=(128, 64), b_type=BF16, width=64
):
    """C[rows of a group] = A[those] @ B[group].T. Tests know lines by their comments."""
    has = lambda quirk: quirk in quirks  # noqa: E731
    always = True if has("fill") or has("unset") else False if has("lost") else None
    own = width // 2 if has("second half") else width
    b_row = own if has("second half") else None

    @T.prim_func
    def gemm(a: T.handle, b: T.handle, c: T.handle, bounds: T.handle, blocks: T.int32):
        m, n, k, groups = T.int32(), T.int32(), T.int32(), T.int32()
        ends = T.match_buffer(bounds, (groups,), "int32")
        a_map = hopper.TensorMap(T.match_buffer(a, (m, k), BF16, align=16), a_box)
        B = T.match_buffer(b, (groups, n, k), b_type, align=16)
        b_map = hopper.TensorMap(B, (width, 64) if has("flat box") else (1, width, 64))  # flat box
        C = T.match_buffer(c, (m, n), "float16" if has("store type") else BF16, align=16)
        c_map = hopper.TensorMap(C, (64, 64) if has("store box") else hopper.TileStore.box(width))

        T.device_entry()
        if not has("no bounds"):
            T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        block, warp, thread = T.cta_id([blocks]), T.warp_id([12]), T.thread_id([384])
        if has("late map"):
            hopper.TensorMap(C, (16, 64))  # late map
        pool = T.SMEMPool()
        a_tiles = hopper.SharedTiles(pool, stages, 128, 64, BF16)
        b_tiles = hopper.SharedTiles(pool, 2 if has("few tiles") else stages, width, 64, BF16)
        if has("early commit"):
            pool.commit()
        staging = hopper.TileStore.allocate(pool, 1 if has("few buffers") else 2, BF16)  # staging
        pipeline = hopper.Pipeline(pool, stages, thread, consumers=consumers)  # pipeline
        if not has("no commit"):
            pool.commit()  # commit
        if has("own sync"):
            T.cuda.cta_sync()
        elif has("one publishes"):
            if thread == 0:
                pipeline.publish()
        elif not has("no publish"):
            pipeline.publish()
        tile = hopper.TileOrder(m, T.ceildiv(n, width), block, blocks, 4, tile_rows=128, ends=ends)
        steps = T.ceildiv(k, 64)

        if warp < (5 if has("split warpgroup") else 4):
            if not has("split warpgroup"):
                hopper.set_registers(registers[0])  # first budget
            elected = T.alloc_local((1,), "uint32")
            if has("opaque writer"):
                T.ptx.activemask.b32(elected[0])
            if (
                elected[0] == 1
                if has("opaque writer")
                else thread < (32 if has("many writers") else 1)
            ):
                writer = pipeline.writer()
                while tile.valid():
                    for step in T.serial(steps, unroll=False):
                        if not has("no acquire"):
                            writer.acquire()
                        a_at = T.meta_var((tile.first_row, step * 64))
                        b_at = T.meta_var((tile.group, tile.column * width, step * 64))
                        if has("bytes"):
                            full = writer.expect(a_tiles.tile_bytes)  # expect
                            a_map.load_tile(a_tiles, writer.stage, a_at, full)
                            b_map.load_tile(b_tiles, writer.stage, b_at, full)
                        else:
                            copies = T.meta_var([(a_map, a_tiles, a_at), (b_map, b_tiles, b_at)])
                            writer.load(*copies[: 1 if has("b unfilled") else 2])  # load
                        if not has("writer stays"):
                            writer.advance()
                    tile.advance()
        else:
            if not has("split warpgroup"):
                hopper.set_registers(registers[1])  # second budget
            reader = pipeline.reader()
            sums = hopper.Accumulator(width * 2 if has("wide") else 32 if has("narrow") else own)
            own_warp = warp if has("warp") else warp - 4
            store = hopper.TileStore(c_map, staging, own_warp, thread % 32, own)  # new store
            row = warp // 4 * 64 if has("row") else (warp // 4 - 1) * 64
            while tile.valid():  # tiles
                if has("new reader"):
                    _ = pipeline.reader()  # new reader
                if has("fill"):
                    sums.fill(0)
                for step in T.serial(steps, unroll=False):
                    if not (has("no full wait") or has("late wait")):
                        reader.wait()  # wait
                    at = reader.stage
                    adds = T.meta_var(always if always is not None else step > 0)
                    how = T.meta_var({"a_row": row, "accumulate": adds, "b_row": b_row})
                    if has("own batch"):
                        T.ptx.wgmma.fence.sync.aligned()
                    if has("no batch") or has("own batch"):
                        sums.multiply(a_tiles, at, b_tiles, at, **how)  # bare
                    else:
                        with hopper.wgmma_batch():
                            sums.multiply(a_tiles, at, b_tiles, at, **how)  # mma
                    if has("own batch"):
                        T.ptx.wgmma.commit_group.sync.aligned()
                    if has("late wait"):
                        reader.wait()
                    hopper.wgmma_wait(pending=1)
                    if has("early release"):
                        reader.release()  # early
                    elif not has("never released"):  # noqa: SIM102
                        if step > 0 and (step < steps if has("doubt") else True):
                            reader.release(behind=1)  # release
                    reader.advance()
                    if has("defers"):  # noqa: SIM102
                        if store.pending():
                            store.step()
                if not has("no wait"):
                    hopper.wgmma_wait()
                if not has("no pin"):
                    sums.pin()
                if has("own release"):
                    if thread % 128 == 0:
                        pipeline.barriers.empty.arrive((reader.stage + stages - 1) % stages)
                elif not (has("last kept") or has("never released") or has("early release")):
                    reader.release(behind=1)
                if has("positions"):
                    for i in T.unroll(sums.count):
                        y, x = sums.position(i, thread)
                        sums.registers[i] = T.Cast("float32", y * 64 + x)
                corner = T.meta_var((tile.first_row + row, tile.column * width))
                if has("defers") or has("never stored"):
                    if has("defers"):
                        store.flush()
                    store.take(sums, corner, end_row=tile.end_row)  # take
                else:
                    store.send(sums, corner, end_row=tile.end_row)  # send
                if not has("tile stays"):
                    tile.advance()
            if has("defers"):
                store.finish()
            elif not has("no store wait"):
                store.wait()

    return gemm


def ping_pong(consumers=1):
    """Two warpgroups take the stages in turn, so one releases each; a second ring is used once."""

    @T.prim_func
    def kernel(a: T.handle, steps: T.int32):
        a_map = hopper.TensorMap(T.match_buffer(a, (4096, 64), BF16, align=16), (64, 64))
        T.device_entry()
        T.cta_id([1])
        warp, thread = T.warp_id([12]), T.thread_id([384])
        pool = T.SMEMPool()
        tiles = hopper.SharedTiles(pool, 4, 64, 64, BF16)
        kept = hopper.SharedTiles(pool, 1, 64, 64, BF16)
        ring = hopper.Pipeline(pool, 4, thread, consumers=consumers)
        once = hopper.Pipeline(pool, 1, thread, consumers=2)
        pool.commit()
        ring.publish()
        if thread == 0:
            writer = ring.writer()
            once.writer().load((a_map, kept, (0, 0)))
            for step in T.serial(2 * steps, unroll=False):
                writer.acquire()
                writer.load((a_map, tiles, (64 * step, 0)))
                writer.advance()
        if warp >= 4:
            reader = ring.reader()
            once.reader().wait()
            if warp >= 8:
                reader.advance()
            for _ in T.serial(steps, unroll=False):
                reader.wait()
                reader.release()
                reader.advance()
                reader.advance()

    return kernel
