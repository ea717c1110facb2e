// What a warp or a warpgroup runs together. The action gets the first of its threads.
#define EACH_LANE for (int lane = 0; lane < 32; lane++)

inline u32 swizzled(u32 address, u32 span_bytes = 128) {
  return address ^ (address >> 3 & (span_bytes - 1) & ~15);
}

inline void shuffle(const Instruction& it, Thread* warp, bool is_butterfly) {
  u64 values[32];
  EACH_LANE values[lane] = warp[lane][it.slots[1]];
  EACH_LANE {
    u32 clamp = warp[lane][it.slots[3]], segment = clamp >> 8;
    require((clamp & 31) == 31, "only shuffles of whole segments are emulated");
    u32 source = warp[lane][it.slots[2]] ^ (is_butterfly ? lane : 0);
    warp[lane][it.slots[0]] = values[(lane & segment | source & ~segment) & 31];
  }
}

inline void vote(const Instruction& it, Thread* warp) {
  u32 ballot = 0;
  EACH_LANE ballot |= (warp[lane][it.slots[1]] & 1) << lane;
  u32 result = it.has(".any.") ? ballot != 0 : it.has(".all.") ? ballot == ~0u : ballot;
  EACH_LANE warp[lane][it.slots[0]] = result;
}

// ldmatrix and stmatrix.
inline void move_matrices(const Instruction& it, Thread* warp, bool is_store, bool transposes) {
  auto& values = it.operands[is_store];
  u16* rows[32];
  for (size_t row = 0; row < 8 * values.size(); row++)
    rows[row] = (u16*)shared_at(warp[row], warp[row].address(it.operands[!is_store]), 16, is_store);
  for (size_t matrix = 0; matrix < values.size(); matrix++)
    EACH_LANE for (int half = 0; half < 2; half++) {
      int row = lane / 4, column = lane % 4 * 2 + half;
      if (transposes) std::swap(row, column);
      u16 &stored = rows[8 * matrix + row][column], *own = (u16*)&warp[lane][values[matrix]];
      is_store ? stored = own[half] : own[half] = stored;
    }
}

// An MMA's operands as floats. Both have K as their first index.
struct Operands {
  float a[32][64], b[32][256];

  void take_a(Thread* threads, int count, const vector<int>& slots, Type type) {
    for (int i = 0; i < count; i++)
      for (int j = 0; j < 8; j++)
        a[j / 4 * 8 + i % 4 * 2 + j % 2][i / 32 * 16 + i % 32 / 4 + j / 2 % 2 * 8] =
            widened(threads[i][slots[j / 2]] >> j % 2 * 16, type);
  }

  void multiply(Thread* threads, int count, const vector<int>& to, const vector<int>* from,
                int depth) {
    size_t columns = 2 * to.size();
    for (int row = 0; row < count / 2; row++) {
      float sums[256] = {};
      for (int k = 0; k < depth; k++)
        for (size_t column = 0; column < columns; column++)
          sums[column] += a[k][row] * b[k][column];
      for (size_t column = 0; column < columns; column++) {
        Thread& t = threads[row / 16 * 32 + row % 8 * 4 + column % 8 / 2];
        int index = column / 8 * 4 + row % 16 / 8 * 2 + column % 2;
        t[to[index]] = as_bits(sums[column] + (from ? as_float(t[(*from)[index]]) : 0));
      }
    }
  }
};

inline void mma(const Instruction& it, Thread* warp, Type type) {
  static Operands m;
  m.take_a(warp, 32, it.operands[1], type);
  EACH_LANE for (int j = 0; j < 4; j++) m.b[j / 2 * 8 + lane % 4 * 2 + j % 2][lane / 4] =
      widened(warp[lane][it.operands[2][j / 2]] >> j % 2 * 16, type);
  m.multiply(warp, 32, it.operands[0], &it.operands[3], 16);
}

template <class Matrix>
void take_shared(Matrix& to, Thread* group, int slot, int rows, Type type, bool is_transposed) {
  u64 descriptor = group[0][slot];
  for (int i = 0; i < 128; i++) require(group[i][slot] == descriptor, "descriptors differ");
  require(descriptor >> 62 == 1, "only the 128-byte swizzle is emulated");
  auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) * 16; };
  int size = type.bits / 8, unit = 16 / size;
  for (int row = 0; row < rows; row += is_transposed ? unit : 1)
    for (int k = 0; k < 2 * unit; k += is_transposed ? 1 : unit) {
      u32 offset = is_transposed
                       ? row / 64 * field(16) + row % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                       : row / 8 * field(32) + row % 8 * 128 + k * size;
      const u8* place = read_async(*group, swizzled(field(0) + offset), group->wgmma.open.reading);
      for (int i = 0; i < unit; i++)
        (is_transposed ? to[k][row + i] : to[k + i][row]) =
            widened(size == 1 ? place[i] : ((const u16*)place)[i], type);
    }
}

// It computes at once, as the PTX may copy an accumulator in flight, which ptxas then does not.
inline void wgmma(const Instruction& it, Thread* group) {
  static Operands m;
  auto flag = [&](size_t i) { return i < it.operands.size() && group[0][it.operands[i][0]] & 1; };
  bool has_shared_a = it.operands[1].size() == 1;
  if (has_shared_a)
    take_shared(m.a, group, it.slots[1], 64, it.source, flag(6));
  else
    m.take_a(group, 128, it.operands[1], it.source);
  take_shared(m.b, group, it.slots[2], 2 * it.operands[0].size(), it.source,
              flag(6 + has_shared_a));
  m.multiply(group, 128, it.operands[0], flag(3) ? &it.operands[0] : nullptr, 256 / it.source.bits);
}

inline Action bind_collective(Instruction& it) {
  auto together = [&](int width, Action action) { return it.width = width, action; };
  bool is_butterfly = it.has(".bfly."), transposes = it.has(".trans."),
       is_store = it.has("stmatrix.");
  Type half{it.has(".bf16.") ? 'h' : 'f', 16};
  if (it.has("bar.warp.sync.")) return together(32, [](Thread&) {});
  if (it.has("shfl.") && (is_butterfly || it.has(".idx.")))
    return together(32, [=, &it](Thread& t) { shuffle(it, &t, is_butterfly); });
  if (it.has("vote.")) return together(32, [&it](Thread& t) { vote(it, &t); });
  if (it.has("matrix.sync."))
    return together(32, [=, &it](Thread& t) { move_matrices(it, &t, is_store, transposes); });
  if (it.has(".m16n8k16.")) return together(32, [=, &it](Thread& t) { mma(it, &t, half); });
  if (it.has("wgmma.mma_async.")) return together(128, [&it](Thread& t) { wgmma(it, &t); });
  if (it.has("wgmma.commit_group.")) return together(128, [](Thread& t) { t.wgmma.commit(); });
  if (it.has("wgmma.wait_group."))
    return together(32, [&it](Thread& t) { (&t - t.index() % 128)->wgmma.wait(t[it.slots[0]]); });
  return {};
}
