// mode="trace". Markers gather 32-bit clock reads in registers, and store them 16 bytes at a time.
namespace tirx_prof {

// The threads that come to a flush along with a leader.
enum Company { kNone, kWarp, kUnknown };

struct Packet {
  uint32_t fields[PACKET_FIELDS];
};

// Packets wait in shared memory, since a global store costs several times as much while the tensor
// cores read their operands. The pass puts at most kSlack of them between two looks at `full`.
template <uint32_t kOffsetBytes, uint32_t kPackets, uint32_t kSlack>
struct SharedSink {
  // The first packet's place holds the lane's `end` and the room left before it, to save registers.
  static constexpr uint32_t kFull = kPackets - 1 - kSlack;
  // A thread without its warp copies slowly, and so does it often.
  static constexpr uint32_t kFullAlone = kFull < 6 ? kFull : 6;
  uint32_t cursor, limit = ~0u;  // a thread that does not record never reaches its limit

  TIRX_PROF_INLINE void open(const Lane& lane, uint32_t group) {
    cursor = staging_of(kOffsetBytes, kPackets, group) + PACKET_BYTES;
    limit = lane.end ? cursor + kFull * PACKET_BYTES : ~0u;
    park(lane.end, lane.capacity);
  }

  TIRX_PROF_INLINE uint32_t first() const { return limit - kFull * PACKET_BYTES; }

  TIRX_PROF_INLINE void park(uint32_t end, uint32_t room) const {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, -1; @p st.shared.v2.b32 [%0], {%2, %3}; }"
                 ::"r"(first() - PACKET_BYTES), "r"(limit), "r"(end), "r"(room));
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

  TIRX_PROF_INLINE bool full(bool is_alone) const {
    return cursor + (is_alone ? kFull - kFullAlone : 0) * PACKET_BYTES > limit;
  }

  // Returns the packets that the row then holds.
  TIRX_PROF_INLINE uint32_t drain(Lane& lane, Company company) {
    uint32_t room = lane.end = 0;
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, -1; @p ld.shared.v2.b32 {%0, %1}, [%2]; }"
                 : "+r"(lane.end), "+r"(room) : "r"(first() - PACKET_BYTES), "r"(limit));
    const uint32_t packets = min((cursor - first()) / PACKET_BYTES, room);
    park(lane.end, room - packets);
    if (company == kWarp) lane.copy_together(first(), lane.end - room, packets);
    if (company == kNone) lane.copy_alone(first(), lane.end - room, packets);
    if (company == kUnknown) lane.copy_last(first(), lane.end - room, packets);
    cursor = first();
    return lane.capacity - room + packets;
  }
};

// One global store a packet.
struct GlobalSink {
  uint32_t next;

  TIRX_PROF_INLINE void open(const Lane& lane, uint32_t) { next = lane.end - lane.capacity; }

  TIRX_PROF_INLINE void put(const Lane& lane, const Packet& packet, uint32_t) {
    const uint32_t* it = packet.fields;
    asm volatile(
        "{ .reg .pred p; setp.lt.u32 p, %0, %1;\n"
        "@p st.global.v4.b32 [%2], {%3, %4, %5, %6}; @p add.u32 %0, %0, 1; }"
        : "+r"(next)
        : "r"(lane.end), "l"(lane.at(next)), "r"(it[0]), "r"(it[1]), "r"(it[2]), "r"(it[3]));
  }

  TIRX_PROF_INLINE bool full(bool) const { return false; }

  TIRX_PROF_INLINE uint32_t drain(const Lane& lane, Company) const {
    return next - (lane.end - lane.capacity);
  }
};

template <class Sink>
struct TraceRecorder : Probe<TraceRecorder<Sink>> {
  using Probe<TraceRecorder>::lane;
  using Probe<TraceRecorder>::of;
  // A lane notes the global timer again after this many cycles, and whenever it drains.
  static constexpr uint32_t kSyncCycles = 1u << 17;

  Sink sink;
  Packet packet;
  uint32_t clock, synced, records;  // `clock` is the last read, and `synced` that at the last sync

  TIRX_PROF_INLINE void begin(uint32_t group) {
    sink.open(lane, group);
    clock = synced = lane.start.cycles;
    records = 0;
  }

  // A marker that directly follows another takes that one's time, and `reads` no clock.
  static TIRX_PROF_INLINE void time(uint64_t* state, uint32_t field, bool reads) {
    if (reads) of(state).clock = read_cycles();
    of(state).packet.fields[field] = of(state).clock;
  }

  static TIRX_PROF_INLINE void value(uint64_t* state, uint32_t field, int64_t value, bool is_wide) {
    of(state).packet.fields[field] = value;
    if (is_wide) of(state).packet.fields[field + 1] = value >> 32;
  }

  // A named barrier comes as 8 times its number, and an mbarrier as its address.
  template <class Barrier>
  static TIRX_PROF_INLINE void barrier(uint64_t* state, Barrier barrier, bool is_named) {
    const uint32_t shift = (is_named ? LAYOUT_BITS : MBARRIER_SHIFT) - 3;
    of(state).packet.fields[0] += shared_address(barrier) << shift;
  }

  static TIRX_PROF_INLINE void put(uint64_t* state, uint32_t layout, uint32_t used_fields,
                                   uint32_t records) {
    TraceRecorder& self = of(state);
    self.packet.fields[0] += layout;
    self.sink.put(self.lane, self.packet, used_fields);
    self.packet = Packet{};
    self.records += records;
  }

  // Off the usual path: tie the clock to the global timer, and empty full staging.
  static TIRX_PROF_INLINE void flush(uint64_t* state, bool is_alone) {
    TraceRecorder& self = of(state);
    const uint32_t elapsed = self.clock - self.synced;
    const bool is_due = (elapsed >= kSyncCycles) | self.sink.full(is_alone);
    if (__builtin_expect(is_alone ? is_due : __any_sync(~0u, is_due), 0)) {
      self.sink.drain(self.lane, is_alone ? kNone : kWarp);
      self.sync();
    }
  }

  TIRX_PROF_INLINE void sync() {
    const uint64_t cycles = read_cycles(), ns = read_ns();
    const uint32_t head = uint32_t(ns >> 32) << LAYOUT_BITS | SYNC_LAYOUT;
    sink.put(lane, {head, uint32_t(ns), uint32_t(cycles), uint32_t(cycles >> 32)}, PACKET_FIELDS);
    clock = synced = cycles;
    records = min(records, 0xF0000000u);  // far more than a lane can store
  }

  TIRX_PROF_INLINE void end(const Stamp& stamp) {
    const uint32_t packets = sink.drain(lane, kUnknown);
    lane.close(stamp, records, packets);
  }
};

}  // namespace tirx_prof
