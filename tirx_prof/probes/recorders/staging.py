"""Finding shared memory for records without costing the kernel anything."""

from dataclasses import dataclass

from tirx_prof.capture.layouts import PACKET_WORDS
from tirx_prof.codegen.arch import limits
from tirx_prof.codegen.resources import KernelResources
from tirx_prof.support.integers import round_up

_PACKET_BYTES = 8 * PACKET_WORDS
_OPT_IN_BYTES = 48 * 1024


@dataclass(frozen=True)
class Staging:
    """Room for each lane's packets or cells, behind the kernel's own dynamic shared memory."""

    offset_bytes: int
    packets: int
    groups: int

    @property
    def end_bytes(self) -> int:
        """The dynamic shared memory of the profiled kernel."""
        return self.offset_bytes + self.groups * self.packets * _PACKET_BYTES


def find_staging(
    plain: KernelResources, groups: int | None, fewest: int, most: int
) -> Staging | str:
    """From `fewest` to `most` packets a lane, at no cost in occupancy; or why those do not fit."""
    sm = limits(plain.arch)
    if sm is None:
        return f"the shared memory of {plain.arch} is not known"
    blocks, dynamic_bytes = plain.blocks_per_sm, plain.dynamic_shared_bytes
    if groups is None or blocks is None or dynamic_bytes is None:
        return "the block's threads or shared memory are only known at launch"
    offset_bytes = round_up(dynamic_bytes, 16)
    # Dynamic memory can start as far as the next KiB behind the static.
    static_bytes = round_up(plain.static_shared_bytes, 1024)

    def packets_within(block_bytes: int) -> int:
        if offset_bytes < _OPT_IN_BYTES and static_bytes:
            # TVM asks the driver for more than 48 KiB only if the dynamic part alone is as large.
            block_bytes = min(block_bytes, _OPT_IN_BYTES)
        free_bytes = block_bytes - static_bytes - offset_bytes
        return min(free_bytes // (groups * _PACKET_BYTES), most)

    packets = packets_within(sm.shared_bytes_per_block(max(blocks, 1)))
    if packets >= fewest:
        return Staging(offset_bytes, packets, groups)
    needed = f"{groups * fewest * _PACKET_BYTES} B of shared memory"
    if packets_within(sm.shared_bytes_per_block(1)) >= fewest:
        return f"{needed} more would let fewer than {blocks} blocks share an SM"
    return f"the kernel does not leave {needed} free"
