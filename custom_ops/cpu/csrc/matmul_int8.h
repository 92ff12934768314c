// The 4-bit product in bytes, for 16-bit models on x86. It takes half the instructions of the one in floats, or less.
//
// Each span of inputs is rounded to 16 bits under a scale of its own, and kept as two planes of signed bytes. A span's
// sum is exact in integers, so it equals that of matmul_int16.h. The "int8" mode has one plane, and a scale for each block of 32.
#pragma once

#include <type_traits>

#include "matmul_spans.h"

#if defined(__AVX2__)

namespace awq {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

constexpr int kIntegerSlab = 48;  // rows whose inputs, sums and results for one group stay in the first-level cache

template <int Planes>
struct Block {
  int32_t bytes[Planes][2 * kBlockWords];  // for each word: its four even inputs, then its four odd ones
  float scale;
};

template <int Planes>
struct Rounded {
  using Sum = std::conditional_t<Planes == 2, int32_t, float>;
  using Sums = std::conditional_t<Planes == 2, Ints, Vec>;
  Block<Planes>* blocks;  // [blocks, rows]
  Sum* span_sums;         // [spans, rows]
  int64_t rows, groups, group_spans, span_blocks;
  int64_t spans() const { return groups * group_spans; }
};

// Adds the products of four codes and four inputs to each lane. Without VNNI a lane holds two 16-bit sums, which the
// eight calls for one block cannot overflow: 8 * 2 * 15 * 128 is less than 32768.
AWQ_INLINE Ints add_products(Ints sums, Words codes, int32_t inputs) {
  const Raw spread = AWQ_X86(set1_epi32)(inputs);
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(spread));  // as in `add_pairs`
#elif defined(__AVXVNNI__)
  sums = (Ints)_mm256_dpbusd_avx_epi32((Raw)sums, (Raw)codes, spread);
#else
  sums = (Ints)AWQ_X86(add_epi16)((Raw)sums, AWQ_X86(maddubs_epi16)((Raw)codes, spread));
  AWQ_KEEP_ORDER(sums);
#endif
  return sums;
}

template <int Weight>
AWQ_INLINE Ints finish_sums(Ints sums) {
  return kHasVnni ? sums * Weight : (Ints)AWQ_X86(madd_epi16)((Raw)sums, AWQ_X86(set1_epi16)(Weight));
}

template <int Planes>
void round_row(const float* x, const Rounded<Planes>& to, int64_t row) {
  typedef typename Rounded<Planes>::Sum Totals __attribute__((vector_size(32)));
  constexpr int kInputs = 8 * kBlockWords;
  const __m256i even_then_odd = _mm256_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15,  //
                                                 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  for (int64_t span = 0, at = 0; span < to.spans(); ++span) {
    const Grid of_span(x, Planes == 2 ? to.span_blocks * kInputs : 0);
    Totals total{};
    for (const int64_t end = at + to.span_blocks; at < end; ++at, x += kInputs) {
      const Grid grid = Planes == 2 ? of_span : Grid(x, kInputs, 127);
      Block<Planes>& block = to.blocks[at * to.rows + row];
      block.scale = grid.scale;
      __m256i planes[2][kBlockWords];
      AWQ_UNROLL for (int word = 0; word < kBlockWords; ++word) {
        const __m256i whole = grid.round(x + 8 * word);
        if constexpr (Planes == 2) total += (Totals)whole;
        else total += _mm256_cvtepi32_ps(whole) * grid.scale;
        planes[1][word] = _mm256_srai_epi32(_mm256_add_epi32(whole, _mm256_set1_epi32(128)), 8);
        planes[0][word] = Planes == 1 ? whole : _mm256_sub_epi32(whole, _mm256_slli_epi32(planes[1][word], 8));
      }
      AWQ_UNROLL for (int plane = 0; plane < Planes; ++plane) {
        const __m256i* wide = planes[plane];
        const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(wide[0], wide[1]), _mm256_packs_epi32(wide[2], wide[3]));
        const __m256i ordered = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(block.bytes[plane]), _mm256_shuffle_epi8(ordered, even_then_odd));
      }
    }
    to.span_sums[span * to.rows + row] =
        ((total[0] + total[1]) + (total[2] + total[3])) + ((total[4] + total[5]) + (total[6] + total[7]));
  }
}

template <int Planes, int R, int V>
AWQ_INLINE void add_block(const Words (&codes)[2 * kBlockWords][V], const Block<Planes>* blocks, typename Rounded<Planes>::Sums (*sums)[V]) {
  Ints dots[R][Planes][V] = {};
  AWQ_UNROLL for (int part = 0; part < 2 * kBlockWords; ++part)
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int plane = 0; plane < Planes; ++plane)
        AWQ_UNROLL for (int v = 0; v < V; ++v) dots[r][plane][v] = add_products(dots[r][plane][v], codes[part][v], blocks[r].bytes[plane][part]);
  AWQ_UNROLL for (int r = 0; r < R; ++r) {
    AWQ_UNROLL for (int v = 0; v < V; ++v) {
      Ints dot = finish_sums<1>(dots[r][0][v]);
      if constexpr (Planes == 2) dot += finish_sums<256>(dots[r][1][v]);
      if constexpr (Planes == 2) sums[r][v] += dot;
      else sums[r][v] += __builtin_convertvector(dot, Vec) * blocks[r].scale;
    }
  }
}

// Four panels, `apart` from each other. Each block of weights is read and unpacked once, and all rows pass over it.
// `Rows` is their number, or 0 for any. `out` has each panel's place in the first row.
template <int Planes, int Rows>
void integer_panels(const Linear& layer, int64_t first, int64_t apart, const Rounded<Planes>& in, float* const* out) {
  // Two vectors share each broadcast of the inputs, where their unpacked codes are used at once or fit in registers.
  constexpr int V = kRegisters == 32 || Rows == 1 || Rows == 2 ? 2 : 1;
  constexpr int kAtOnce = 4 / Planes;  // rows, for enough independent sums to hide the instructions' latency
  const int64_t rows = Rows ? Rows : in.rows, depth = in.spans() * in.span_blocks * kBlockWords;
  const auto start = [&](int column, int64_t length) { return (first + column / kPanel * apart) * length * kPanel + column % kPanel; };
  typename Rounded<Planes>::Sums sums[Rows ? Rows : kIntegerSlab][V];
  std::memset(sums, 0, rows * sizeof sums[0]);
  for (int64_t span = 0; span < in.spans(); ++span) {
    const int64_t group = in.group_spans == 1 ? span : span / in.group_spans;
    for (int column = 0; column < kTile; column += V * kLanes) {
      const uint32_t* panels[V];
      AWQ_UNROLL for (int v = 0; v < V; ++v) panels[v] = layer.qweight + start(column + v * kLanes, depth);
      for (int64_t block = span * in.span_blocks; block < (span + 1) * in.span_blocks; ++block) {
        const int64_t at = block * kBlockWords;
        const int64_t skipped = apart > 1 || at + kStreamAhead / (4 * kPanel) < depth ? 0 : 3 * depth * kPanel;  // to the next tile
        Words codes[2 * kBlockWords][V];
        AWQ_UNROLL for (int word = 0; word < kBlockWords; ++word) {
          AWQ_UNROLL for (int v = 0; v < V; ++v) {
            const uint32_t* words = panels[v] + (at + word) * kPanel;
            if (v * kLanes % kPanel == 0) prefetch_stream(words + skipped);
            codes[2 * word][v] = read<Words>(words) & 0x0F0F0F0F;
            codes[2 * word + 1][v] = read<Words>(words) >> 4 & 0x0F0F0F0F;
          }
        }
        const Block<Planes>* blocks = in.blocks + block * rows;
        int64_t row = 0;
        for (; row + kAtOnce <= rows; row += kAtOnce) add_block<Planes, kAtOnce>(codes, blocks + row, sums + row);
        for (; row < rows; ++row) add_block<Planes, 1>(codes, blocks + row, sums + row);
      }
      AWQ_UNROLL for (int v = 0; v < V; ++v) {
        const int own = column + v * kLanes;
        const int64_t index = start(own, in.groups) + group * kPanel, next = index + (apart > 1 ? kPanel : kTile) * in.groups;
        __builtin_prefetch((layer.scales + next).data);
        __builtin_prefetch(layer.zeros + next);
        const Vec scale = load(layer.scales, index);
        const Words zero = extend_bytes(layer.zeros + index);
        const auto* span_sums = in.span_sums + span * rows;
        const Block<Planes>* firsts = in.blocks + span * in.span_blocks * rows;
        float* total = out[own / kPanel] + own % kPanel;
        for (int64_t row = 0; row < rows; ++row, total += kTile) {
          if constexpr (Planes == 2) add_exact_span(total, Ints((Words)sums[row][v] - zero * uint32_t(span_sums[row])), scale, firsts[row].scale);
          else write(total, read<Vec>(total) + (sums[row][v] - to_float(zero) * span_sums[row]) * scale);
          sums[row][v] = typename Rounded<Planes>::Sums{};
        }
      }
    }
  }
}

// Fills `out` [tiles, rows, kTile]. The tiles' panels are read as four long streams.
template <int Planes, int Rows>
void integer_tiles(const Linear& layer, int64_t tile, int64_t tiles, const Rounded<Planes>& in, float* out) {
  constexpr int kPanels = kTile / kPanel;
  start_streams(layer, tile, tiles, in.spans() * in.span_blocks * kBlockWords, in.groups);
  std::fill_n(out, tiles * in.rows * kTile, 0.f);
  for (int64_t step = 0; step < tiles; ++step) {
    float* places[kPanels];
    for (int64_t stream = 0, panel = step; stream < kPanels; ++stream, panel += tiles)
      places[stream] = out + panel / kPanels * in.rows * kTile + panel % kPanels * kPanel;
    integer_panels<Planes, Rows>(layer, tile * kPanels + step, tiles, in, places);
  }
}

}  // namespace awq

#endif
