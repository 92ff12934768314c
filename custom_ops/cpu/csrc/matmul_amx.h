// The integer product for several rows on AMX. Its spans and their sums are those of matmul_int8.h.
#pragma once

#include <array>
#include <tuple>

#include "amx.h"
#include "matmul_int16.h"

#if defined(AWQ_AMX)

namespace awq {

struct Planar {
  Planes* planes;  // [spans, steps, stride]: each eight inputs in the order 0, 2, 4, 6, 1, 3, 5, 7
  float* scales;   // [spans, stride]
  int64_t rows, stride, groups, group_spans, span_blocks;
  int64_t spans() const { return groups * group_spans; }
  int64_t depth() const { return std::min<int64_t>(span_blocks * kGroupMultiple, kAmxDepth); }
  int64_t steps() const { return span_blocks * kGroupMultiple > kAmxDepth ? 2 : 1; }
};

inline void split_row(const float* x, const Planar& to, int64_t row) {
  // For each input, where its low byte lies among two vectors of 16-bit integers that were packed from four.
  static constexpr auto kPlaces = [] {
    std::array<uint8_t, kAmxDepth> places{};
    for (int at = 0; at < kAmxDepth; ++at) {
      const int i = at / 8 * 8 + at % 4 * 2 + at % 8 / 4;
      places[at] = 2 * (i / 32 * 32 + i % 16 / 4 * 8 + i % 32 / 16 * 4 + i % 4);
    }
    return places;
  }();
  const Raw lows = read<Raw>(kPlaces.data()), highs = _mm512_add_epi8(lows, _mm512_set1_epi8(1)), half = _mm512_set1_epi16(128);
  Planes* planes = to.planes + row;
  for (int64_t span = 0; span < to.spans(); ++span) {
    const Grid grid(x, to.span_blocks * kGroupMultiple);
    const auto round = [&](const float* from) {
      return _mm512_packs_epi32(_mm512_cvtps_epi32(read<Vec>(from) * grid.inverse), _mm512_cvtps_epi32(read<Vec>(from + kLanes) * grid.inverse));
    };
    to.scales[span * to.stride + row] = grid.scale;
    for (int64_t step = 0; step < to.steps(); ++step, x += to.depth(), planes += to.stride) {
      const Raw first = round(x), second = to.depth() == kAmxDepth ? round(x + 2 * kLanes) : Raw{};
      planes->low = (Words)_mm512_permutex2var_epi8(first, lows, second);
      planes->high = (Words)_mm512_permutex2var_epi8(_mm512_add_epi16(first, half), highs, _mm512_add_epi16(second, half));
    }
  }
}

// One span of a tile's weights as bytes, less their zeros.
struct ByteStrip {
  Words codes[kTileVectors][kLongestSpan / 4];
  Vec scales[kTileVectors];
  float* out[kTileVectors];
  int64_t span;

  AWQ_INLINE void unpack(const Columns& columns, int v, int64_t count, int64_t ahead) {
    const uint32_t* words = columns.words_of(v);
    const Raw zeros = (Raw)(columns.zeros(v) * 0x01010101);
    for (Words *to = codes[v], *end = to + 2 * count; to < end;) {
      AWQ_UNROLL for (int word = 0; word < kBlockWords; ++word, words += kPanel) {
        __builtin_prefetch(words + ahead * kPanel, 0, 2);
        *to++ = (Words)_mm512_sub_epi8((Raw)(read<Words>(words) & 0x0F0F0F0F), zeros);
        *to++ = (Words)_mm512_sub_epi8((Raw)(read<Words>(words) >> 4 & 0x0F0F0F0F), zeros);
      }
    }
    scales[v] = columns.scales(v), out[v] = columns.out[v], span = columns.span;
  }
};

// The sums of one vector of outputs, on their way from a register through memory into the totals.
struct Pending {
  Planes sums[kAmxRows];
  Vec scales;
  const float* inputs_scales;
  float* out;
  int64_t rows = 0;

  AWQ_INLINE void add_to_totals() const {
    const auto [of_weights, of_inputs, totals, count] = std::tuple(scales, inputs_scales, out, rows);  // which no store can change
    AWQ_UNROLL for (int r = 0; r < kAmxRows; ++r) {
      if (r == count) break;
      add_exact_span(totals + r * kTile, (Ints)sums[r].joined(), of_weights, of_inputs[r]);
    }
  }
};

// Fills `out` [tiles, rows, kTile]. Reading what was just stored would stall, so each stage is one turn behind the one before:
// a span is multiplied while the next is unpacked, and the two registers of sums take turns at being filled and stored.
template <int Steps>
void planar_tiles(const Linear& layer, int64_t tile, int64_t tiles, const Planar& in, float* out) {
  const Amx amx(in.rows, in.depth());
  const int64_t count = in.span_blocks * kBlockWords, depth = in.spans() * count;
  ByteStrip strips[2];
  Pending pending[2];
  int64_t unpacked = 0;
  const auto multiply = [&](const ByteStrip& strip, const auto& meanwhile) {
    const Planes* planes = in.planes + strip.span * Steps * in.stride;
    const float* scales = in.scales + strip.span * in.stride;
    const auto turn = [&]<int I>(int v, int64_t row) __attribute__((always_inline)) {
      amx_zero<kAmxSums + I>();
      amx_add_products<kAmxSums + I, kAmxInputs, kAmxWeights + I>();
      if constexpr (Steps == 2) amx_add_products<kAmxSums + I, kAmxInputs + 1, kAmxWeights + 2 + I>();
      amx_store<kAmxSums + 1 - I>(pending[1 - I].sums);
      if (!row) meanwhile(v + I);
      Pending& own = pending[I];
      own.add_to_totals();
      own.scales = strip.scales[v + I], own.inputs_scales = scales + row, own.out = strip.out[v + I] + row * kTile, own.rows = in.rows - row;
    };
    for (int v = 0; v < kTileVectors; v += 2) {
      amx_load<kAmxWeights>(strip.codes[v]), amx_load<kAmxWeights + 1>(strip.codes[v + 1]);
      if constexpr (Steps == 2) amx_load<kAmxWeights + 2>(strip.codes[v] + kAmxDepth / 4), amx_load<kAmxWeights + 3>(strip.codes[v + 1] + kAmxDepth / 4);
      for (int64_t row = 0; row < in.rows; row += kAmxRows) {
        amx_stream<kAmxInputs>(planes + row);
        if constexpr (Steps == 2) amx_stream<kAmxInputs + 1>(planes + in.stride + row);
        turn.template operator()<0>(v, row), turn.template operator()<1>(v, row);
      }
    }
  };
  for_each_span(layer, tile, tiles, in, out, [&](const Columns& columns) {
    const int64_t ahead = tiles > 1 ? kStreamAhead / sizeof(Words) : count + (columns.span + 1 < in.spans() ? 0 : 3 * depth);
    ByteStrip& next = strips[unpacked++ % 2];
    const auto unpack = [&](int v) __attribute__((always_inline)) { next.unpack(columns, v, count, ahead); };
    if (unpacked > 1) multiply(strips[unpacked % 2], unpack);
    else for (int v = 0; v < kTileVectors; ++v) unpack(v);
  });
  multiply(strips[(unpacked + 1) % 2], [](int) {});
  amx_store<kAmxSums + 1>(pending[1].sums);
  pending[0].add_to_totals(), pending[1].add_to_totals();
}

}  // namespace awq

#endif
