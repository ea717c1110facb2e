// What the recorders of the managed form share. Each thread keeps a recorder in registers, and only
// a lane's leader stores. All threads run the arithmetic, so the usual path has no divergent branch.
namespace tirx_prof {

#define TIRX_PROF_INLINE __forceinline__ __device__

// ptxas reads only the low half if the high one is not used. %clock itself would be a slow S2R.
TIRX_PROF_INLINE uint64_t read_cycles() {
  uint64_t cycles;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(cycles)::"memory");
  return cycles;
}

// The cheapest instruction that the compiler keeps, and that any subset of a warp may run.
TIRX_PROF_INLINE void settle() { asm volatile("pmevent 7;" ::: "memory"); }

TIRX_PROF_INLINE uint32_t shared_address(uint64_t address) { return address; }

template <class T>
TIRX_PROF_INLINE uint32_t shared_address(T* pointer) {
  return __cvta_generic_to_shared(const_cast<const T*>(pointer));
}

TIRX_PROF_INLINE uint64_t read_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns)::"memory");
  return ns;
}

TIRX_PROF_INLINE uint32_t read_sm() {
  uint32_t sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  return sm;
}

TIRX_PROF_INLINE uint32_t thread_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

struct Stamp {
  uint64_t cycles, ns;

  static TIRX_PROF_INLINE Stamp now() { return {read_cycles(), read_ns()}; }
};

constexpr uint32_t PACKET_BYTES = 8 * PACKET_WORDS;

TIRX_PROF_INLINE void store_pair(uint64_t* at, uint64_t first, uint64_t second) {
  *reinterpret_cast<ulonglong2*>(at) = make_ulonglong2(first, second);
}

// A lane's row of the buffer: a header, then room for `capacity` packets. Places in the buffer are
// counted in packets, so that one fits a register.
struct Lane {
  uint64_t* buffer;
  uint32_t capacity, role;
  uint32_t end;  // of the row; 0 in a thread that does not record
  Stamp start;
  bool start_pending;

  // Blocks from `first_block` on are recorded, `block_span` of them. If there is a table, it gives
  // the position in the buffer of each of those, or -1.
  TIRX_PROF_INLINE void open(uint64_t address, uint32_t capacity_words, uint32_t groups,
                             uint64_t table, uint64_t first_block, uint64_t block_span,
                             uint32_t group, bool leads) {
    start = Stamp::now();
    start_pending = true;
    uint64_t position =
        uint64_t(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x - first_block;
    leads = leads && position < block_span;
    if (leads && table) {
      const int32_t chosen = reinterpret_cast<const int32_t*>(table)[position];
      position = chosen;
      leads = chosen >= 0;
    }
    buffer = static_cast<uint64_t*>(__cvta_global_to_generic(address));
    if (leads && group >= groups) {
      buffer[0] = 1;
      leads = false;
    }
    capacity = capacity_words / PACKET_WORDS;
    const uint32_t rows = uint32_t(position) * groups + group + 1;
    end = leads ? PREFIX_WORDS / PACKET_WORDS + rows * (HEADER_WORDS / PACKET_WORDS + capacity) : 0;
    asm volatile("" : "+r"(end));  // or the compiler would also keep `leads` in a register
  }

  TIRX_PROF_INLINE uint64_t* at(uint32_t packet) const {
    return buffer + uint64_t(packet) * PACKET_WORDS;
  }

  // Worked out afresh each time, so that only `end` takes a register meanwhile.
  TIRX_PROF_INLINE uint64_t* find_header() const {
    uint32_t own_end = end;
    asm volatile("" : "+r"(own_end));
    return at(own_end - capacity) - HEADER_WORDS;
  }

  // A fence in the kernel's prologue would wait for these stores, so the pass calls this after it.
  TIRX_PROF_INLINE void store_start(bool counts_leaders) {
    if (start_pending && end) {
      uint64_t* header = find_header();
      store_pair(header + HEADER_START_CYCLES, start.cycles, start.ns);
      if (counts_leaders) {
        header[HEADER_START_SM] = read_sm();
        atomicAdd(reinterpret_cast<unsigned long long*>(header + HEADER_LEADERS), 1ull);
      } else {
        store_pair(header + HEADER_START_SM, read_sm(), 1);
      }
    }
    start_pending = false;
  }

  TIRX_PROF_INLINE void close(const Stamp& stamp, uint32_t records, uint32_t packets) {
    if (!end) return;
    store_start(false);  // after a return in the prologue
    uint64_t* header = find_header();
    const uint64_t facts = uint64_t(role) << ROLE_SHIFT | uint64_t(read_sm()) << END_SM_SHIFT;
    store_pair(header + HEADER_END_CYCLES, stamp.cycles, stamp.ns);
    store_pair(header + HEADER_WORDS_STORED, packets * PACKET_WORDS, facts | records);
  }

  // At a lane's end, copies its packets from shared memory to its row; other threads pass none. If
  // the leader's whole warp is here, each thread moves one at a time. Within a loop with wgmma, this
  // would take twice as long as a bulk copy, and make ptxas give up uniform registers.
  TIRX_PROF_INLINE void copy_last(uint32_t from, uint32_t to, uint32_t packets) const {
    constexpr uint32_t kWarp = ~0u;
    uint32_t index = 0, step = 1;
    if (__activemask() == kWarp) {
      const uint32_t leaders = __ballot_sync(kWarp, packets);
      if (!leaders) return;
      if (__popc(leaders) == 1) {
        const uint32_t leader = 31 - __clz(leaders);
        from = __shfl_sync(kWarp, from, leader);
        to = __shfl_sync(kWarp, to, leader);
        packets = __shfl_sync(kWarp, packets, leader);
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
        step = 32;
        __syncwarp();
      }
    }
#pragma unroll 1
    for (; index < packets; index += step) {
      asm volatile(
          "{ .reg .b64 a, b; ld.shared.v2.b64 {a, b}, [%1]; st.global.v2.b64 [%0], {a, b}; }"
          ::"l"(at(to + index)), "r"(from + index * PACKET_BYTES) : "memory");
    }
  }
};

// Where a lane's `packets` wait, behind the kernel's own dynamic shared memory.
TIRX_PROF_INLINE uint32_t staging_of(uint32_t offset_bytes, uint32_t packets, uint32_t group) {
  extern __shared__ __align__(16) unsigned char tirx_prof_shared[];
  return __cvta_generic_to_shared(tirx_prof_shared) + offset_bytes + group * packets * PACKET_BYTES;
}

// What the pass calls in every mode. TIRx has no struct types, so it holds a recorder as an array
// of words, and a recorder's functions are static and take that array.
template <class Recorder>
struct Probe {
  Lane lane;

  static TIRX_PROF_INLINE Recorder& of(uint64_t* state) {
    return *reinterpret_cast<Recorder*>(state);
  }

  template <uint32_t kStateWords>
  static TIRX_PROF_INLINE void reset(uint64_t* state) {
    static_assert(sizeof(Recorder) <= 8 * kStateWords, "the pass reserves too little state");
    of(state) = Recorder{};
  }

  static TIRX_PROF_INLINE void open(uint64_t* state, uint64_t buffer, uint32_t capacity,
                                    uint32_t groups, uint64_t table, uint64_t first_block,
                                    uint64_t block_span, uint32_t group, bool leads) {
    of(state).lane.open(buffer, capacity, groups, table, first_block, block_span, group, leads);
    of(state).begin(group, leads);
  }

  static TIRX_PROF_INLINE void store_start(uint64_t* state, bool counts_leaders) {
    of(state).lane.store_start(counts_leaders);
  }

  static TIRX_PROF_INLINE void role(uint64_t* state, uint32_t index) {
    of(state).lane.role = index + 1;
  }

  static TIRX_PROF_INLINE void finish(uint64_t* state) {
    of(state).end(Stamp::now());
    asm volatile("");  // keeps the compiler from merging the roles' copies of this again
  }
};

}  // namespace tirx_prof
