// How attention reads a span of the cache, and writes a rounded one. ops/rounded_cache.py defines the rounded blocks.
//
// A format hands out keys a channel at a time, with a position in each lane, and values a position at a time. Reading
// a key prefetches its value, and reading a value prefetches a key of the next span, so that memory is never idle.
#pragma once

#include <bit>

#include "simd.h"

namespace awq {

constexpr int64_t kSpan = 256;  // positions that share a softmax, and in a rounded cache a mean
constexpr int64_t kMostKeys = std::max(kBand, 32);  // that are read together

AWQ_INLINE float peak_of(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(v);
#else
  return largest(v);
#endif
}

// Where a span lies in either cache. Positions count from its start.
struct Span {
  int64_t start, low, high;  // the positions from `low` to `high` are those that a query may see
  int64_t offsets[kSpan];    // of each one's slot, in bytes. Up to a multiple of kMostKeys on both sides they can be read
};

// What is read, and what is prefetched meanwhile.
struct Reading {
  const char *cache, *next_cache;
  const int64_t *offsets, *next_offsets;
  int64_t dim;

  AWQ_INLINE const char* slot(int64_t at) const { return cache + offsets[at]; }
  // Unless it is inlined early, GCC finds that this has no effect and drops it.
  AWQ_INLINE void prefetch(int64_t at, int64_t byte) const { __builtin_prefetch(next_cache + next_offsets[at] + byte, 0, 2); }
};

template <Type T>
struct Unrounded {
  static constexpr int kSize = T == Type::f32 ? 4 : 2;
  static constexpr int kKeyVectors = 1;  // that are worth reading together

  static int64_t slot_bytes(int64_t dim) { return dim * kSize; }

  // Calls `use(d, v, keys)` in the order of the channels d, for the V vectors of positions from `first` on.
  template <int V, class Use>
  static AWQ_INLINE void each_channel(const Reading& from, int64_t first, const Use& use) {
    for (int v = 0; v < V; ++v, first += kLanes) {
      int64_t d = 0;
      for (; d + kLanes <= from.dim; d += kLanes) {
        Vec square[kLanes];
        AWQ_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<T>(from.slot(first + i), d);
        prefetch_part(from, first, d);
        transpose(square);
        AWQ_UNROLL for (int i = 0; i < kLanes; ++i) use(d + i, v, square[i]);
      }
      for (; d < from.dim; ++d) use(d, v, one_channel(from, first, d));
    }
  }

  // Calls `use(at, values)` for each position, with the V vectors of channels from `d` on. Only a lone one may be cut short.
  template <int V, class Use>
  static AWQ_INLINE void each_value(const Reading& from, int64_t low, int64_t high, int64_t d, const Use& use) {
    for (int64_t at = low; at < high; ++at) {
      Vec values[V];
      if (V * kLanes * kSize >= 64 || d * kSize % 64 == 0)
        AWQ_UNROLL for (int byte = 0; byte < V * kLanes * kSize; byte += 64) from.prefetch(at, d * kSize + byte);
      if (V == 1 && d + kLanes > from.dim) values[0] = load({const_cast<char*>(from.slot(at)), T}, d, from.dim - d);
      else AWQ_UNROLL for (int v = 0; v < V; ++v) values[v] = load<T>(from.slot(at), d + v * kLanes);
      use(at, values);
    }
  }

 private:
  // The squares that share a cache line each take some of the positions.
  static AWQ_INLINE void prefetch_part(const Reading& from, int64_t first, int64_t d) {
    constexpr int kSquares = 64 / (kLanes * kSize), kEach = std::max(kLanes / kSquares, 1);
    const int64_t part = d / kLanes % kSquares * kEach % kLanes;
    AWQ_UNROLL for (int i = 0; i < kEach; ++i) from.prefetch(first + part + i, d * kSize / 64 * 64);
  }

  __attribute__((noinline)) static Vec one_channel(Reading from, int64_t first, int64_t d) {
    alignas(64) char column[kLanes * kSize];
    for (int i = 0; i < kLanes; ++i) std::memcpy(column + i * kSize, from.slot(first + i) + d * kSize, kSize);
    return load<T>(column, 0);
  }
};

constexpr int kRoundedBlock = 16;  // slots
constexpr int kRun = 32;           // channels that are rotated together
constexpr int kLine = 4 * kRoundedBlock;  // a word of each slot
constexpr uint32_t kUpperHalf = 0xFFFF0000;

// The Hadamard rotation of each run of channels, which is its own inverse.
inline void hadamard(float* head, int64_t dim) {
  for (float* run = head; run < head + dim; run += kRun) {
    float stages[6][kRun];
    std::copy_n(run, kRun, stages[0]);
    AWQ_UNROLL for (int stage = 0; stage < 5; ++stage) {
#pragma omp simd
      for (int i = 0; i < kRun / 2; ++i) {
        stages[stage + 1][2 * i] = stages[stage][i] + stages[stage][i + kRun / 2];
        stages[stage + 1][2 * i + 1] = stages[stage][i] - stages[stage][i + kRun / 2];
      }
    }
    for (int i = 0; i < kRun; i += kLanes) write(run + i, read<Vec>(stages[5] + i) * 0.17677669529663687f);
  }
}

template <int Bits>
struct Rounded {
  static constexpr int kKeyVectors = kLanes == 8 ? 4 : 2;  // fewer sums would wait for themselves
  static constexpr uint32_t kTopCode = (1 << Bits) - 1;

  static int64_t code_bytes(int64_t dim) { return dim * Bits / 8; }
  static int64_t group_size(int64_t dim) { return Bits == 4 ? kRun : dim; }
  static int64_t slot_bytes(int64_t dim) { return code_bytes(dim) + (Bits == 4 ? dim / kRun : 1) * 4; }

  template <int V, class Use>
  static AWQ_INLINE void each_channel(const Reading& from, int64_t first, const Use& use) {
    constexpr int kWords = kRun * Bits / 32;  // of a run
    const char* lanes[V];
    AWQ_UNROLL for (int v = 0; v < V; ++v) lanes[v] = from.slot(block_of(first + v * kLanes)) + (first + v * kLanes) % kRoundedBlock * 4;
    for (int64_t d = 0; d < from.dim; d += kRun) {
      const int64_t codes_at = code_bytes(d) * kRoundedBlock, grid_at = grids_at(from.dim, d);
      Vec scales[V][4], offsets[V];
      AWQ_UNROLL for (int v = 0; v < V; ++v) {
        const Words grid = read<Words>(lanes[v] + grid_at);
        from.prefetch(block_of(first + v * kLanes), grid_at);
        offsets[v] = (Vec)(grid & kUpperHalf);
        // A code is masked but not shifted, so its scale is divided instead. The last byte would reach the sign.
        AWQ_UNROLL for (int byte = 0; byte < 4; ++byte) scales[v][byte] = (Vec)(grid << 16) * (byte < 3 ? 1.f / (1 << 8 * byte) : 1.f);
      }
      AWQ_UNROLL for (int nibble = 0; nibble < 8 / Bits; ++nibble) {
        for (int word = 0; word < kWords; ++word) {
          Words words[V];
          AWQ_UNROLL for (int v = 0; v < V; ++v) {
            words[v] = read<Words>(lanes[v] + codes_at + word * kLine) >> 4 * nibble;
            if (!nibble && (V * kLanes < kRoundedBlock || v * kLanes % kRoundedBlock == 0))
              from.prefetch(block_of(first + v * kLanes), codes_at + word * kLine);
          }
          AWQ_UNROLL for (int byte = 0; byte < 4; ++byte) {
            AWQ_UNROLL for (int v = 0; v < V; ++v) {
              const Words top = Bits == 4 && !nibble ? words[v] >> 24 & kTopCode : words[v] >> 24;
              const Words codes = byte < 3 ? words[v] & kTopCode << 8 * byte : top;
              use(d + nibble * kRun / 2 + 4 * word + byte, v, multiply_add(to_float(codes), scales[v][byte], offsets[v]));
            }
          }
        }
      }
    }
  }

  // V vectors must not straddle a run unless they are whole runs.
  template <int V, class Use>
  static AWQ_INLINE void each_value(const Reading& from, int64_t low, int64_t high, int64_t d, const Use& use) {
    constexpr int kWidth = V * kLanes, kGroups = Bits == 4 ? (kWidth + kRun - 1) / kRun : 1;
    const int64_t stride = code_bytes(from.dim), inside = kWidth % kRun ? d % kRun : 0;
    for (int64_t first = block_of(low); first < high; first += kRoundedBlock) {
      const char* block = from.slot(first);
      alignas(64) float scales[kGroups][kRoundedBlock], offsets[kGroups][kRoundedBlock];
      AWQ_UNROLL for (int group = 0; group < kGroups; ++group) {
        const int64_t grid_at = grids_at(from.dim, d + group * kRun);
        from.prefetch(first, grid_at);
        AWQ_UNROLL for (int i = 0; i < kRoundedBlock; i += kLanes) {
          const Words grid = read<Words>(block + grid_at + 4 * i);
          write(scales[group] + i, grid << 16);
          write(offsets[group] + i, grid & kUpperHalf);
        }
      }
      const char* next = from.next_cache + from.next_offsets[first] + code_bytes(d) * kRoundedBlock;
      for (int64_t i = std::max<int64_t>(low - first, 0); i < std::min<int64_t>(high - first, kRoundedBlock); ++i) {
        const auto* run = reinterpret_cast<const uint8_t*>(block + i * stride + code_bytes(d - inside));
        AWQ_UNROLL for (int byte = 0; byte < kWidth * Bits / 8; byte += 64) __builtin_prefetch(next + i * (kWidth * Bits / 8) + byte, 0, 2);
        Vec values[V];
        AWQ_UNROLL for (int v = 0; v < V; ++v) {
          const int group = Bits == 4 ? v * kLanes / kRun : 0;
          values[v] = multiply_add(value_codes(run, inside + v * kLanes), splat(scales[group][i]), splat(offsets[group][i]));
        }
        use(first + i, values);
      }
    }
  }

  // Rounds a head into `slot` of one head's `cache`.
  static void store(const float* head, int64_t dim, char* cache, int64_t slot, bool is_key) {
    const int64_t lane = slot % kRoundedBlock;
    char* block = cache + block_of(slot) * slot_bytes(dim);
    for (int64_t first = 0; first < dim; first += group_size(dim)) {
      const uint32_t grid = grid_of(head + first, group_size(dim));
      write(block + grids_at(dim, first) + 4 * lane, grid);
      for (int64_t d = first; d < first + group_size(dim); d += kRun) {
        uint8_t codes[kRun];
        round_run(head + d, grid, codes);
        for (int i = 0; i < kRun * Bits / 8; i += 4) {
          const uint32_t word = read<uint32_t>(codes + i) | (Bits == 4 ? read<uint32_t>(codes + kRun / 2 + i) << 4 : 0);
          const int64_t byte = code_bytes(d) + i;
          write(block + (is_key ? byte * kRoundedBlock + 4 * lane : lane * code_bytes(dim) + byte), word);
        }
      }
    }
  }

 private:
  static int64_t block_of(int64_t at) { return at & -kRoundedBlock; }
  static int64_t grids_at(int64_t dim, int64_t d) { return code_bytes(dim) * kRoundedBlock + (Bits == 4 ? d / kRun * kLine : 0); }

  // Of the channels from `d` on, counted from the start of `run`.
  static AWQ_INLINE Vec value_codes(const uint8_t* run, uint64_t d) {
    if constexpr (Bits == 8) return to_float(extend_bytes(run + d));
    const Words pairs = extend_bytes(run + d / kRun * (kRun / 2) + d % (kRun / 2));
    const bool is_high = d % kRun >= kRun / 2;
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((Raw)(pairs >> 4u * is_high), Vec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
#else
    return to_float(is_high ? pairs >> 4 : pairs & kTopCode);
#endif
  }

  static uint32_t nearest_bf16(float value) { return (std::bit_cast<uint32_t>(value) + 0x8000) & kUpperHalf; }

  static uint32_t grid_of(const float* group, int64_t count) {
    Vec highs = read<Vec>(group), negated_lows = -highs;
    for (int64_t i = kLanes; i < count; i += kLanes) {
      highs = larger(read<Vec>(group + i), highs);
      negated_lows = larger(-read<Vec>(group + i), negated_lows);
    }
    const uint32_t offset = nearest_bf16(-peak_of(negated_lows));
    return offset | nearest_bf16((peak_of(highs) - std::bit_cast<float>(offset)) / kTopCode) >> 16;
  }

  static void round_run(const float* run, uint32_t grid, uint8_t* codes) {
    const float scale = std::bit_cast<float>(grid << 16), offset = std::bit_cast<float>(grid & kUpperHalf);
    for (int i = 0; i < kRun; i += kLanes) {
      const Vec steps = larger((read<Vec>(run + i) - offset) / (scale ? scale : 1.f) + .5f, Vec{});
      write(codes + i, __builtin_convertvector(__builtin_convertvector(steps < float(kTopCode) ? steps : splat(kTopCode), Ints), Bytes));
    }
  }
};

}  // namespace awq
