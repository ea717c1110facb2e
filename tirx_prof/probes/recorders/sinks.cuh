// Where a trace's packets go on their way to a lane's row of the buffer.
namespace tirx_prof {

struct Packet {
  uint32_t fields[PACKET_FIELDS];
};

// One global store a packet. That costs several times as much as a shared one while the tensor cores
// read their operands.
struct GlobalSink {
  uint32_t next;

  TIRX_PROF_INLINE void open(const Lane& lane, uint32_t, bool) { next = lane.end - lane.capacity; }

  TIRX_PROF_INLINE void put(const Lane& lane, const Packet& packet, uint32_t) {
    const uint32_t* it = packet.fields;
    asm volatile(
        "{ .reg .pred p; setp.lt.u32 p, %0, %1;\n"
        "@p st.global.v4.b32 [%2], {%3, %4, %5, %6}; @p add.u32 %0, %0, 1; }"
        : "+r"(next)
        : "r"(lane.end), "l"(lane.at(next)), "r"(it[0]), "r"(it[1]), "r"(it[2]), "r"(it[3]));
  }

  TIRX_PROF_INLINE bool full() const { return false; }
  TIRX_PROF_INLINE void drain(const Lane&) {}
  TIRX_PROF_INLINE uint32_t close(Lane& lane) const { return next - (lane.end - lane.capacity); }
  static TIRX_PROF_INLINE void serve(const Lane&) {}
};

constexpr uint32_t kNoIdleWarp = ~0u;

// Packets wait in two halves of shared memory, and a full half leaves by a bulk copy. The pass puts
// at most kSlack of them between two looks at `full`. One half will do if it holds them all.
//
// Starting that copy takes a fence of some hundred cycles. So if the kernel has an idle warp, a lane
// only hands its half to a thread there.
template <uint32_t kOffsetBytes, uint32_t kHalves, uint32_t kHalfPackets, uint32_t kSlack,
          uint32_t kGroups, uint32_t kIdleWarp>
struct SharedSink {
  // Before each lane's halves. What is seldom needed waits here, and takes no register.
  struct alignas(16) Control {
    uint32_t end, room;      // the end of the lane's row, and the packets that it can still take
    uint32_t to, packets;    // the copy that the idle warp is asked for
    uint64_t asked, copied;  // mbarriers
  };
  static_assert(sizeof(Control) == CONTROL_PACKETS * PACKET_BYTES, "the pass plans otherwise");
  static constexpr bool kHandsOver = kIdleWarp != kNoIdleWarp;
  static constexpr uint32_t kHalfBytes = kHalfPackets * PACKET_BYTES;
  static constexpr uint32_t kFullBytes = kHalfBytes - kSlack * PACKET_BYTES;
  static constexpr uint32_t kNever = ~0u, kNoMore = ~0u, kPollNs = 200;

  // The limit is odd in the second half, and kNever in a thread that does not record.
  uint32_t cursor, limit = kNever;

  static TIRX_PROF_INLINE uint32_t control_of(uint32_t group) {
    return staging_of(kOffsetBytes, CONTROL_PACKETS + kHalves * kHalfPackets, group);
  }

  static TIRX_PROF_INLINE Control& at(uint32_t address) {
    return *static_cast<Control*>(__cvta_shared_to_generic(address));
  }

  TIRX_PROF_INLINE uint32_t half() const { return (limit & ~1u) - kFullBytes; }

  TIRX_PROF_INLINE Control& control() const {
    return at(half() - (limit & 1) * kHalfBytes - sizeof(Control));
  }

  // The kernel's own first barrier shows all this to the idle warp.
  TIRX_PROF_INLINE void open(const Lane& lane, uint32_t group, bool is_leader) {
    cursor = control_of(group) + sizeof(Control);
    limit = lane.end ? cursor + kFullBytes : kNever;
    if (kHandsOver ? !is_leader : !lane.end) return;
    Control& own = at(control_of(group));
    own.end = lane.end, own.room = lane.capacity;
    if (kHandsOver) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], 1;"
                   ::"r"(shared_address(&own.asked)), "r"(shared_address(&own.copied)) : "memory");
    }
  }

  // Fields from `used` on hold nothing, and need no register if they are not stored.
  TIRX_PROF_INLINE void put(const Lane&, const Packet& packet, uint32_t used) {
    const uint32_t* it = packet.fields;
    if (used <= 2) {
      asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, -1; @p st.shared.v2.b32 [%0], {%2, %3}; }"
                   ::"r"(cursor), "r"(limit), "r"(it[0]), "r"(it[1]));
    } else {
      asm volatile(
          "{ .reg .pred p; setp.ne.s32 p, %1, -1; @p st.shared.v4.b32 [%0], {%2, %3, %4, %5}; }"
          ::"r"(cursor), "r"(limit), "r"(it[0]), "r"(it[1]), "r"(it[2]), "r"(it[3]));
    }
    cursor += PACKET_BYTES;
  }

  TIRX_PROF_INLINE bool full() const { return cursor > limit; }

  TIRX_PROF_INLINE void drain(const Lane& lane) {
    Control& own = control();
    const uint32_t room = own.room, to = own.end - room, from = half();
    const uint32_t packets = min((cursor - from) / PACKET_BYTES, room);
    own.room = room - packets;
    // The other half, which is written next, left one drain ago, and has nearly always arrived.
    if (kHandsOver && has_passed(own.copied, ~limit & 1)) {
      ask(own, to, packets);
    } else {
      if (!kHandsOver && room < lane.capacity) await_copies();
      start_copy(lane, from, to, packets);
      // A loop that waited for the idle warp would make ptxas give up its uniform registers.
      if (kHandsOver) {
        await_copies();
        cursor = from;
        return;
      }
    }
    cursor = limit & 1 ? from - kHalfBytes : from + kHalfBytes;
    limit = cursor + kFullBytes + (~limit & 1);
  }

  // Returns the packets that the row then holds.
  TIRX_PROF_INLINE uint32_t close(Lane& lane) {
    uint32_t room = lane.end = 0;
    if (limit != kNever) {
      Control& own = control();
      lane.end = own.end, room = own.room;
      if (kHandsOver) {
        while (!has_passed(own.copied, ~limit & 1)) {}
        ask(own, 0, kNoMore);
      }
    }
    const uint32_t packets = min((cursor - half()) / PACKET_BYTES, room);
    lane.copy_last(half(), lane.end - room, packets);
    // Shared memory must outlive the last bulk copy.
    if (kHalves > 1 && !kHandsOver && lane.end && room < lane.capacity) await_copies();
    return lane.capacity - room + packets;
  }

  // The idle warp has a thread for each lane, and stays until they have all ended.
  static TIRX_PROF_INLINE void serve(const Lane& lane) {
    const uint32_t group = thread_in_block() - 32 * kIdleWarp;
    if (!kHandsOver || group >= kGroups) return;
    Control& own = at(control_of(group));
    uint32_t second = 0;
    for (bool is_needed = own.end; is_needed; __nanosleep(kPollNs)) {
      if (!has_passed(own.asked, second)) continue;
      if (own.packets == kNoMore) break;
      const uint32_t from = control_of(group) + sizeof(Control) + second * kHalfBytes;
      start_copy(lane, from, own.to, own.packets);
      await_copies();
      arrive(own.copied);
      second ^= 1;
    }
  }

  static TIRX_PROF_INLINE void ask(Control& own, uint32_t to, uint32_t packets) {
    own.to = to, own.packets = packets;
    arrive(own.asked);
  }

  static TIRX_PROF_INLINE bool has_passed(uint64_t& barrier, uint32_t parity) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed) : "r"(shared_address(&barrier)), "r"(parity) : "memory");
    return passed;
  }

  static TIRX_PROF_INLINE void arrive(uint64_t& barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
  }

  // In a lane's own thread, our commit adds a group to the kernel's. Its "all but the newest N" then
  // covers at least the copies that it covered before, so its waits stay correct.
  static TIRX_PROF_INLINE void start_copy(const Lane& lane, uint32_t from, uint32_t to,
                                          uint32_t packets) {
    if (!packets) return;
    asm volatile(
        "fence.proxy.async.shared::cta;\n"
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
        "cp.async.bulk.commit_group;"
        ::"l"(lane.at(to)), "r"(from), "r"(packets * PACKET_BYTES) : "memory");
  }

  static TIRX_PROF_INLINE void await_copies() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
};

}  // namespace tirx_prof
