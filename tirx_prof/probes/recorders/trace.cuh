// mode="trace". Markers gather 32-bit clock reads in registers, and store them 16 bytes at a time.
namespace tirx_prof {

template <class Sink>
struct TraceRecorder : Probe<TraceRecorder<Sink>> {
  using Probe<TraceRecorder>::lane;
  using Probe<TraceRecorder>::of;
  // A lane notes the global timer again after this many cycles, or sooner while it drains anyway.
  static constexpr uint32_t kSyncCycles = 1u << 17, kSoonestSyncCycles = 1u << 15;

  Sink sink;
  Packet packet;
  uint32_t clock, synced, records;  // `clock` is the last read, and `synced` that at the last sync

  TIRX_PROF_INLINE void begin(uint32_t group, bool is_leader) {
    sink.open(lane, group, is_leader);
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
  static TIRX_PROF_INLINE void barrier(uint64_t* state, uint32_t field, Barrier barrier,
                                       bool is_named) {
    const uint32_t shift = (is_named ? LAYOUT_BITS : MBARRIER_SHIFT) - 3;
    of(state).packet.fields[field] += shared_address(barrier) << shift;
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
  static TIRX_PROF_INLINE void flush(uint64_t* state) {
    TraceRecorder& self = of(state);
    const uint32_t elapsed = self.clock - self.synced;
    if (__builtin_expect((elapsed >= kSyncCycles) | self.sink.full(), 0)) {
      if (elapsed >= kSoonestSyncCycles) self.sync();
      if (self.sink.full()) self.sink.drain(self.lane);
    }
  }

  static TIRX_PROF_INLINE void sync_if_due(uint64_t* state) {
    if (__builtin_expect(of(state).clock - of(state).synced >= kSyncCycles, 0)) of(state).sync();
  }

  TIRX_PROF_INLINE void sync() {
    const uint64_t cycles = read_cycles(), ns = read_ns();
    const uint32_t head = uint32_t(ns >> 32) << LAYOUT_BITS | SYNC_LAYOUT;
    sink.put(lane, {head, uint32_t(ns), uint32_t(cycles), uint32_t(cycles >> 32)}, PACKET_FIELDS);
    clock = synced = cycles;
    records = min(records, 0xF0000000u);  // far more than a lane can store
  }

  TIRX_PROF_INLINE void end(const Stamp& stamp) {
    const uint32_t packets = sink.close(lane);
    lane.close(stamp, records, packets);
    Sink::serve(lane);
  }
};

}  // namespace tirx_prof
