// Runs a launch: warps and copies take turns in a seeded order, and some warps are much slower.
#include <array>
#include <set>
#include <utility>

#include "machine.h"
#include "scalar.h"
#include "collective.h"
#include "asynchronous.h"

// These slots follow `SPECIAL` in launching.py.
enum { ZERO, SINK, THREAD, BLOCK, RANK, LANE, THREADS, BLOCKS, FIRST_SHARED_SLOT };
constexpr int MOST_SLEEPS = 200000;  // without a thread that does anything else but poll

struct Launch {
  std::deque<Instruction> code;
  const u64* registers;
  int slots, shared_slots, blocks, cluster_blocks, threads, shared_bytes;
  std::mt19937 random;
  const Instruction* current = nullptr;
  long sleeps = 0;

  void parse(std::istream&& text) {
    for (Instruction it; text >> it.opcode; it = {}) {
      size_t count;
      text >> it.line >> it.guard >> it.negated >> it.type.kind >> it.type.bits >> it.source.kind >>
          it.source.bits >> count;
      for (it.operands.resize(count); auto& operand : it.operands) {
        text >> count;
        for (operand.resize(count); int& slot : operand) text >> slot;
      }
      for (size_t i = 0; i < 5; i++)
        it.slots[i] = i < it.operands.size() ? it.operands[i][0] : ZERO;
      bind(code.emplace_back(it));
    }
  }

  void bind(Instruction& it) {
    string name = it.opcode.substr(0, it.opcode.find('.'));
    current = &it;
    if (name == "ret") it.run = [](Thread& t) { t.has_exited = true; };
    if (name == "nanosleep")
      it.run = [this](Thread&) { require(++sleeps < MOST_SLEEPS, "it polls forever"); };
    if (!it.run) it.run = bind_scalar(it, name);
    if (!it.run) it.run = bind_collective(it);
    if (!it.run) it.run = bind_asynchronous(it);
    require(bool(it.run), "this instruction is not emulated");
  }

  void start(Cluster& cluster, int first) {
    for (int rank = 0; rank < cluster_blocks; rank++) {
      Block& block = cluster.blocks.emplace_back(Block{&cluster, rank, threads});
      block.shared.assign(shared_bytes, 0xff);
      block.writers.resize(shared_bytes / 16 + 1);
      block.threads.assign(threads, {&block, {registers, registers + slots}});
      for (Thread& t : block.threads) {
        t[THREAD] = t.index(), t[BLOCK] = first + rank, t[RANK] = rank, t[LANE] = t.index() % 32;
        t[THREADS] = threads, t[BLOCKS] = blocks;
        for (int i = 0; i < shared_slots; i++) t[FIRST_SHARED_SLOT + i] |= rank << RANK_SHIFT;
      }
    }
  }

  // Runs a thread until it waits, sleeps or exits. Returns whether it got anywhere.
  bool advance(Thread& t) {
    bool has_moved = false;
    for (long slept = sleeps; !t.has_exited && slept == sleeps; has_moved = true) {
      const Instruction& it = *(current = &code[t.next]);
      bool runs = (t[it.guard] & 1) != it.negated;
      if (runs && it.width > 1) break;
      bool had_arrived = t.generation >= 0;
      t.next++;
      if (runs) it.run(t);
      if (std::exchange(t.is_blocked, false))
        return t.next--, has_moved || had_arrived != t.generation >= 0;
      if (t.has_exited) t.bulk.wait(0), t.block->running--;
    }
    return has_moved;
  }

  bool advance_warp(Thread* warp) {
    bool has_moved = false;
    int flip = random() % 32;
    EACH_LANE has_moved |= advance(warp[lane ^ flip]);
    if (warp->has_exited) return has_moved;
    const Instruction& it = *(current = &code[warp->next]);
    Thread *first = warp - warp->index() % it.width, *end = first + it.width;
    auto is_here = [&](Thread& t) {
      if (t.has_exited) return false;
      return t.next == warp->next ||
             (it.opcode == "bar.warp.sync" && code[t.next].opcode == it.opcode);
    };
    if (it.width == 1 || !std::all_of(first, end, is_here)) return has_moved;
    it.run(*first);
    std::for_each(first, end, [](Thread& t) { t.next++; });
    sleeps = 0;
    return true;
  }

  void run(size_t resident_blocks) {
    std::deque<std::unique_ptr<Cluster>> clusters;
    for (int first = 0, round = 0, idle = 0, paces = 0; first < blocks || clusters.size();
         round++) {
      for (; first < blocks && clusters.size() * cluster_blocks < resident_blocks;
           first += cluster_blocks)
        start(*clusters.emplace_back(new Cluster), first);
      if (round % 256 == 0) paces = random();
      // A slow warp, or slow copies, seldom get a turn, unless all else stands still.
      auto has_turn = [&](int who) { return idle || paces >> who % 31 & 1 || random() % 64 == 0; };
      bool has_moved = false;
      int who = 0;
      for (auto& cluster : clusters) {
        if (auto& copies = cluster->in_flight; has_turn(who++) && copies.size()) {
          std::swap(copies[random() % copies.size()], copies.back());
          copies.back()(), copies.pop_back(), has_moved = true;
        }
        for (Block& block : cluster->blocks)
          for (int i = 0; i < threads; i += 32)
            if (has_turn(who + i / 128) && (idle || random() % 2))
              has_moved |= advance_warp(&block.threads[i]);
        who += 4;
      }
      idle = has_moved ? 0 : idle + 1;
      if (idle > 1) throw std::runtime_error(describe_deadlock(clusters));
      std::erase_if(clusters, [](auto& cluster) {
        return std::ranges::none_of(cluster->blocks, &Block::running) && cluster->in_flight.empty();
      });
    }
  }

  string describe_deadlock(auto& clusters) {
    std::set<string> waits;
    for (auto& cluster : clusters)
      for (Block& block : cluster->blocks)
        for (Thread& t : block.threads)
          if (!t.has_exited)
            waits.insert("\nwarpgroup " + std::to_string(t.index() / 128) + describe(code[t.next]));
    string text = "deadlock:";
    for (auto& wait : waits) text += wait;
    current = nullptr;
    return text;
  }

  static string describe(const Instruction& it) {
    return " at instruction " + std::to_string(it.line) + ", " + it.opcode;
  }
};

// Returns what went wrong, or an empty string.
extern "C" const char* launch(const char* code, const u64* registers, const int* sizes, int seed) {
  static string fault;
  Launch it{{},       registers, sizes[0], sizes[1],          sizes[2],
            sizes[3], sizes[4],  sizes[5], std::mt19937(seed)};
  try {
    it.parse(std::istringstream(code));
    it.run(sizes[6]);
    return "";
  } catch (const std::exception& error) {
    return (fault = error.what() + (it.current ? Launch::describe(*it.current) : "")).c_str();
  }
}
