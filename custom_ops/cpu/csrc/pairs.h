// The integer product for many rows, which share the cost of unpacking the weights to 16 bits and taking off their zeros.
//
// Inputs are rounded to 16 bits as in integer.h, so that the inner loop is nothing but multiplications.
#pragma once

#include "integer.h"

#if defined(__AVX2__)

namespace awq {

constexpr int kSpanFloats = kLongestSpan / 2 * kTile;

struct Paired {
  int16_t* inputs;  // [spans, rows, span]; each eight in the order 0, 4, 1, 5, 2, 6, 3, 7
  float* scales;    // [spans, rows]
  int64_t rows, groups, group_spans, span;
};

inline void pair_row(const float* x, const Paired& to, int64_t row) {
  const __m128i paired = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
  for (int64_t span = 0; span < to.groups * to.group_spans; ++span, x += to.span) {
    const Grid grid(x, to.span);
    to.scales[span * to.rows + row] = grid.scale;
    for (int64_t i = 0; i < to.span; i += 8) {
      const __m256i whole = grid.round(x + i);
      const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
      write(to.inputs + (span * to.rows + row) * to.span + i, _mm_shuffle_epi8(narrow, paired));
    }
  }
}

template <int R>
void multiply_pairs(const Paired& in, int64_t at, const float* strip, const float* scales, float* out) {
  constexpr int V = kGemmVectors;
  const int64_t span = in.span;
  for (int column = 0; column < kTile; column += V * kLanes) {
    const float* weights = strip + column;
    Words dots[R][V] = {};
    for (const int16_t *x = in.inputs + at * span, *end = x + span; x < end; x += 2, weights += kTile)
      AWQ_UNROLL for (int r = 0; r < R; ++r)
        AWQ_UNROLL for (int v = 0; v < V; ++v) dots[r][v] = add_pairs(dots[r][v], read<Words>(weights + v * kLanes), x + r * span);
    AWQ_UNROLL for (int r = 0; r < R; ++r) {
      AWQ_UNROLL for (int v = 0; v < V; ++v)
        add_exact_span(out + r * kTile + column + v * kLanes, (Ints)dots[r][v], read<Vec>(scales + column + v * kLanes), in.scales[at + r]);
    }
  }
}

// `strip` has room for kSpanFloats.
inline void paired_rows(const Linear& layer, int64_t tile, const Paired& in, float* strip, float* out) {
  constexpr decltype(&multiply_pairs<1>) kernels[] = {multiply_pairs<1>, multiply_pairs<2>, multiply_pairs<3>,
                                                      multiply_pairs<4>, multiply_pairs<5>, multiply_pairs<6>};
  const int64_t spans = in.groups * in.group_spans, count = in.span / 8, depth = spans * count;
  std::fill_n(out, in.rows * kTile, 0.f);
  for (int64_t span = 0; span < spans; ++span) {
    alignas(64) float scales[kTile];
    for (int column = 0; column < kTile; column += kLanes) {
      const int64_t index = panel_offset(tile, column, in.groups) + span / in.group_spans * kPanel;
      const uint32_t* words = layer.words + panel_offset(tile, column, depth) + span * count * kPanel;
      const Raw zeros = Raw(extend_bytes(layer.zeros + index) * 0x10001);
      write(scales + column, load(layer.scales, index));
      __builtin_prefetch((layer.scales + (index + 4 * kPanel)).data);
      __builtin_prefetch(layer.zeros + index + 4 * kPanel);
      for (int64_t word = 0; word < count; ++word, words += kPanel) {
        __builtin_prefetch(words + count * kPanel, 0, 2);
        AWQ_UNROLL for (int pair = 0; pair < 4; ++pair)
          write(strip + (4 * word + pair) * kTile + column, AWQ_X86(sub_epi16)(Raw(read<Words>(words) >> 4 * pair & 0x000F000F), zeros));
      }
    }
    for (int64_t row = 0; row < in.rows; row += kGemmRows)
      kernels[std::min<int64_t>(in.rows - row, kGemmRows) - 1](in, span * in.rows + row, strip, scales, out + row * kTile);
  }
}

}  // namespace awq

#endif
