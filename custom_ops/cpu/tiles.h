// On the CPU a rule sees neither a weight format nor int8. Those are decoded into tiles in cache,
// and encoded from there. So there is one short loop for each format, and none for combinations.
#pragma once

namespace optext {
namespace {

constexpr int kTile = 1024, kTileGroups = kTile / kGroup;

// The result may lie outside any object, so it is worked out in integers.
OPTEXT_INLINE void* moved(const void* address, int64_t bytes) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

struct alignas(kCacheLine) Tile {
  OPTEXT_INLINE Group<float> get(uint64_t group) const { return read(values + group * kGroup); }
  OPTEXT_INLINE void set(uint64_t group, const Group<float>& x) {
    write(values + group * kGroup, x);
  }
  // The address of an array whose elements from `first` on are this tile's.
  OPTEXT_INLINE void* as_elements_from(int64_t first) { return moved(values, -4 * first); }

  float values[kTile];
};

// A tensor and its state, from one element on.
struct Position {
  OPTEXT_INLINE void* address(int role, int element_bytes) const {
    return moved(data[role], index * element_bytes);
  }
  OPTEXT_INLINE uint16_t* headers(int role) const {
    return static_cast<uint16_t*>(data[role + 1]) + uint64_t(index) / kGroup;
  }

  void* const* data;
  int64_t index;
};

// The elements that the tiles hold at one time. A loop that reads them fetches the next stretch.
struct Stretch {
  OPTEXT_INLINE Stretch(const Item& item, int64_t begin, int64_t end)
      : start{item.job().data, begin}, next{item.job().data, end}, size(end - begin) {
    if (end == item.job().size) next = {item.job_ahead().data, 0};
  }

  OPTEXT_INLINE uint64_t groups() const { return (size + kGroup - 1) / kGroup; }

  // Calls body(span, group), both counted from the stretch's start. Tiles hold whole groups.
  template <class Body>
  OPTEXT_INLINE void for_each_group(Body body) const {
    const uint64_t whole = size / kGroup;
    const int rest = size % kGroup;
    for (uint64_t group = 0; group < whole; ++group) body(Whole{int64_t(group * kGroup)}, group);
    if (rest > 0) body(Tail{int64_t(whole * kGroup), rest}, whole);
  }

  Position start, next;
  uint64_t size;
};

// The noise of each group in a stretch, which the weights and the moments share.
class StretchNoise {
 public:
  OPTEXT_INLINE void draw(uint64_t key, const Stretch& stretch) {
    const uint64_t first = stretch.start.index / kGroup, count = stretch.groups();
    for (uint64_t group = 0; group < count; ++group)
      hashes_[group] = Noise::hash_of(key, first + group);
  }
  OPTEXT_INLINE Noise operator[](uint64_t group) const { return Noise(hashes_[group]); }

 private:
  uint64_t hashes_[kTileGroups];
};

OPTEXT_INLINE bool is_stochastic(Weights format) {
  return format == Weights::kSplit24 || format == Weights::kStochastic;
}

// Calls action(format) with a constant, so that its loop is compiled for that format.
template <class Action>
OPTEXT_INLINE void with_weights(Weights format, Action action) {
  auto among = [&](auto... known)
                   OPTEXT_LAMBDA { ((format == known ? action(known) : void()), ...); };
  among(Weights::kFloat16, Weights::kBfloat16, Weights::kFloat16Master, Weights::kBfloat16Master,
        Weights::kSplit32, Weights::kSplit24, Weights::kStochastic);
}

[[gnu::noinline]] void decode_weights(const Stretch& stretch, Weights weights, Tile& tile) {
  with_weights(weights, [&](Weights format) OPTEXT_LAMBDA {
    const int bytes = master_bytes(format);
    const void* param = stretch.start.address(kParam, 2);
    const void* master = stretch.start.address(kMaster, bytes);
    const void* next_param = stretch.next.address(kParam, 2);
    const void* next_master = stretch.next.address(kMaster, bytes);
    stretch.for_each_group([&](auto at, uint64_t group) OPTEXT_LAMBDA {
      prefetch(next_param, at.index, 2);
      if (bytes > 0) prefetch(next_master, at.index, bytes);
      tile.set(group, load_weight(format, param, master, at));
    });
  });
}

[[gnu::noinline]] void encode_weights(const Stretch& stretch, Weights weights, const Tile& tile,
                                      const StretchNoise& noise) {
  with_weights(weights, [&](Weights format) OPTEXT_LAMBDA {
    void* param = stretch.start.address(kParam, 2);
    void* master = stretch.start.address(kMaster, master_bytes(format));
    stretch.for_each_group([&](auto at, uint64_t group) OPTEXT_LAMBDA {
      const Noise own = is_stochastic(format) ? noise[group] : Noise(0);
      store_weight(format, param, master, at, tile.get(group), own);
    });
  });
}

// The int8 grids of a stretch's groups. They are worked out for kWidth groups at once, and what
// that gives past the stretch's end is never used.
class alignas(kCacheLine) Grids {
 public:
  // grid_from(group) returns those of kWidth groups.
  template <class Function>
  OPTEXT_INLINE Grids(const Stretch& stretch, Function grid_from) {
    const uint64_t groups = stretch.groups();
    for (uint64_t first = 0; first < groups; first += kWidth) {
      const Grid<Ints> some = grid_from(first);
      write_lane(header_ + first, some.header);
      write_lane(limit_ + first, some.limit);
      write_lane(base_ + first, some.base);
      write_lane(shift_ + first, some.shift);
    }
  }

  OPTEXT_INLINE Grid<int32_t> operator[](uint64_t group) const {
    return {header_[group], base_[group], shift_[group], limit_[group]};
  }

 private:
  int32_t header_[kTileGroups], base_[kTileGroups], shift_[kTileGroups], limit_[kTileGroups];
};

// Reads a lane of headers, or as many as are left.
OPTEXT_INLINE Ints read_headers(const uint16_t* headers, uint64_t left) {
  if (left >= kWidth) return widen(reinterpret_cast<const int16_t*>(headers)) & 0xffff;
  Ints some{};
  for (uint64_t i = 0; i < left; ++i) some[i] = headers[i];
  return some;
}

template <bool kSecond>
[[gnu::noinline]] void decode_int8(const Stretch& stretch, int role, Tile& tile) {
  const uint16_t* headers = stretch.start.headers(role);
  const uint64_t groups = stretch.groups();
  const Grids grids(stretch, [&](uint64_t first) OPTEXT_LAMBDA {
    const Ints header = read_headers(headers + first, groups - first);
    return kSecond ? second_grid_in(header) : first_grid_in(header);
  });
  const void *data = stretch.start.address(role, 1), *next = stretch.next.address(role, 1);
  stretch.for_each_group([&](auto at, uint64_t group) OPTEXT_LAMBDA {
    prefetch(next, at.index, 1);
    tile.set(group, kSecond ? load_second_codes(data, at, grids[group])
                            : load_first_codes(data, at, grids[group]));
  });
}

// The grids that fit the values in a tile.
template <bool kSecond>
OPTEXT_INLINE Grids grids_for(const Stretch& stretch, const Tile& tile) {
  // A loop of its own: unrolled among the grids' arithmetic, it would run out of registers.
  Ints largest[kTileGroups], last[kTileGroups];
  const uint64_t groups = round_up(stretch.groups(), kWidth);
  for (uint64_t group = 0; group < groups; ++group) {
    auto values = tile.get(group);
    largest[group] = max_of_parts(patterns(Whole{}, values));
    if (kSecond) last[group] = max_of_parts(reversed_patterns(Whole{}, values));
  }
  return Grids(stretch, [&](uint64_t first) OPTEXT_LAMBDA {
    if (!kSecond) return first_grid_for(max_of_each(largest + first));
    return second_grid_for(max_of_each(largest + first), reversed(max_of_each(last + first)));
  });
}

template <bool kSecond, int kIndex>
[[gnu::noinline]] void encode_int8(const Stretch& stretch, const Tile& tile,
                                   const StretchNoise& noise) {
  constexpr int kRole = kFirstBuffer + 2 * kIndex;
  const Grids grids = grids_for<kSecond>(stretch, tile);
  void* data = stretch.start.address(kRole, 1);
  uint16_t* headers = stretch.start.headers(kRole);
  stretch.for_each_group([&](auto at, uint64_t group) OPTEXT_LAMBDA {
    const Noise own = noise[group].for_buffer(kIndex);
    kSecond ? store_second_codes(data, at, tile.get(group), grids[group], own)
            : store_first_codes(data, at, tile.get(group), grids[group], own);
    headers[group] = static_cast<uint16_t>(grids[group].header);
  });
}

}  // namespace
}  // namespace optext
