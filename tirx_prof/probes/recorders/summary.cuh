// mode="summary": sums for each site. The hottest are kept in registers for the length of a loop:
// the author's up to kWide with 64 bits, and automatic ones up to kNarrow with 32. All else is
// added to a site's cell at once.
namespace tirx_prof {

// Cells in shared memory, which leave at the lane's end.
template <uint32_t kOffsetBytes, uint32_t kCells>
struct SharedCells {
  static constexpr uint32_t kCount = kCells;
  uint32_t first;  // 0 in a thread that does not record; to tell them apart, the rest have 1 more

  TIRX_PROF_INLINE void open(const Lane& lane, uint32_t group) {
    first = lane.end ? staging_of(kOffsetBytes, kCells, group) + 1 : 0;
    if (!lane.end) return;
#pragma unroll 8
    for (uint32_t cell = 0; cell < kCells; ++cell) {
      asm volatile("st.shared.v2.b64 [%0], {0, 0};" ::"r"(first - 1 + cell * PACKET_BYTES));
    }
  }

  TIRX_PROF_INLINE void add(const Lane&, uint32_t cell, uint64_t cycles, uint64_t count,
                            bool counts) const {
    if (!first) return;
    const uint32_t at = first - 1 + cell * PACKET_BYTES;
    if (counts) {
      asm volatile(
          "{ .reg .b64 a, b; ld.shared.v2.b64 {a, b}, [%0]; add.u64 a, a, %1; add.u64 b, b, %2;\n"
          "st.shared.v2.b64 [%0], {a, b}; }" ::"r"(at), "l"(cycles), "l"(count));
    } else {
      asm volatile("{ .reg .b64 a; ld.shared.b64 a, [%0]; add.u64 a, a, %1; st.shared.b64 [%0], a; }"
                   ::"r"(at), "l"(cycles));
    }
  }

  // For a cell that is still zero.
  TIRX_PROF_INLINE void set(const Lane&, uint32_t cell, uint64_t cycles, uint64_t count,
                            bool) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v2.b64 [%1], {%2, %3}; }"
                 ::"r"(first), "r"(first - 1 + cell * PACKET_BYTES), "l"(cycles), "l"(count));
  }

  TIRX_PROF_INLINE void close(const Lane& lane) const {
    lane.copy_last(first - 1, lane.end - lane.capacity, first ? kCells : 0);
  }
};

// Cells in the lane's row, where there is no shared memory to spare.
template <uint32_t kCells>
struct GlobalCells {
  static constexpr uint32_t kCount = kCells;

  TIRX_PROF_INLINE void open(const Lane&, uint32_t) {}

  TIRX_PROF_INLINE void add(const Lane& lane, uint32_t cell, uint64_t cycles, uint64_t count,
                            bool counts) const {
    const uint64_t* words = lane.find_header() + HEADER_WORDS + cell * PACKET_WORDS;
    for (uint32_t word = 0; word <= counts; ++word) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.u64 [%0], %1; }"
                   ::"l"(words + word), "l"(word ? count : cycles), "r"(lane.end));
    }
  }

  TIRX_PROF_INLINE void set(const Lane& lane, uint32_t cell, uint64_t cycles, uint64_t count,
                            bool counts) const {
    add(lane, cell, cycles, count, counts);
  }

  TIRX_PROF_INLINE void close(const Lane&) const {}
};

template <class Cells, uint32_t kWide, uint32_t kNarrow, uint32_t kSites>
struct SummaryRecorder : Probe<SummaryRecorder<Cells, kWide, kNarrow, kSites>> {
  using Probe<SummaryRecorder>::lane;
  using Probe<SummaryRecorder>::of;

  // A 32-bit sum is kept times 3, which its inverse modulo 2^32 undoes. For a plain add, ptxas reads
  // the clock into a uniform register with S2UR, which stalls; a product with a constant forbids it.
  static constexpr uint32_t kScale = 3, kInverse = 0xAAAAAAABu;

  Cells cells;
  // Of these arrays, a site uses only what its kind needs; the rest takes no register.
  uint64_t cycles[kNarrow + 1], count[kNarrow + 1];
  uint32_t low_cycles[kNarrow + 1], low_count[kNarrow + 1];
  uint64_t clock, began;

  TIRX_PROF_INLINE void begin(uint32_t group, bool) { cells.open(lane, group); }

  // A marker that directly follows another takes that one's time, and does not call this.
  static TIRX_PROF_INLINE void read(uint64_t* state) { of(state).clock = read_cycles(); }

  // An `innermost` region has no marker within, so its begin can wait in a register for its end.
  // Of the sites that are always passed together, only one `counts`.
  static TIRX_PROF_INLINE void mark(uint64_t* state, uint32_t kind, uint32_t site, bool innermost,
                                    bool counts, bool in_loop, bool is_once) {
    SummaryRecorder& self = of(state);
    if (kind == BEGIN && innermost) {
      self.began = self.clock;
      return;
    }
    const uint64_t since = innermost ? self.began : 0;
    const uint64_t step = kind == INSTANT ? 0 : kind == BEGIN ? -self.clock : self.clock - since;
    counts = counts && kind != BEGIN;
    if (is_once) {
      self.cells.set(self.lane, site, step, 1, counts);
    } else if (site >= kNarrow || !in_loop) {
      self.cells.add(self.lane, site, step, 1, counts);
    } else if (site >= kWide) {
      if (kind == BEGIN) add_scaled(self.low_cycles[site], self.clock, -kScale);
      if (innermost) add_scaled(self.low_cycles[site], self.began, -kScale);
      if (kind == END) add_scaled(self.low_cycles[site], self.clock, kScale);
      self.low_count[site] += counts;
    } else {
      self.cycles[site] += step;
      self.count[site] += counts;
    }
  }

  static TIRX_PROF_INLINE void add_scaled(uint32_t& sum, uint32_t clock, uint32_t scale) {
    asm volatile("mad.lo.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(clock), "r"(scale));
  }

  // Counts the begins less the ends of a region that may stay open.
  static TIRX_PROF_INLINE void balance(uint64_t* state, uint32_t site, int64_t step) {
    of(state).cells.add(of(state).lane, kSites + site, step, 0, false);
  }

  // These two stand around a site's outermost loop, so that other code does not carry its sums.
  // A sum starts at zero only in the leader, or ptxas would keep it in a uniform register.
  static TIRX_PROF_INLINE void clear(uint64_t* state, uint32_t site) {
    SummaryRecorder& self = of(state);
    self.cycles[site] = self.low_cycles[site] = !self.lane.end;
    self.count[site] = self.low_count[site] = 0;
  }

  static TIRX_PROF_INLINE void flush(uint64_t* state, uint32_t site, bool counts, bool is_once) {
    SummaryRecorder& self = of(state);
    const uint64_t cycles = site < kWide ? self.cycles[site] : self.low_cycles[site] * kInverse;
    const uint64_t count = site < kWide ? self.count[site] : self.low_count[site];
    if (is_once) {
      self.cells.set(self.lane, site, cycles, count, counts);
    } else {
      self.cells.add(self.lane, site, cycles, count, counts);
    }
  }

  TIRX_PROF_INLINE void end(const Stamp& stamp) {
    cells.close(lane);
    lane.close(stamp, 0, Cells::kCount);
  }
};

}  // namespace tirx_prof
