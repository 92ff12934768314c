// The integer product on ARM, for 16-bit models. Weights are unpacked in registers, and their zeros taken off the sums.
#pragma once

#include "matmul_spans.h"
#include "neon.h"

#if defined(AWQ_DOTPROD)

namespace awq {

constexpr int kNeonRows = 4;  // that share the unpacking

struct Stepped {
  struct Span {
    float scale;
    uint32_t sum;
  };
  StepInputs* steps;  // [steps, rows]
  Span* summaries;    // [spans, rows]
  int64_t rows, groups, group_spans, span_blocks;
  int64_t spans() const { return groups * group_spans; }
  int64_t span_steps() const { return span_blocks * kBlockWords / kStepWords; }
};

// The low byte counts as signed, so the high one is rounded.
AWQ_INLINE Words low_then_high(int16x8_t inputs) { return (Words)vcombine_s8(vmovn_s16(inputs), vrshrn_n_s16(inputs, 8)); }

inline void round_to_steps(const float* x, const Stepped& to, int64_t row) {
  for (int64_t span = 0, step = 0; span < to.spans(); ++span) {
    const Grid grid(x, to.span_steps() * kStepInputs);
    Ints total{};
    for (const int64_t end = step + to.span_steps(); step < end; ++step) {
      int16x8_t words[kStepWords];
      AWQ_UNROLL for (int word = 0; word < kStepWords; ++word, x += 8) {
        words[word] = vcombine_s16(vmovn_s32(grid.round(x)), vmovn_s32(grid.round(x + kLanes)));
        total = vpadalq_s16(total, words[word]);
      }
      to.steps[step * to.rows + row] = {low_then_high(vuzp1q_s16(words[0], words[1])), low_then_high(vuzp2q_s16(words[0], words[1]))};
    }
    to.summaries[span * to.rows + row] = {grid.scale, uint32_t(vaddvq_s32(total))};
  }
}

// Adds one span of R rows. `T` is the type of the weight's scales.
template <Type T, int R>
void multiply_steps(const Stepped& in, int64_t row, const Columns& columns) {
  constexpr int V = R <= 2 ? 4 : 2;  // vectors, all in one panel
  const int64_t rows = in.rows, steps = in.span_steps();
  const Stepped::Span* summaries = in.summaries + columns.span * rows + row;
  const StepInputs* first_inputs = in.steps + columns.span * steps * rows + row;
  for (int first = 0; first < kTileVectors; first += V) {
    StepSums sums[R][V] = {};
    const uint32_t* words = columns.words_of(first);
    const StepInputs* inputs = first_inputs;
    for (int64_t step = 0; step < steps; ++step, words += kStepWords * kPanel, inputs += rows) {
      prefetch_stream(words);
      prefetch_stream(words + kPanel);
      AWQ_UNROLL for (int v = 0; v < V; ++v) {
        const StepCodes codes(read<Words>(words + v * kLanes), read<Words>(words + kPanel + v * kLanes));
        AWQ_UNROLL for (int r = 0; r < R; ++r) codes.add_to(sums[r][v], inputs[r]);
      }
    }
    const int64_t index = columns.groups[first] + columns.group * kPanel;
    const uint8_t* all_zeros = columns.layer.zeros;
    const void* all_scales = columns.layer.scales.data;
    float* out = columns.out[first] + row * kTile;
    AWQ_UNROLL for (int v = 0; v < V; ++v) {
      const Words zeros = extend_bytes(all_zeros + index + v * kLanes);
      const Vec scales = load<T>(all_scales, index + v * kLanes);
      AWQ_UNROLL for (int r = 0; r < R; ++r) {
        const Words dot = sums[r][v].joined() - zeros * summaries[r].sum;
        add_exact_span(out + r * kTile + v * kLanes, (Ints)dot, scales, summaries[r].scale);
      }
    }
  }
}

// Fills `out` [tiles, rows, kTile].
template <Type T>
void stepped_tiles(const Linear& layer, int64_t tile, int64_t tiles, const Stepped& in, float* out) {
  for_each_span(layer, tile, tiles, in, out, [&](const Columns& columns) {
    in_groups<kNeonRows>(in.rows, [&]<int R>(int64_t row) { multiply_steps<T, R>(in, row, columns); });
  });
}

}  // namespace awq

#endif
