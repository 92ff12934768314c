// The matrix products. Each function fills `out` [rows, kTile] with one tile of a layer's outputs, without bias.
//
// A row's result has the same bits however many rows there are, so that neither its neighbours in a batch nor a cached
// prefix can change an answer. For that, the kernels for few and for many rows sum the same spans in the same order.
#pragma once

#include "simd.h"

namespace awq {

constexpr int kLongestSpan = 128;  // a span is the largest part of a group that divides this

// Input rows in float32, each group padded with zeros as in the weight (dense: each row to whole vectors).
struct Staged {
  const float* x;          // for a packed weight, multiplied by kUndoPlace
  const float* span_sums;  // [rows, spans]
  int64_t rows, stride, groups, group_spans, span_words;
  int64_t spans() const { return groups * group_spans; }
};

AWQ_INLINE Vec add_span(Vec total, Vec dot, float inputs_sum, Vec zero, Vec scale) {
  return multiply_add(multiply_add(zero, splat(-inputs_sum), dot), scale, total);
}

// A code is read where it lies in its word, as code * 16^nibble, which saves a shift. The top one must be shifted.
AWQ_INLINE Vec code_in_place(Words words, int nibble) {
  return to_float(nibble == 7 ? words >> 28 : words & (15u << 4 * nibble));
}
constexpr float kUndoPlace[8] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1};

// Where column `column` of a tile starts, in an array whose panels have `depth` rows.
AWQ_INLINE int64_t panel_offset(int64_t tile, int column, int64_t depth) {
  return (tile * kTile + column / kPanel * kPanel) * depth + column % kPanel;
}

constexpr int kPrefetchRows = 16;

// R rows against V vectors of outputs, straight from the packed words.
template <int R, int V>
void packed_block(const Linear& layer, int64_t tile, int column, const Staged& in, int64_t row, float* out) {
  const int64_t depth = in.spans() * in.span_words;
  const uint32_t* words = layer.qweight + panel_offset(tile, column, depth);
  const float* x = in.x + row * in.stride;
  Vec total[R][V] = {};
  for (int64_t span = 0, at = 0; span < in.spans(); ++span) {
    Vec dot[R][V] = {};
    for (const int64_t end = at + in.span_words; at < end; ++at, words += kPanel, x += 8) {
      // Past the end of a panel, the next thing that this stream reads is the same panel of the next tile.
      const int64_t ahead = (kPrefetchRows + (at + kPrefetchRows < depth ? 0 : 3 * depth)) * kPanel;
      AWQ_UNROLL for (int c = 0; c < V * kLanes; c += kPanel) __builtin_prefetch(words + c * depth + ahead);
      AWQ_UNROLL for (int nibble = 0; nibble < 8; ++nibble) {
        AWQ_UNROLL for (int v = 0; v < V; ++v) {
          const Vec code = code_in_place(read<Words>(words + panel_offset(0, v * kLanes, depth)), nibble);
          AWQ_UNROLL for (int r = 0; r < R; ++r) dot[r][v] = multiply_add(code, splat(x[r * in.stride + nibble]), dot[r][v]);
        }
      }
    }
    AWQ_UNROLL for (int v = 0; v < V; ++v) {
      const int64_t index = panel_offset(tile, column + v * kLanes, in.groups) + span / in.group_spans * kPanel;
      __builtin_prefetch((layer.scales + (index + kTile * in.groups)).data);
      __builtin_prefetch(layer.zeros + index + kTile * in.groups);
      const Vec scale = load(layer.scales, index), zero = to_float(extend_bytes(layer.zeros + index));
      AWQ_UNROLL for (int r = 0; r < R; ++r)
        total[r][v] = add_span(total[r][v], dot[r][v], in.span_sums[(row + r) * in.spans() + span], zero, scale);
    }
  }
  for (int r = 0; r < R; ++r)
    for (int v = 0; v < V; ++v) write(out + (row + r) * kTile + column + v * kLanes, total[r][v]);
}

template <int R>
void packed_rows(const Linear& layer, int64_t tile, const Staged& in, int64_t row, float* out) {
  constexpr int V = std::min(kTile / kLanes, R <= 2 ? 4 : kRegisters / 8);
  for (int column = 0; column < kTile; column += V * kLanes) packed_block<R, V>(layer, tile, column, in, row, out);
}

inline void packed_few_rows(const Linear& layer, int64_t tile, const Staged& in, float* out) {
  constexpr decltype(&packed_rows<1>) kernels[] = {packed_rows<1>, packed_rows<2>, packed_rows<3>, packed_rows<4>};
  for (int64_t row = 0; row < in.rows; row += 4) kernels[std::min<int64_t>(in.rows - row, 4) - 1](layer, tile, in, row, out);
}

constexpr int kStripFloats = (kLongestSpan + 2) * kTile;  // a span's codes, after its zeros and scales

template <int R>
void multiply_strip(const Staged& in, int64_t row, int64_t span, const float* strip, float* out) {
  const int64_t depth = in.span_words * 8;
  for (int column = 0; column < kTile; column += kBand) {
    Vec dots[R][kGemmVectors] = {};
    gemm_block(in.x + row * in.stride + span * depth, in.stride, strip + 2 * kTile + column * depth, kBand, depth, dots);
    AWQ_UNROLL for (int r = 0; r < R; ++r) {
      const float inputs_sum = in.span_sums[(row + r) * in.spans() + span];
      AWQ_UNROLL for (int v = 0; v < kGemmVectors; ++v) {
        const int at = column + v * kLanes;
        float* total = out + (row + r) * kTile + at;
        write(total, add_span(read<Vec>(total), dots[r][v], inputs_sum, read<Vec>(strip + at), read<Vec>(strip + kTile + at)));
      }
    }
  }
}

// Many rows share the cost of unpacking: a strip of codes becomes float32 in the cache, and all rows pass over it.
inline void packed_many_rows(const Linear& layer, int64_t tile, const Staged& in, float* strip, float* out) {
  constexpr decltype(&multiply_strip<1>) kernels[] = {multiply_strip<1>, multiply_strip<2>, multiply_strip<3>,
                                                      multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};
  const int64_t count = in.span_words, depth = in.spans() * count;
  std::fill_n(out, in.rows * kTile, 0.f);
  for (int64_t span = 0; span < in.spans(); ++span) {
    for (int column = 0; column < kTile; column += kLanes) {
      const int64_t index = panel_offset(tile, column, in.groups) + span / in.group_spans * kPanel;
      write(strip + column, to_float(extend_bytes(layer.zeros + index)));
      write(strip + kTile + column, load(layer.scales, index));
      const uint32_t* words = layer.qweight + panel_offset(tile, column, depth) + span * count * kPanel;
      float* to = strip + 2 * kTile + column / kBand * kBand * count * 8 + column % kBand;
      for (int64_t word = 0; word < count; ++word, words += kPanel) {
        __builtin_prefetch(words + (count + (span + 1 < in.spans() ? 0 : 3 * depth)) * kPanel, 0, 2);
        AWQ_UNROLL for (int nibble = 0; nibble < 8; ++nibble, to += kBand) write(to, code_in_place(read<Words>(words), nibble));
      }
    }
    for (int64_t row = 0; row < in.rows; row += kGemmRows)
      kernels[std::min<int64_t>(in.rows - row, kGemmRows) - 1](in, row, span, strip, out);
  }
}

constexpr int kDenseStreams = kTile / kPanel, kDenseRows = kRegisters / 8, kPrefetchBytes = 1024;

// R rows against four rows of an unquantised weight. These lie a panel apart: separate streams load faster than one.
template <Type T, int R>
void dense_block(const Linear& layer, int64_t inputs, int64_t first, const float* x, int64_t stride, float* out) {
  Floats weights[kDenseStreams];
  for (int s = 0; s < kDenseStreams; ++s)
    weights[s] = Floats{layer.dense.data, T} + std::min(first + s * kPanel, layer.outputs - 1) * inputs;
  Vec total[R][kDenseStreams] = {};
  int64_t k = 0;
  for (; k + kLanes <= inputs; k += kLanes) {
    AWQ_UNROLL for (int s = 0; s < kDenseStreams; ++s) {
      __builtin_prefetch(static_cast<char*>(weights[s].data) + k * (T == Type::f32 ? 4 : 2) + kPrefetchBytes);
      const Vec weight = load<T>(weights[s].data, k);
      AWQ_UNROLL for (int r = 0; r < R; ++r) total[r][s] = multiply_add(weight, read<Vec>(x + r * stride + k), total[r][s]);
    }
  }
  AWQ_UNROLL for (int s = 0; s < kDenseStreams; ++s) {
    AWQ_UNROLL for (int r = 0; r < R; ++r) {
      if (k < inputs) total[r][s] = multiply_add(load(weights[s], k, inputs - k), read<Vec>(x + r * stride + k), total[r][s]);
      out[r * kTile + s * kPanel] = sum(total[r][s]);
    }
  }
}

template <Type T>
void dense_rows(const Linear& layer, int64_t inputs, int64_t tile, const Staged& in, float* out) {
  for (int column = 0; column < kPanel; ++column) {
    const int64_t first = tile * kTile + column;
    int64_t row = 0;
    for (; row + kDenseRows <= in.rows; row += kDenseRows)
      dense_block<T, kDenseRows>(layer, inputs, first, in.x + row * in.stride, in.stride, out + row * kTile + column);
    for (; row < in.rows; ++row)
      dense_block<T, 1>(layer, inputs, first, in.x + row * in.stride, in.stride, out + row * kTile + column);
  }
}

}  // namespace awq
