// What the integer products share: how a span of inputs is rounded, and the order in which its exact sums are added.
// So they all give the same bits, on x86 and on ARM.
#pragma once

#include "matmul_float.h"

#if defined(__AVX2__) || defined(AWQ_DOTPROD)
#define AWQ_HAS_INTEGER_PRODUCT 1

namespace awq {

constexpr int kBlockWords = 4;

// How `count` inputs become integers up to `limit`. The scale carries NaN and infinity, which the integers cannot.
struct Grid {
  float scale, inverse;
  AWQ_INLINE Grid(const float* x, int64_t count, float limit = 127 * 256) {
    // As integers, sizes keep their order, and NaN is the largest.
#if defined(__AVX2__)
    __m256i peaks{};
    for (int64_t i = 0; i < count; i += 8) peaks = _mm256_max_epi32(peaks, read<__m256i>(x + i) & _mm256_set1_epi32(0x7FFFFFFF));
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(peaks), _mm256_extracti128_si256(peaks, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    const __m128i largest = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0xB1));
#else
    Words peaks{};
    for (int64_t i = 0; i < count; i += kLanes) peaks = vmaxq_u32(peaks, read<Words>(x + i) & 0x7FFFFFFF);
    const uint32_t largest = vmaxvq_u32(peaks);
#endif
    const float peak = std::max(read<float>(&largest), 1e-30f);
    scale = peak / limit + peak * 0.f, inverse = limit / peak;
  }
#if defined(__AVX2__)
  AWQ_INLINE __m256i round(const float* x) const { return _mm256_cvtps_epi32(read<__m256>(x) * inverse); }
#else
  AWQ_INLINE Ints round(const float* x) const { return vcvtnq_s32_f32(read<Vec>(x) * inverse); }
#endif
};

AWQ_INLINE void add_exact_span(float* total, Ints dot, Vec scale, float inputs_scale) {
  write(total, multiply_add(__builtin_convertvector(dot, Vec), scale * inputs_scale, read<Vec>(total)));
}

// Asks for the start of each stream all at once. From there on, the loops keep ahead by themselves.
inline void start_streams(const Linear& layer, int64_t tile, int64_t tiles, int64_t depth, int64_t groups) {
  constexpr int kPanels = kTile / kPanel;
  for (int64_t row = 0; row < 16; ++row)
    for (int64_t panel = tile * kPanels; panel < (tile + tiles) * kPanels; panel += tiles) {
      __builtin_prefetch(layer.qweight + (panel * depth + row) * kPanel, 0, 2);
      if (row >= groups || row % 2) continue;
      __builtin_prefetch((layer.scales + (panel * groups + row) * kPanel).data, 0, 2);
      __builtin_prefetch(layer.zeros + (panel * groups + row) * kPanel, 0, 2);
    }
}

// One span of a tile's worth of outputs, by vectors.
struct Columns {
  const Linear& layer;
  int64_t words[kTileVectors], groups[kTileVectors];  // where their panels start in the layer's arrays
  float* out[kTileVectors];                           // in the first row
  int64_t span, group, word, next_panel;

  AWQ_INLINE const uint32_t* words_of(int v) const { return layer.qweight + words[v] + word * kPanel; }
  AWQ_INLINE Words zeros(int v) const {
    __builtin_prefetch(layer.zeros + groups[v] + group * kPanel + next_panel);
    return extend_bytes(layer.zeros + groups[v] + group * kPanel);
  }
  AWQ_INLINE Vec scales(int v) const {
    __builtin_prefetch((layer.scales + (groups[v] + group * kPanel + next_panel)).data);
    return load(layer.scales, groups[v] + group * kPanel);
  }
};

// Clears `out` [tiles, rows, kTile], and calls `add` for each span of four panels. The panels are read as four long streams.
template <class Inputs, class Add>
AWQ_INLINE void for_each_span(const Linear& layer, int64_t tile, int64_t tiles, const Inputs& in, float* out, const Add& add) {
  constexpr int kPanels = kTile / kPanel;
  const int64_t count = in.span_blocks * kBlockWords, depth = in.spans() * count;
  start_streams(layer, tile, tiles, depth, in.groups);
  std::fill_n(out, tiles * in.rows * kTile, 0.f);
  Columns columns{layer};
  columns.next_panel = (tiles > 1 ? kPanel : kTile) * in.groups;
  for (int64_t step = 0; step < tiles; ++step) {
    AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int64_t own = step + v * kLanes / kPanel * tiles, panel = tile * kPanels + own, lane = v * kLanes % kPanel;
      columns.words[v] = panel * depth * kPanel + lane, columns.groups[v] = panel * in.groups * kPanel + lane;
      columns.out[v] = out + own / kPanels * in.rows * kTile + own % kPanels * kPanel + lane;
    }
    for (int64_t span = 0; span < in.spans(); ++span) {
      columns.span = span, columns.group = in.group_spans == 1 ? span : span / in.group_spans, columns.word = span * count;
      add(columns);
    }
  }
}

}  // namespace awq

#endif
