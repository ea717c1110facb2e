// Barriers and asynchronous copies. A copy fills its target with NaN at once, and lands later.

// What `encode_tensor_map` writes, with the contiguous axis first.
struct TensorMap {
  u8* base;
  u64 strides_bytes[5];
  u32 shape[5], box[5], size, swizzle_bytes;

  // Visits each 16 bytes of a box: their shared and global address, and how many lie inside.
  template <class Visit>
  int walk(Thread& t, const vector<int>& operand, u32 shared, Visit visit) {
    require(shared % 128 == 0, "TMA needs shared memory that is aligned to 128 bytes");
    require(t[operand[1]] * size % 16 == 0,
            "TMA needs a box that starts at a multiple of 16 bytes");
    int count = box[0] * box[1] * box[2] * box[3] * box[4];
    for (int element = 0; element < count; element += 16 / size) {
      u8* place = base;
      i64 inside = 16;
      for (u32 axis = 0, rest = element; axis + 1 < operand.size(); rest /= box[axis++]) {
        i64 index = int(t[operand[axis + 1]]) + i64(rest % box[axis]);
        if (index < 0 || index >= shape[axis])
          inside = 0;
        else if (!axis)
          inside = std::min(inside, (shape[0] - index) * size);
        place += index * strides_bytes[axis];
      }
      visit(swizzled(shared + element * size, swizzle_bytes), place, inside);
    }
    return count * size;
  }
};

// Visits a bulk copy's 16-byte units, through a tensor map or without one. Returns its bytes.
template <class Visit>
int walk_bulk(const Instruction& it, Thread& t, bool is_load, Visit visit) {
  auto& global = it.operands[is_load];
  u32 shared = t.address(it.operands[!is_load]), bytes = t[it.slots[2]];
  if (it.has(".tensor.")) return ((TensorMap*)t[global[0]])->walk(t, global, shared, visit);
  require(bytes % 16 == 0, "a bulk copy moves a multiple of 16 bytes");
  for (u32 i = 0; i < bytes; i += 16) visit(shared + i, global_at(t.address(global) + i, 16), 16);
  return bytes;
}

inline std::function<void()> start_copy(u8* to, const u8* from, int inside) {
  memset(to, 0xff, 16);
  return [=] { memset(to, 0, 16), memcpy(to, from, inside); };
}

inline void load_bulk(const Instruction& it, Thread& t) {
  u32 barrier = offset_of(t.address(it.operands[it.has(".tensor.") ? 2 : 3]));
  u32 mask = it.has(".multicast") ? u16(t[it.slots[3]]) : 1 << t.block->rank;
  for (u32 rank = 0; rank < 16; rank++) {
    if (!(mask >> rank & 1)) continue;
    Group copies;
    int bytes = walk_bulk(it, t, true, [&](u32 shared, u8* global, int inside) {
      u32 address = offset_of(shared) | rank << RANK_SHIFT;
      copies.effects.push_back(start_copy(shared_at(t, address, 16), global, inside));
      owner(t, address).writers[offset_of(address) / 16] = {};
    });
    t.block->cluster->in_flight.push_back([=, &t]() mutable {
      copies.complete();
      mbarrier_at(t, barrier | rank << RANK_SHIFT).update(0, -bytes);
    });
  }
}

// It lands as late as it may: at a wait for the write itself, or when its thread exits.
inline void store_bulk(const Instruction& it, Thread& t) {
  bool adds = it.has("cp.reduce.");
  walk_bulk(it, t, false, [&](u32 shared, u8* global, int inside) {
    std::array<float, 4> values;
    memcpy(&values, read_async(t, shared, t.bulk.open.reading), 16);
    if (inside)
      t.bulk.open.effects.push_back([=]() mutable {
        for (int i = 0; adds && i < 4; i++) values[i] += ((float*)global)[i];
        memcpy(global, &values, 16);  // whole, as the hardware does
      });
  });
}

inline void reach_barrier(const Instruction& it, Thread& t, bool waits) {
  require(u32(t[it.slots[0]]) < 16, "there are 16 barriers");
  Barrier& barrier = t.block->barriers[u32(t[it.slots[0]])];
  if (t.generation < 0) {
    t.generation = barrier.generation;
    int threads = it.operands.size() > 1 ? u32(t[it.slots[1]]) : t.block->threads.size();
    if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1};
  }
  t.is_blocked = waits && t.generation == barrier.generation;
  if (!t.is_blocked) t.generation = -1;
}

inline Action bind_asynchronous(const Instruction& it) {
#define WHEN(PART, ...) \
  if (it.has(PART)) return [=, &it](Thread& t) { __VA_ARGS__; }
  auto mbarrier = [&it](Thread& t, int i) -> auto& {
    return mbarrier_at(t, t.address(it.operands[i]));
  };
  auto value = [&it](Thread& t, size_t i, u32 absent = 0) {
    return i < it.operands.size() ? u32(t[it.slots[i]]) : absent;
  };
  WHEN("bar.sync.", reach_barrier(it, t, true));
  WHEN("bar.arrive.", reach_barrier(it, t, false));
  WHEN("barrier.cluster.arrive.", t.block->cluster->barrier.arrived++, t.cluster_generation++);
  WHEN("barrier.cluster.wait.", Cluster& cluster = *t.block->cluster;
       size_t threads = cluster.blocks.size() * t.block->threads.size();
       t.is_blocked = cluster.barrier.arrived < t.cluster_generation * threads);
  WHEN("mapa.", t[it.slots[0]] = offset_of(value(t, 1)) | value(t, 2) << RANK_SHIFT);
  WHEN("mbarrier.init.", mbarrier(t, 0) = {u16(value(t, 1)), u16(value(t, 1)), 0, 0});
  WHEN("mbarrier.arrive.expect_tx.", mbarrier(t, 1).update(1, value(t, 2)));
  WHEN("mbarrier.arrive.", mbarrier(t, 1).update(value(t, 2, 1), 0));
  WHEN("mbarrier.try_wait.parity.", t[it.slots[0]] = 1;
       t.is_blocked = mbarrier(t, 1).phase == (value(t, 2) & 1));
  WHEN("cp.async.bulk.commit_group.", t.bulk.commit());
  WHEN("cp.async.bulk.wait_group.read.", auto& groups = t.bulk.committed;
       for (size_t i = 0; i + value(t, 0) < groups.size(); i++) groups[i].reading.verify());
  WHEN("cp.async.bulk.wait_group.", t.bulk.wait(value(t, 0)));
  if (it.has("async.bulk.") && (!it.has("cp.reduce.") || it.has(".add."))) {
    WHEN(".global.shared::cta.", store_bulk(it, t));
    WHEN(".global.mbarrier::", load_bulk(it, t));
  }
  WHEN("cp.async.commit_group.", t.copies.commit());
  WHEN("cp.async.wait_group.", t.copies.wait(value(t, 0)));
  WHEN("cp.async.cg.", u32 to = t.address(it.operands[0]), inside = value(t, 3, 16);
       const u8* from = inside ? global_at(t.address(it.operands[1]), 16) : nullptr;
       auto land = start_copy(shared_at(t, to, 16), from, inside);
       t.copies.open.effects.push_back([=, &t] { land(), shared_at(t, to, 16, true); }));
  WHEN("fence.proxy.async.", t.fences++);
  for (auto* part : {"fence.", "prefetch.", "createpolicy.", "setmaxnreg.", "griddepcontrol."})
    WHEN(part, );
  return {};
}
