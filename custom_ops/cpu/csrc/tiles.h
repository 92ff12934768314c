// The matrix products. Each function fills `out` [rows, kTile] with one tile of a layer's outputs, without bias.
#pragma once

#include "simd.h"

namespace awq {

// Input rows in float32, each group padded with zeros as in the weight (dense: each row to whole vectors).
struct Staged {
  const float* x;
  const float* group_sums;  // [rows, groups]; for `packed_few_rows` only
  int64_t rows, stride, groups, group_words;
};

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

// R rows against V vectors of outputs, straight from the packed words. `in.x` is multiplied by kUndoPlace.
template <int R, int V>
void packed_block(const Linear& layer, int64_t tile, int column, const Staged& in, int64_t row, float* out) {
  const int64_t depth = in.groups * in.group_words;
  const uint32_t* words = layer.words + panel_offset(tile, column, depth);
  const float* x = in.x + row * in.stride;
  Vec total[R][V] = {};
  for (int64_t group = 0, at = 0; group < in.groups; ++group) {
    Vec dot[R][V] = {};
    for (const int64_t end = at + in.group_words; at < end; ++at, words += kPanel, x += 8) {
      // Past the end of a panel, the next thing that this stream reads is the same panel of the next tile.
      const int64_t ahead = (kPrefetchRows + (at + kPrefetchRows < depth ? 0 : 3 * depth)) * kPanel;
      AWQ_UNROLL for (int c = 0; c < V * kLanes; c += kPanel) __builtin_prefetch(words + c * depth + ahead);
      AWQ_UNROLL for (int nibble = 0; nibble < 8; ++nibble) {
        AWQ_UNROLL for (int v = 0; v < V; ++v) {
          const Vec code = code_in_place(read<Words>(words + panel_offset(0, v * kLanes, depth)), nibble);
          AWQ_UNROLL for (int r = 0; r < R; ++r) dot[r][v] += code * x[r * in.stride + nibble];
        }
      }
    }
    AWQ_UNROLL for (int v = 0; v < V; ++v) {
      const int64_t index = panel_offset(tile, column + v * kLanes, in.groups) + group * kPanel;
      __builtin_prefetch((layer.scales + (index + kTile * in.groups)).data);
      __builtin_prefetch(layer.zeros + index + kTile * in.groups);
      const Vec scale = load(layer.scales, index), zero = to_float(extend_bytes(layer.zeros + index));
      AWQ_UNROLL for (int r = 0; r < R; ++r)
        total[r][v] += (dot[r][v] - zero * in.group_sums[(row + r) * in.groups + group]) * scale;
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

constexpr int kStripWords = 32, kStripFloats = kStripWords * 8 * kTile;
constexpr int kGemmRows = 6, kGemmVectors = kRegisters / 8;

template <int R>
void multiply_strip(const float* x, int64_t stride, const float* strip, int64_t depth, float* out) {
  for (int column = 0; column < kTile; column += kGemmVectors * kLanes) {
    const float* weights = strip + column * depth;
    Vec total[R][kGemmVectors];
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < kGemmVectors; ++v) total[r][v] = read<Vec>(out + r * kTile + column + v * kLanes);
    for (int64_t k = 0; k < depth; ++k, weights += kGemmVectors * kLanes) {
      AWQ_UNROLL for (int r = 0; r < R; ++r)
        AWQ_UNROLL for (int v = 0; v < kGemmVectors; ++v) total[r][v] += read<Vec>(weights + v * kLanes) * x[r * stride + k];
    }
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < kGemmVectors; ++v) write(out + r * kTile + column + v * kLanes, total[r][v]);
  }
}

// Many rows share the cost of unpacking: a strip of weights becomes float32 in the cache, and all rows pass over it.
inline void packed_many_rows(const Linear& layer, int64_t tile, const Staged& in, float* strip, float* out) {
  constexpr decltype(&multiply_strip<1>) kernels[] = {multiply_strip<1>, multiply_strip<2>, multiply_strip<3>,
                                                      multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};
  constexpr int kBand = kGemmVectors * kLanes;
  const int64_t depth = in.groups * in.group_words;
  std::fill_n(out, in.rows * kTile, 0.f);
  for (int64_t first = 0; first < depth; first += kStripWords) {
    const int64_t count = std::min<int64_t>(kStripWords, depth - first);
    for (int column = 0; column < kTile; column += kLanes) {
      const uint32_t* words = layer.words + panel_offset(tile, column, depth);
      float* to = strip + column / kBand * kBand * count * 8 + column % kBand;
      for (int64_t at = first, group = first / in.group_words; at < first + count; ++group) {
        const int64_t index = panel_offset(tile, column, in.groups) + group * kPanel;
        const Vec scale = load(layer.scales, index), shift = -scale * to_float(extend_bytes(layer.zeros + index));
        for (const int64_t end = std::min(first + count, (group + 1) * in.group_words); at < end; ++at) {
          const Words packed = read<Words>(words + at * kPanel);
          __builtin_prefetch(words + (at + kStripWords + (at + kStripWords < depth ? 0 : 3 * depth)) * kPanel, 0, 2);
          AWQ_UNROLL for (int nibble = 0; nibble < 8; ++nibble, to += kBand)
            write(to, to_float(packed >> 4 * nibble & 15) * scale + shift);
        }
      }
    }
    for (int64_t row = 0; row < in.rows; row += kGemmRows)
      kernels[std::min<int64_t>(in.rows - row, kGemmRows) - 1](in.x + row * in.stride + first * 8, in.stride, strip,
                                                               count * 8, out + row * kTile);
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
      AWQ_UNROLL for (int r = 0; r < R; ++r) total[r][s] += weight * read<Vec>(x + r * stride + k);
    }
  }
  AWQ_UNROLL for (int s = 0; s < kDenseStreams; ++s) {
    AWQ_UNROLL for (int r = 0; r < R; ++r) {
      if (k < inputs) total[r][s] += load(weights[s], k, inputs - k) * read<Vec>(x + r * stride + k);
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
