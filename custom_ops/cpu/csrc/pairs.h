// The integer product for several rows, which share the cost of unpacking the weights to 16 bits and taking off their zeros.
//
// Inputs are rounded to 16 bits as in integer.h, so that the inner loop is nothing but multiplications.
#pragma once

#include "integer.h"

#if defined(__AVX2__)

namespace awq {

constexpr int kSpanFloats = (kLongestSpan / 2 + 1) * kTile;

struct Paired {
  struct alignas(64) Block {
    int16_t inputs[8 * kBlockWords];  // each eight in the order 0, 4, 1, 5, 2, 6, 3, 7
  };
  Block* blocks;  // [blocks, rows]
  float* scales;  // [spans, rows]
  uint32_t* own_products;  // [spans, rows]: the sum of each even pair times the next, for `multiply_winograd`
  int64_t rows, groups, group_spans, span_blocks;
  int64_t spans() const { return groups * group_spans; }
};

inline void pair_row(const float* x, const Paired& to, int64_t row) {
  const __m128i paired = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
  for (int64_t span = 0, block = 0; span < to.spans(); ++span) {
    const Grid grid(x, to.span_blocks * 8 * kBlockWords);
    to.scales[span * to.rows + row] = grid.scale;
    __m128i own{};
    for (const int64_t end = block + to.span_blocks; block < end; ++block) {
      AWQ_UNROLL for (int word = 0; word < kBlockWords; ++word, x += 8) {
        const __m256i whole = grid.round(x);
        const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
        const __m128i pairs = _mm_shuffle_epi8(narrow, paired);
        write(to.blocks[block * to.rows + row].inputs + 8 * word, pairs);
        own = _mm_add_epi32(own, _mm_madd_epi16(pairs, _mm_shuffle_epi32(pairs, 0xB1)));
      }
    }
    to.own_products[span * to.rows + row] = uint32_t(_mm_extract_epi32(own, 0)) + uint32_t(_mm_extract_epi32(own, 2));
  }
}

// One span of one vector of outputs.
struct Column {
  const uint32_t* words;
  Words zeros;  // in both halves of each lane
  Vec scales;
  float* out;  // in the first row

  AWQ_INLINE Words codes(int64_t word, int pair) const {
    return (Words)AWQ_X86(sub_epi16)(Raw(read<Words>(words + word * kPanel) >> 4 * pair & 0x000F000F), (Raw)zeros);
  }
};

template <int R, int V>
AWQ_INLINE void add_dots(const Paired& in, int64_t span, int64_t row, const Column* columns, Words (&dots)[R][V]) {
  const float* inputs_scales = in.scales + span * in.rows + row;
  AWQ_UNROLL for (int v = 0; v < V; ++v) {
    const Vec scales = columns[v].scales;
    float* out = columns[v].out + row * kTile;
    AWQ_UNROLL for (int r = 0; r < R; ++r) {
      AWQ_KEEP_ORDER(dots[r][v]);
      add_exact_span(out + r * kTile, (Ints)dots[r][v], scales, inputs_scales[r]);
    }
  }
}

// `codes(word, pair, v, next)` gives the weights of `columns[v]`. `next` runs over the inputs of the next R rows.
template <int R, int V, class Codes>
AWQ_INLINE void multiply_pairs(const Paired& in, int64_t span, int64_t row, const Column* columns, const Codes& codes) {
  Words dots[R][V] = {};
  const Paired::Block* block = in.blocks + span * in.span_blocks * in.rows + row;
  for (int64_t word = 0, end = in.span_blocks * kBlockWords; word < end; block += in.rows) {
    for (const int16_t* x = block->inputs; x < block->inputs + 8 * kBlockWords; x += 8, ++word) {
      AWQ_UNROLL for (int pair = 0; pair < 4; ++pair) {
        Words weights[V];
        AWQ_UNROLL for (int v = 0; v < V; ++v) weights[v] = codes(word, pair, v, block + R + (word % 2 * 4 + pair) * R / 8);
        AWQ_UNROLL for (int r = 0; r < R; ++r)
          AWQ_UNROLL for (int v = 0; v < V; ++v) dots[r][v] = add_pairs(dots[r][v], weights[v], x + 8 * kBlockWords * r + 2 * pair);
      }
    }
  }
  add_dots(in, span, row, columns, dots);
}

constexpr int kPackedRows = kRegisters == 32 ? 12 : 4;

// For a few rows, the weights are unpacked in registers.
template <int R>
void multiply_packed(const Paired& in, int64_t span, int64_t row, const Column* all) {
  constexpr int V = kRegisters == 32 && R <= 4 ? 4 : 2;
  for (const Column* columns = all; columns < all + kTileVectors; columns += V) {
    multiply_pairs<R, V>(in, span, row, columns, [&](int64_t word, int pair, int v, const void*) __attribute__((always_inline)) {
      if (pair == v % 4 && v * kLanes % kPanel == 0) prefetch_stream(columns[v].words + word * kPanel);
      return columns[v].codes(word, pair);
    });
  }
}

// For many, they are unpacked once into a strip in the cache.
template <int R>
void multiply_unpacked(const Paired& in, int64_t span, int64_t row, const Column* columns, const float* strip) {
  for (int first = 0; first < kTileVectors; first += kGemmVectors) {
    multiply_pairs<R, kGemmVectors>(in, span, row, columns + first, [&](int64_t word, int pair, int v, const void* next) __attribute__((always_inline)) {
      if (v == 0) __builtin_prefetch(next);
      return read<Words>(strip + (4 * word + pair) * kTile + (first + v) * kLanes);
    });
  }
}

#if defined(__AVX512VNNI__)
// Winograd's inner product: a*x + b*y = (a + y) * (b + x) - a*b - x*y, where the last two are known for each column and
// each row. It trades half the multiplications for additions, for which AMD's cores have two more units and Intel's none.
inline bool prefers_additions() { return __builtin_cpu_is("amd"); }

// The strip is followed by its columns' own products.
inline void add_own_products(float* strip, int64_t pairs) {
  Raw sums[kTileVectors] = {};
  for (const float* end = strip + pairs * kTile; strip < end; strip += 2 * kTile)
    AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v)
      sums[v] = _mm512_add_epi32(sums[v], _mm512_madd_epi16(read<Raw>(strip + v * kLanes), read<Raw>(strip + kTile + v * kLanes)));
  AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v) write(strip + v * kLanes, -(Words)sums[v]);
}

template <int R>
void multiply_winograd(const Paired& in, int64_t span, int64_t row, const Column* columns, const float* strip) {
  const float* end = strip + in.span_blocks * 4 * kBlockWords * kTile;
  Words dots[R][kTileVectors];
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = read<Words>(end + v * kLanes) - in.own_products[span * in.rows + row + r];
  for (const Paired::Block* block = in.blocks + span * in.span_blocks * in.rows + row; strip < end; block += in.rows) {
    AWQ_UNROLL for (int r = 0; r < R; ++r) __builtin_prefetch(block + R + r);
    for (const int16_t* inputs = block->inputs; inputs < block->inputs + 8 * kBlockWords; inputs += 4, strip += 2 * kTile) {
      Words a[kTileVectors], b[kTileVectors];
      AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v) a[v] = read<Words>(strip + v * kLanes), b[v] = read<Words>(strip + kTile + v * kLanes);
      AWQ_UNROLL for (int r = 0; r < R; ++r) {
        const Raw x = _mm512_set1_epi32(read<int32_t>(inputs + 8 * kBlockWords * r));
        const Raw y = _mm512_set1_epi32(read<int32_t>(inputs + 8 * kBlockWords * r + 2));
        AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          Raw first, second;  // in one statement, so that the compiler keeps no more of these than two
          asm("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpdpwssd %1, %2, %0"
              : "+v"(dots[r][v]), "=&v"(first), "=&v"(second) : "v"(a[v]), "v"(b[v]), "v"(x), "v"(y));
        }
      }
    }
  }
  add_dots(in, span, row, columns, dots);
}
#endif

// Fills `out` [tiles, rows, kTile], like `integer_tiles`. `strip` has room for kSpanFloats, or is null for a few rows.
inline void paired_tiles(const Linear& layer, int64_t tile, int64_t tiles, const Paired& in, float* strip, float* out) {
  constexpr int kPanels = kTile / kPanel;
  const int64_t count = in.span_blocks * kBlockWords, depth = in.spans() * count;
  std::fill_n(out, tiles * in.rows * kTile, 0.f);
  for (int64_t step = 0; step < tiles; ++step) {
    for (int64_t span = 0; span < in.spans(); ++span) {
      const int64_t group = in.group_spans == 1 ? span : span / in.group_spans;
      Column columns[kTileVectors];
      AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t own = step + v * kLanes / kPanel * tiles, panel = tile * kPanels + own, lane = v * kLanes % kPanel;
        const int64_t index = (panel * in.groups + group) * kPanel + lane, next = index + (tiles > 1 ? kPanel : kTile) * in.groups;
        __builtin_prefetch((layer.scales + next).data);
        __builtin_prefetch(layer.zeros + next);
        const Words zeros = extend_bytes(layer.zeros + index);
        columns[v] = {layer.words + (panel * depth + span * count) * kPanel + lane, zeros | zeros << 16, load(layer.scales, index),
                      out + own / kPanels * in.rows * kTile + own % kPanels * kPanel + lane};
      }
      if (!strip) {
        in_groups<kPackedRows>(in.rows, [&]<int R>(int64_t row) { multiply_packed<R>(in, span, row, columns); });
        continue;
      }
      for (int v = 0; v < kTileVectors; ++v) {
        const Column column = columns[v];
        for (int64_t word = 0; word < count; ++word) {
          __builtin_prefetch(column.words + (word + count + (span + 1 < in.spans() ? 0 : 3 * depth)) * kPanel, 0, 2);
          AWQ_UNROLL for (int pair = 0; pair < 4; ++pair) write(strip + (4 * word + pair) * kTile + v * kLanes, column.codes(word, pair));
        }
      }
#if defined(__AVX512VNNI__)
      if (prefers_additions()) {
        add_own_products(strip, 4 * count);
        in_groups<4>(in.rows, [&]<int R>(int64_t row) { multiply_winograd<R>(in, span, row, columns, strip); });
        continue;
      }
#endif
      in_groups<kGemmRows>(in.rows, [&]<int R>(int64_t row) { multiply_unpacked<R>(in, span, row, columns, strip); });
    }
  }
}

}  // namespace awq

#endif
