// Arithmetic, loads and stores. Each `bind` gives what running an instruction does, or nothing.
using Action = std::function<void(Thread&)>;

template <class Function>
Action on_integers(const Instruction& it, Function function) {
  return [&it, function](Thread& t) {
    auto read = [&](int i) { return i64(extended(t[it.slots[i]], it.source)); };
    t[it.slots[0]] = function(read(1), read(2), t[it.slots[3]], t[it.slots[4]]);
  };
}
template <class Function>
Action on_floats(const Instruction& it, Function function) {
  return [&it, function](Thread& t) {
    auto read = [&](int i) { return as_float(t[it.slots[i]]); };
    t[it.slots[0]] = as_bits(function(read(1), read(2), read(3)));
  };
}
#define INTEGERS(NAME, VALUE) \
  if (name == NAME) return on_integers(it, [=](i64 a, i64 b, u64 c, u64 d) -> u64 { return VALUE; })
#define FLOATS(NAME, VALUE) \
  if (name == NAME) return on_floats(it, [=](float a, float b, float c) -> float { return VALUE; })

inline Action bind_floats(const Instruction& it, const string& name) {
  bool keeps_nan = it.has(".NaN.");
  FLOATS("add", a + b);
  FLOATS("sub", a - b);
  FLOATS("mul", a * b);
  FLOATS("div", a / b);
  FLOATS("fma", std::fma(a, b, c));
  FLOATS("neg", -a);
  FLOATS("abs", std::abs(a));
  FLOATS("min", std::fmin(a, b));
  FLOATS("max", keeps_nan && std::isunordered(a, b) ? NAN : std::fmax(a, b));
  FLOATS("rcp", 1 / a);
  FLOATS("ex2", std::exp2(a));
  FLOATS("lg2", std::log2(a));
  FLOATS("tanh", std::tanh(a));
  return {};
}

inline u64 permuted(u64 bytes, u32 selector) {
  u64 result = 0;
  for (int i = 0; i < 4; i++) {
    int8_t byte = bytes >> 8 * (selector >> 4 * i & 7);
    result |= u32(u8(selector >> 4 * i & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

inline Action bind_integers(const Instruction& it, const string& name) {
  int bits = it.type.bits, high = it.has(".hi.") ? bits : 0;
  char kind = it.type.kind;
  auto wide = [=](i64 a) { return kind == 's' ? __int128(a) : __int128(u64(a)); };
  auto field = [](u64 length) { return u8(length) < 64 ? (1ull << u8(length)) - 1 : ~0ull; };
  INTEGERS("add", a + b);
  INTEGERS("sub", a - b);
  INTEGERS("mul", wide(a) * wide(b) >> high);
  INTEGERS("mad", (wide(a) * wide(b) >> high) + c);
  INTEGERS("div", b ? wide(a) / wide(b) : -1);
  INTEGERS("rem", b ? wide(a) % wide(b) : -1);
  INTEGERS("min", std::min(wide(a), wide(b)));
  INTEGERS("max", std::max(wide(a), wide(b)));
  INTEGERS("neg", -a);
  INTEGERS("abs", std::abs(a));
  INTEGERS("and", a & b);
  INTEGERS("or", a | b);
  INTEGERS("xor", a ^ b);
  INTEGERS("not", ~a);
  INTEGERS("shl", u32(b) < 64 ? a << u32(b) : 0);
  INTEGERS("shr", wide(a) >> std::min(u32(b), 64u));
  INTEGERS("popc", __builtin_popcountll(a));
  INTEGERS("clz", a ? __builtin_clzll(a) - 64 + bits : bits);
  INTEGERS("bfe", extended(a >> u8(b), {kind, u8(c)}));
  INTEGERS("bfi", (b & ~(field(d) << u8(c))) | (a & field(d)) << u8(c));
  INTEGERS("prmt", permuted(b << 32 | a, c));
  INTEGERS("selp", c & 1 ? a : b);
  u64 window = it.has(".shared") ? SHARED_WINDOW : 0;
  INTEGERS("cvta", a ^ window);
  return {};
}

inline Action bind_comparison(const Instruction& it) {
  // A bit for each outcome that makes it true: less, equal, greater, unordered.
  static const std::map<string, int> outcomes{{"lt", 1}, {"eq", 2}, {"le", 3}, {"gt", 4},
                                              {"ne", 5}, {"ge", 6}, {"nu", 7}, {"na", 8}};
  if (it.operands.size() > 3) return {};
  int truths = outcomes.at(it.opcode.substr(5, 2)) | (it.opcode[7] == 'u') << 3;
  auto compare = [=](auto a, auto b) {
    return truths >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
  };
  char kind = it.type.kind;
  return on_integers(it, [=](i64 a, i64 b, u64, u64) {
    if (kind == 'f') return compare(as_float(a), as_float(b));
    return kind == 's' ? compare(a, b) : compare(u64(a), u64(b));
  });
}

inline Action bind_conversion(const Instruction& it, const string& name) {
  Type to = it.type, from = it.source;
  auto is_float = [](Type type) { return type.kind == 'f' || type.kind == 'h'; };
  if (!is_float(to) && !is_float(from)) INTEGERS("cvt", extended(a, to));
  if (!is_float(to) || to.bits < 16 || to.bits > 32) return {};
  if (!is_float(from) && to.bits == 32) INTEGERS("cvt", as_bits(a));
  if (!is_float(from) || from.bits == to.bits) return {};
  if (from.bits == 16) INTEGERS("cvt", as_bits(widened(a, from)));
  if (it.has("x2."))
    INTEGERS("cvt", u32(rounded(as_float(a), to)) << 16 | rounded(as_float(b), to));
  INTEGERS("cvt", rounded(as_float(a), to));
  return {};
}

inline Action bind_move(const Instruction& it) {
  return [&it](Thread& t) {
    auto &to = it.operands[0], &from = it.operands[1];
    int from_bits = it.type.bits / from.size(), to_bits = it.type.bits / to.size();
    u64 value = 0;
    for (size_t i = 0; i < from.size(); i++)
      value |= extended(t[from[i]], {'b', from_bits}) << i * from_bits;
    for (size_t i = 0; i < to.size(); i++) t[to[i]] = value >> i * to_bits;
  };
}

inline Action bind_access(const Instruction& it, bool is_store) {
  bool is_shared = it.has(".shared"), signals = it.has(".async.");
  if (it.has(".local")) return {};
  return [=, &it](Thread& t) {
    auto& values = it.operands[is_store];
    int size = it.type.bits / 8, bytes = size * values.size();
    u64 address = t.address(it.operands[!is_store]);
    u8* place = is_shared || address & SHARED_WINDOW ? shared_at(t, address, bytes, is_store)
                                                     : global_at(address, bytes);
    for (int slot : values) {
      is_store ? memcpy(place, &t[slot], size) : memcpy(&t[slot], place, size);
      if (!is_store) t[slot] = extended(t[slot], it.type);
      place += size;
    }
    if (signals) mbarrier_at(t, t.address(it.operands[2])).update(0, -bytes);
  };
}

inline Action bind_scalar(const Instruction& it, const string& name) {
  if (name == "mov") return bind_move(it);
  if (name == "ld" || name == "st") return bind_access(it, name == "st");
  if (name == "setp") return bind_comparison(it);
  if (name == "cvt") return bind_conversion(it, name);
  if (name == "bra") return [&it](Thread& t) { t.next = t[it.slots[0]]; };
  if (it.has("red.") && it.has(".global.add.") && it.type.kind != 'f' && it.type.bits == 32)
    return [&it](Thread& t) { *(u32*)global_at(t.address(it.operands[0]), 4) += t[it.slots[1]]; };
  if (name == "selp" || (it.type.kind != 'f' && it.type.kind != 'h'))
    return bind_integers(it, name);
  return it.type.bits == 32 ? bind_floats(it, name) : Action{};
}
