"""Every record layout. The device code is given these constants, so each is defined once."""

from enum import Enum, IntEnum
from typing import NamedTuple


class EventType(Enum):
    """The kind of a record, which is the two lowest bits of its tag, under TVM's names."""

    kBegin = 0  # noqa: N815
    kEnd = 1  # noqa: N815
    kInstant = 2  # noqa: N815
    kFinalize = 3  # noqa: N815


BEGIN, END, INSTANT, FINALIZE = (kind.value for kind in EventType)

# All layouts: the tag is `event << KIND_BITS | kind`.
KIND_BITS = 2
KIND_MASK = (1 << KIND_BITS) - 1
EVENT_BITS = 10
MAX_EVENTS = 1 << EVENT_BITS
TAG_BITS = KIND_BITS + EVENT_BITS
TAG_MASK = (1 << TAG_BITS) - 1

# Raw buffers: `globaltimer_lo << 32 | lane << TAG_BITS | tag`.
TVM_LANE_BITS = 20
FLASHINFER_LANE_BITS = 12  # the SM id is above them
# A full lane of ours ends in a finalize record with this event, whose time is the number lost.
OVERFLOW_EVENT = 1

# Managed buffers hold packets of four 32-bit fields: a head, and three clock reads or values. The
# head is `mbarrier << MBARRIER_SHIFT | named barrier << LAYOUT_BITS | layout`, where an mbarrier's
# number is its address in units of 8 bytes. The layout says which records the packet holds.
PACKET_FIELDS, PACKET_WORDS = 4, 2
LAYOUT_BITS, MBARRIER_SHIFT = 16, 20
# The layout of a packet that ties the SM's clock to the global timer. Its fields are the timer's
# low half and the 64-bit clock, and the rest of its head continues the timer.
SYNC_LAYOUT = 0
CONTROL_PACKETS = 2  # the room before a lane's two halves of shared memory


class Payload(IntEnum):
    """What a record carries beside its clock."""

    NONE = 0
    INT32 = 1
    UINT32 = 2
    INT64 = 3  # in two fields, the low half first
    # These two are in the head, or at the same bits of another field.
    MBARRIER = 4
    NAMED_BARRIER = 5


class Slot(NamedTuple):
    """One record of a packet: its tag, and the fields of its clock's low half and its payload."""

    tag: int
    clock_field: int
    payload: Payload = Payload.NONE
    payload_field: int = 0


PacketLayout = tuple[Slot, ...]


class Header(IntEnum):
    """The 64-bit words that start each lane of a managed buffer: a sector for each of its ends."""

    START_CYCLES = 0
    START_NS = 1
    START_SM = 2
    LEADERS = 3  # the threads that record it, where the author chooses them: 1 if all is well
    END_CYCLES = 4
    END_NS = 5  # 0 if the lane did not reach its end
    WORDS_STORED = 6  # behind the header
    # `role << ROLE_SHIFT | SM << END_SM_SHIFT | records`: the role's index + 1, or 0 for none; the
    # SM at the end; and the markers that were reached, kept or not.
    END_FACTS = 7


END_SM_SHIFT, ROLE_SHIFT = 32, 48
HEADER_WORDS = len(Header)
# Before the first lane. Word 0 is set if a thread named a group that does not exist.
PREFIX_WORDS = 8
# Rows are aligned to this, since a write of less than 64 bytes makes L2 read the rest from DRAM.
ROW_ALIGNMENT_WORDS = 8


class Sum(IntEnum):
    """The words of a cell in summary mode. Behind a lane's header, each site has one.

    Where regions may stay open, as many again follow, which count each one's begins less its ends.
    """

    CYCLES = 0
    COUNT = 1


class Hang(IntEnum):
    """The words of each line of the watchdog's log, whose first word counts the lines."""

    SITE = 0  # index + 1, written last
    BLOCK = 1
    THREAD = 2
    ADDRESS = 3
    PARITY = 4
    STATE = 5  # the mbarrier's own 64 bits


HANG_LINES = 1 << 14  # more than a GPU has warps


def decode_tag(tag: int, num_groups: int) -> tuple[int, int, int, int]:
    """Split the low 32 bits of a record in TVM's layout.

    Args:
        tag: Those bits.
        num_groups: The number of lanes in a block.

    Returns:
        The block, the group, the event's id and the value of its `EventType`.
    """
    block, group = divmod(tag >> TAG_BITS, num_groups)
    return block, group, (tag & TAG_MASK) >> KIND_BITS, tag & KIND_MASK
