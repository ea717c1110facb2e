// The emulated GPU's state: threads, blocks, memory, mbarriers and copies in flight.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

using std::string, std::vector;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

// A shared address holds its block's rank in the cluster. Generic addresses have a window for it.
constexpr int RANK_SHIFT = 24;
constexpr u64 SHARED_WINDOW = 1ull << 60;

inline void require(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(fault);
}

struct Type {
  char kind = 'b';  // b, u, s, f, or h for bfloat16
  int bits = 1;
};
struct Thread;
struct Instruction {
  string opcode;
  int line, guard, negated;
  vector<vector<int>> operands;  // slots of registers; an address has its base and its offset
  int slots[5];                  // the first slot of each operand
  Type type, source;             // the opcode's first type, and its last
  int width = 1;                 // the threads that run it together
  std::function<void(Thread&)> run;
  bool has(const char* part) const { return (opcode + ".").find(part) != string::npos; }
};

// Shared memory that an asynchronous instruction reads, and which must not change until its wait.
struct Reading {
  vector<const u8*> places;  // of 16 bytes each
  vector<u8> bytes;
  void verify() {
    for (size_t i = 0; i < places.size(); i++)
      require(!memcmp(places[i], &bytes[16 * i], 16), "shared memory changed before this wait");
    places.clear();
  }
};
struct Group {
  Reading reading;
  vector<std::function<void()>> effects;
  void complete() {
    reading.verify();
    for (auto& effect : effects) effect();
    effects.clear();
  }
};
struct Groups {
  Group open;
  std::deque<Group> committed;
  void commit() { committed.push_back(std::exchange(open, {})); }
  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front()) committed.front().complete();
  }
};

struct Barrier {
  int arrived = 0, generation = 0;
};
struct Block;
struct Cluster {
  std::deque<Block> blocks;
  Barrier barrier;
  vector<std::function<void()>> in_flight;  // these land in any order
};
struct Block {
  Cluster* cluster;
  int rank, running;
  vector<Thread> threads;
  vector<u8> shared;
  vector<std::pair<Thread*, int>> writers;  // of each 16 bytes, with its count of proxy fences
  Barrier barriers[16];
};
struct Thread {
  Block* block;
  vector<u64> registers;
  int next = 0, fences = 0, cluster_generation = 0, generation = -1;
  bool has_exited = false, is_blocked = false;
  Groups wgmma, bulk, copies;  // the first thread of a warpgroup has its wgmma groups
  u64& operator[](int slot) { return registers[slot]; }
  u64 address(const vector<int>& operand) { return registers[operand[0]] + registers[operand[1]]; }
  int index() const { return this - block->threads.data(); }
};

inline u64 extended(u64 value, Type type) {
  int spare = 64 - type.bits;
  return type.kind == 's' ? u64(i64(value << spare) >> spare) : value << spare >> spare;
}
inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

// The value of float16, bfloat16 or e4m3 bits.
inline float widened(u16 bits, Type type) {
  if (type.kind == 'h') return as_float(u32(bits) << 16);
  if (type.bits == 8 && (bits & 127) == 127) return NAN;
  if (type.bits == 8) return 256 * widened((bits & 128) << 8 | (bits & 127) << 7, {'f', 16});
  u32 size = (bits & 0x7fff) << 13;
  float value = (bits & 0x7c00) == 0x7c00 ? as_float(size | 0x7f800000) : as_float(size) * 0x1p112f;
  return bits >> 15 ? -value : value;
}
inline u16 rounded(float value, Type type) {
  u32 bits = as_bits(value);
  if (value != value) return 0x7fff;
  if (type.kind == 'h') return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  int exponent = std::clamp(int(bits >> 23 & 255) - 127, -14, 16);
  float size = (exponent + 14) * 1024 + std::nearbyint(std::ldexp(std::abs(value), 10 - exponent));
  return bits >> 31 << 15 | u16(std::min(size, float(0x7c00)));
}

inline Block& owner(Thread& t, u32 address) {
  require(address >> RANK_SHIFT < t.block->cluster->blocks.size(), "no such block in the cluster");
  Block& block = t.block->cluster->blocks[address >> RANK_SHIFT];
  require(block.running, "this shared memory's block has exited");
  return block;
}
inline u32 offset_of(u32 address) { return address & ((1 << RANK_SHIFT) - 1); }
inline u8* shared_at(Thread& t, u32 address, int bytes, bool is_ordinary_write = false) {
  Block& block = owner(t, address);
  u32 offset = offset_of(address);
  require(offset >= 1024 && offset + bytes <= block.shared.size(), "outside shared memory");
  require(offset % bytes == 0, "a misaligned shared address");
  if (is_ordinary_write) block.writers[offset / 16] = {&t, t.fences};
  return &block.shared[offset];
}
inline u8* global_at(u64 address, int bytes) {
  require(address >= 4096 && address % bytes == 0, "a null or misaligned global address");
  return reinterpret_cast<u8*>(address);
}

// 16 bytes of the thread's own block, as wgmma or TMA reads them.
inline const u8* read_async(Thread& t, u32 address, Reading& reading) {
  const u8* place = shared_at(t, offset_of(address) | t.block->rank << RANK_SHIFT, 16);
  auto [writer, fences] = t.block->writers[offset_of(address) / 16];
  require(!writer || writer->fences > fences, "its operand was written with no fence.proxy.async");
  reading.places.push_back(place);
  reading.bytes.insert(reading.bytes.end(), place, place + 16);
  return place;
}

struct Mbarrier {
  u16 expected, pending : 15, phase : 1;
  int32_t bytes;
  void update(int arrivals, int more_bytes) {
    require(arrivals <= pending, "too many arrivals at an mbarrier");
    pending -= arrivals, bytes += more_bytes;
    if (!pending && !bytes) phase ^= 1, pending = expected;
  }
};
inline Mbarrier& mbarrier_at(Thread& t, u32 address) {
  return *reinterpret_cast<Mbarrier*>(shared_at(t, address, 8));
}
