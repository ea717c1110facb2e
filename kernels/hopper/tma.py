"""Tensor maps, and the copies that go through them."""

import math
from collections.abc import Sequence

import tvm_ffi
from tvm.script import tirx as T

from tirx_prof.codegen.ir import Buffer, Expr, as_integer, constant
from tirx_prof.kernels.hopper.checks import Kind, is_on_device, noted, refusal, warn
from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES, on_host, require
from tirx_prof.kernels.hopper.shared import SLAB_BYTES, SWIZZLE_128B, SharedTiles, tile_bound

_NO_INTERLEAVE, _NO_SWIZZLE, _FILL_WITH_ZERO, _PROMOTE_128B = 0, 0, 0, 2
_MOST_AXES, _LONGEST_BOX = 5, 256


@T.meta_class
class TensorMap:
    """A global buffer as TMA sees it. Create it before `T.device_entry()`.

    `box` is what one copy moves. One that ends in 128 bytes is swizzled as `SharedTiles` are, and a
    narrower one is not. Boxes and coordinates are in the order of the buffer's shape, or the
    reverse if the buffer is `transposed`, so that its first axis is the contiguous one. Loads read
    zeros outside the buffer, and stores skip what lies outside, but only in whole 16 bytes.

    A buffer has up to five axes. A box is 1 long on those that a tile does not span.
    """

    def __init__(self, buffer: Buffer, box: Sequence[Expr], *, transposed: bool = False) -> None:
        self.rank, self.box = len(box), tuple(box)
        size, order = tvm_ffi.dtype(str(buffer.dtype)).itemsize, -1 if transposed else 1
        _check_box(buffer, box, size)
        shape = [as_integer(extent, "int64") for extent in buffer.shape][::order]
        strides = [as_integer(stride, "int64") for stride in buffer.strides][::order]
        if strides:
            # The stride of an axis with one element means nothing, but TMA checks it.
            strides = [
                T.Select(n == 1, T.int64(16), s) for n, s in zip(shape, strides, strict=True)
            ]
        else:
            strides = [T.int64(1)]
            for extent in shape[:0:-1]:
                strides.insert(0, strides[0] * extent)
        self.dtype, self._size, self._data = str(buffer.dtype), size, buffer.data
        self._shape, self._strides = shape, strides
        require(
            on_host(buffer.data) % TMA_ALIGNMENT_BYTES == 0, "TMA needs tensors aligned to 16 bytes"
        )
        self.handle = T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap").ty)
        T.evaluate(
            T.call_packed(
                "runtime.cuTensorMapEncodeTiled",
                self.handle,
                str(buffer.dtype),
                self.rank,
                buffer.data,
                *shape[::-1],
                *(stride * size for stride in strides[-2::-1]),
                *box[::-1],
                *[1] * self.rank,
                _NO_INTERLEAVE,
                SWIZZLE_128B if constant(box[-1]) == SLAB_BYTES // size else _NO_SWIZZLE,
                _PROMOTE_128B,
                _FILL_WITH_ZERO,
            )
        )

    def prefetch(self) -> None:
        """Prefetch the tensor map itself, so that the first copy does not wait for it."""
        T.evaluate(T.ptx["prefetch.tensormap"](T.address_of(self.handle)))

    def load(
        self,
        target: Expr,
        at: Sequence[Expr],
        barrier: Expr,
        *,
        multicast: int = 1,
        mask: Expr | None = None,
    ) -> None:
        """Copy the box at `at` to shared memory, in this block or in `multicast` of its cluster.

        Those blocks are the first ones, or the ranks whose bits are set in `mask`.
        """
        size_bytes = _box_bytes(self) if multicast == 1 else None
        with noted(Kind.LOAD, barrier, amount=size_bytes):
            self._load(target, at, barrier, multicast, mask)

    def _load(
        self, target: Expr, at: Sequence[Expr], barrier: Expr, multicast: int, mask: Expr | None
    ) -> None:
        name = f"cp.async.bulk.tensor.{self.rank}d.shared::cluster.global"
        name += ".mbarrier::complete_tx::bytes"
        operands = [target, T.address_of(self.handle), *self._coordinates(at), barrier]
        if multicast > 1:
            name += ".multicast::cluster"
            operands.append(as_integer((1 << multicast) - 1 if mask is None else mask, "uint16"))
        T.evaluate(T.ptx[name](*operands))

    def load_tile(self, tiles: SharedTiles, tile: Expr, at: Sequence[Expr], barrier: Expr) -> None:
        """Fill a whole tile, whose rows are the box's, slab by slab."""
        size_bytes, bounds = copy_bytes(self, tiles), (tile_bound(tiles, tile),)
        if size_bytes is not None and size_bytes < tiles.tile_bytes:
            warn(f"the box {self.box} fills only part of a tile; give it {tiles.rows} rows")
        with noted(Kind.LOAD, barrier, amount=size_bytes, bounds=bounds):
            for column in range(0, tiles.columns, tiles.slab_columns):
                corner = [*at[:-1], at[-1] + column]
                self._load(tiles.pointer(tile, 0, column), corner, barrier, 1, None)

    def store(self, source: Expr, at: Sequence[Expr]) -> None:
        """Copy a box from shared memory, as one bulk group of this thread."""
        self._send(f"cp.async.bulk.tensor.{self.rank}d.global.shared::cta", source, at)

    def add(self, source: Expr, at: Sequence[Expr]) -> None:
        """As `store`, but add the box to the tensor. Each element's addition is atomic."""
        self._send(f"cp.reduce.async.bulk.tensor.{self.rank}d.global.shared::cta.add", source, at)

    def _send(self, name: str, source: Expr, at: Sequence[Expr]) -> None:
        name += ".tile.bulk_group"
        T.evaluate(T.ptx[name](T.address_of(self.handle), *self._coordinates(at), source))
        T.evaluate(T.ptx.cp.async_.bulk.commit_group())

    def _coordinates(self, at: Sequence[Expr]) -> list[Expr]:
        require_rank(self, at)
        return [as_integer(coordinate, "int32") for coordinate in reversed(at)]


def require_rank(source: TensorMap, at: Sequence[Expr]) -> None:
    """Refuse coordinates that are not one for each axis of a tensor."""
    if len(at) != source.rank:
        raise refusal(
            f"the tensor has {source.rank} axes, so give as many coordinates, not {len(at)}"
        )


def require_type(source: TensorMap, tiles: SharedTiles) -> None:
    """Refuse tiles of another type than a tensor's. Integers of their size stand for any type."""
    is_raw = "int" in source.dtype and source._size * tiles.slab_columns == SLAB_BYTES
    if source.dtype != tiles.dtype and not is_raw:
        raise refusal(
            f"the tensor is {source.dtype}, but its shared tiles are {tiles.dtype}, and TMA does "
            "not convert; give both one type"
        )


def copy_bytes(source: TensorMap, tiles: SharedTiles) -> int | None:
    """The bytes that `load_tile` brings, if the box is constant. Refuses one that does not fit."""
    require_type(source, tiles)
    size_bytes, slabs = _box_bytes(source), tiles.columns // tiles.slab_columns
    if (
        constant(source.box[-1]) != tiles.slab_columns
        or (size_bytes or 0) * slabs > tiles.tile_bytes
    ):
        raise refusal(
            f"the box {source.box} does not fit tiles of {tiles.rows}x{tiles.columns}, which are "
            f"loaded slab by slab; make it {tiles.rows} rows of {tiles.slab_columns} columns"
        )
    return size_bytes and size_bytes * slabs


def row_at(target: TensorMap, at: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The int64 address of a row's first element, and its columns: none if it lies outside."""
    address, inside = T.reinterpret("int64", target._data), T.bool(True)
    for index, extent, stride in zip(at, target._shape, target._strides, strict=False):
        wide = as_integer(index, "int64")
        address += wide * stride * target._size
        inside = T.And(inside, T.And(wide >= 0, wide < extent))
    return address, T.Select(inside, T.Cast("int32", target._shape[-1]), 0)


def _box_bytes(source: TensorMap) -> int | None:
    extents = [constant(extent) for extent in source.box]
    return None if None in extents else math.prod(filter(None, extents)) * source._size


def _check_box(buffer: Buffer, box: Sequence[Expr], size: int) -> None:
    if is_on_device():
        raise refusal("the host encodes a TensorMap; create it before T.device_entry()")
    if len(box) != len(buffer.shape) or len(box) > _MOST_AXES:
        raise refusal(
            f"the box {tuple(box)} needs an extent for each of the buffer's {len(buffer.shape)} "
            f"axes, of which TMA takes up to {_MOST_AXES}; use 1 where a tile does not span one"
        )
    extents = [constant(extent) for extent in box]
    if any(extent is not None and not 1 <= extent <= _LONGEST_BOX for extent in extents):
        raise refusal(f"a box's extents are from 1 to {_LONGEST_BOX}, not {tuple(box)}")
    if (extents[-1] or 0) * size % TMA_ALIGNMENT_BYTES:
        raise refusal(f"the box {tuple(box)} must end in a multiple of {TMA_ALIGNMENT_BYTES} bytes")
