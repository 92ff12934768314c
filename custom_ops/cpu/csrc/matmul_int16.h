// The integer product for several rows, which share the cost of unpacking the weights to 16 bits.
//
// Inputs are rounded to 16 bits as in matmul_int8.h, so that the inner loop is nothing but multiplications.
#pragma once

#include "dot_int16.h"
#include "matmul_int8.h"

#if defined(__AVX2__)

namespace awq {

struct Paired {
  struct alignas(64) Block {
    int16_t inputs[8 * kBlockWords];  // each eight in the order 0, 4, 1, 5, 2, 6, 3, 7
  };
  struct Span {
    float scale;
    uint32_t sum, own_products;  // the last is Winograd's x*y: each even pair times the next
  };
  Block* blocks;    // [blocks, rows]
  Span* summaries;  // [spans, rows]
  int64_t rows, groups, group_spans, span_blocks;
  int64_t spans() const { return groups * group_spans; }
};

inline void pair_row(const float* x, const Paired& to, int64_t row) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  const __m128i paired = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
  for (int64_t span = 0, block = 0; span < to.spans(); ++span) {
    const Grid grid(x, to.span_blocks * 8 * kBlockWords);
    Four sums{}, own{};
    for (const int64_t end = block + to.span_blocks; block < end; ++block) {
      AWQ_UNROLL for (int word = 0; word < kBlockWords; ++word, x += 8) {
        const __m256i whole = grid.round(x);
        const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
        const __m128i pairs = _mm_shuffle_epi8(narrow, paired);
        write(to.blocks[block * to.rows + row].inputs + 8 * word, pairs);
        sums += (Four)_mm_madd_epi16(pairs, _mm_set1_epi16(1));
        if (kHasWinograd) own += (Four)_mm_madd_epi16(pairs, _mm_shuffle_epi32(pairs, 0xB1));
      }
    }
    to.summaries[span * to.rows + row] = {grid.scale, sums[0] + sums[1] + sums[2] + sums[3], own[0] + own[2]};
  }
}

AWQ_INLINE Words pair_of(Words words, int pair) {
  return pair == 3 ? (Words)AWQ_X86(srli_epi16)((Raw)words, 12) : words >> 4 * pair & 0x000F000F;
}

constexpr int kPackedRows = kRegisters == 32 ? 10 : 4;

// For a few rows, the weights are unpacked in registers, and their zeros are taken off the sums.
template <int R>
void multiply_packed(const Paired& in, int64_t row, const Columns& columns) {
  constexpr int V = kRegisters == 32 && R <= (kHasWinograd ? 4 : 6) ? 4 : 2, W = kHasWinograd && R >= 3 ? V / 2 : 0;
  constexpr bool kIsCrowded = V == 4 && R > 4;  // the sums leave registers for only one pair of weights
  const Paired::Span* summaries = in.summaries + columns.span * in.rows + row;
  for (int first = 0; first < kTileVectors; first += V) {
    Words dots[R][V] = {}, own[V] = {};
    const uint32_t* words[V];
    AWQ_UNROLL for (int v = 0; v < V; ++v) words[v] = columns.words_of(first + v);
    const Paired::Block* block = in.blocks + columns.span * in.span_blocks * in.rows + row;
    for (int64_t at = 0; at < in.span_blocks * kBlockWords * kPanel; block += in.rows) {
      for (const int16_t* inputs = block->inputs; inputs < block->inputs + 8 * kBlockWords; inputs += 8, at += kPanel) {
        AWQ_UNROLL for (int pair = 0; kIsCrowded && pair < 4; ++pair) {
          asm("" ::: "memory");  // the words are read again, and not kept
          Words a[V];
          AWQ_UNROLL for (int v = 0; v < V; ++v) a[v] = pair_of(read<Words>(words[v] + at), pair);
          prefetch_stream(words[pair % V] + at);
          add_two(dots, a, inputs + 2 * pair, 8 * kBlockWords);
        }
        AWQ_UNROLL for (int pair = 0; !kIsCrowded && pair < 4; pair += 2) {
          Words a[V], b[V];
          AWQ_UNROLL for (int v = 0; v < V; ++v) {
            if (pair == v % 2 * 2 && v * kLanes % kPanel == 0) prefetch_stream(words[v] + at);
            a[v] = pair_of(read<Words>(words[v] + at), pair), b[v] = pair_of(read<Words>(words[v] + at), pair + 1);
            if (v < W) own[v] = add_pairs(own[v], a[v], b[v]);
          }
          add_four<W>(dots, a, b, inputs + 2 * pair, 8 * kBlockWords);
        }
      }
    }
    AWQ_UNROLL for (int v = 0; v < V; ++v) {
      const Words zeros = columns.zeros(first + v);
      const Vec scales = columns.scales(first + v);
      float* out = columns.out[first + v] + row * kTile;
      AWQ_UNROLL for (int r = 0; r < R; ++r) {
        AWQ_KEEP_ORDER(dots[r][v]);
        const Words surplus = zeros * summaries[r].sum + (v < W ? own[v] + summaries[r].own_products : Words{});
        add_exact_span(out + r * kTile, Ints(dots[r][v] - surplus), scales, summaries[r].scale);
      }
    }
  }
}

constexpr int kUnpackedWinograd = kHasWinograd ? 3 : 0, kUnpackedRows = kHasWinograd ? 4 : kGemmRows;

// For many, they are unpacked once into the cache, less their zeros.
struct Unpacked {
  Words pairs[kLongestSpan / 2][kTileVectors], starts[kTileVectors];  // the sums start from Winograd's -a*b
  Vec scales[kTileVectors];

  // `ahead` is the distance to the words that will be unpacked next.
  void unpack(const Columns& columns, int64_t count, int64_t ahead) {
    for (int v = 0; v < kTileVectors; ++v) {
      const uint32_t* words = columns.words_of(v);
      const Words zeros = columns.zeros(v) * 0x10001;
      Words own{};
      for (int64_t word = 0; word < count; ++word, words += kPanel) {
        __builtin_prefetch(words + ahead * kPanel, 0, 2);
        Words codes[4];
        AWQ_UNROLL for (int pair = 0; pair < 4; ++pair)
          pairs[4 * word + pair][v] = codes[pair] = (Words)AWQ_X86(sub_epi16)((Raw)pair_of(read<Words>(words), pair), (Raw)zeros);
        if (v < kUnpackedWinograd) own += add_pairs(add_pairs(Words{}, codes[0], codes[1]), codes[2], codes[3]);
      }
      starts[v] = -own, scales[v] = columns.scales(v);
    }
  }
};

template <int R>
void multiply_unpacked(const Paired& in, int64_t row, const Columns& columns, const Unpacked& strip) {
  constexpr int V = kGemmVectors, W = kUnpackedWinograd;
  const Paired::Span* summaries = in.summaries + columns.span * in.rows + row;
  for (int first = 0; first < kTileVectors; first += V) {
    Words dots[R][V];
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < V; ++v) dots[r][v] = v < W ? strip.starts[v] - summaries[r].own_products : Words{};
    const Paired::Block* block = in.blocks + columns.span * in.span_blocks * in.rows + row;
    for (const auto *pairs = strip.pairs, *end = pairs + in.span_blocks * 4 * kBlockWords; pairs < end; block += in.rows) {
      AWQ_UNROLL for (int r = 0; r < R; ++r) __builtin_prefetch(block + R + r);
      for (const int16_t* inputs = block->inputs; inputs < block->inputs + 8 * kBlockWords; inputs += W ? 4 : 2, pairs += W ? 2 : 1) {
        if constexpr (W > 0) add_four<W>(dots, pairs[0], pairs[1], inputs, 8 * kBlockWords);
        else add_two(dots, pairs[0] + first, inputs, 8 * kBlockWords);  // which leaves registers for more rows
      }
    }
    AWQ_UNROLL for (int v = 0; v < V; ++v) {
      const Vec scales = strip.scales[first + v];
      float* out = columns.out[first + v] + row * kTile;
      AWQ_UNROLL for (int r = 0; r < R; ++r) {
        AWQ_KEEP_ORDER(dots[r][v]);
        add_exact_span(out + r * kTile, (Ints)dots[r][v], scales, summaries[r].scale);
      }
    }
  }
}

// There is no `strip` for a few rows.
inline void paired_tiles(const Linear& layer, int64_t tile, int64_t tiles, const Paired& in, Unpacked* strip, float* out) {
  const int64_t count = in.span_blocks * kBlockWords, depth = in.spans() * count;
  for_each_span(layer, tile, tiles, in, out, [&](const Columns& columns) {
    if (!strip) return in_groups<kPackedRows>(in.rows, [&]<int R>(int64_t row) { multiply_packed<R>(in, row, columns); });
    strip->unpack(columns, count, count + (columns.span + 1 < in.spans() ? 0 : 3 * depth));
    in_groups<kUnpackedRows>(in.rows, [&]<int R>(int64_t row) { multiply_unpacked<R>(in, row, columns, *strip); });
  });
}

}  // namespace awq

#endif
