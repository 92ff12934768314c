// The output head behind its screen. A logit is computed exactly only if its bound leaves it a chance of the top k.
#include <atomic>
#include <cmath>
#include <mutex>
#include <queue>

#include "tiles.h"

namespace awq {
namespace {

constexpr int kVectors = 4;                           // of outputs, computed side by side
constexpr int kStreams = kVectors * kLanes / kPanel;  // the panels that they lie in, far apart
constexpr int kRowsAtOnce = kRegisters / 8;
constexpr int kSquareWords = 3 * kPanel;
constexpr int64_t kClaim = 32;  // panels of each stream that a thread takes at a time, so that a slow core holds no other up

// An input row times the columns' spreads, as `scale * codes`.
struct Input {
  float scale, norm, error;  // with its own 2-norm, and that of what the rounding left out
  float shared, shared_size;  // the row times the columns' means, and the sum of those terms' sizes
  uint32_t total;            // of the codes
};

Input round_input(const Screening& job, const float* x, int16_t* codes) {
  const float *means = job.columns, *spreads = job.columns + job.inputs;
  double squares = 0, left_out = 0, peak = 1e-30, shared = 0, shared_size = 0;
  for (int64_t i = 0; i < job.inputs; ++i) {
    const double value = double(x[i]) * spreads[i], term = double(x[i]) * means[i];
    squares += value * value, peak = std::max(peak, std::abs(value));
    shared += term, shared_size += std::abs(term);
  }
  if (!std::isfinite(squares)) return {0, NAN, NAN, 0, 0, 0};
  // By Cauchy and Schwarz the final sum of products fits int32, whatever the codes.
  const float scale = std::max(peak / 32000, std::sqrt(squares * job.inputs) * 63 / 1e9);
  uint32_t total = 0;
  for (int64_t i = 0; i < job.inputs; ++i) {
    const double value = double(x[i]) * spreads[i];
    const int16_t code = int16_t(std::lrint(value / scale));
    codes[i / 4 * 4 + i % 2 * 2 + i % 4 / 2] = code;  // one mask leaves a word's even bytes, and another its odd ones
    total += code;
    left_out += (value - double(scale) * code) * (value - double(scale) * code);
  }
  return {scale, float(std::sqrt(squares)), float(std::sqrt(left_out)), float(shared), float(shared_size), total};
}

template <int R>
void screen_block(const uint32_t* const* weights, const int16_t* x, int64_t stride, Words (*dots)[kVectors]) {
  Words sums[R][kVectors] = {};
  for (int64_t square = 0; square < stride / kScreenSide; ++square, x += kScreenSide) {
    AWQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      Words last{};
      const auto add_word = [&](Words word, int part) __attribute__((always_inline)) {
        AWQ_UNROLL for (int odd = 0; odd < 2; ++odd)
          AWQ_UNROLL for (int r = 0; r < R; ++r)
            sums[r][v] = add_pairs(sums[r][v], word >> 8 * odd & 0x003F003F, x + r * stride + 4 * part + 2 * odd);
      };
      AWQ_UNROLL for (int part = 0; part < 3; ++part) {
        const uint32_t* from = weights[v] + square * kSquareWords + part * kPanel;
        if (v * kLanes % kPanel == 0) prefetch_stream(from);
        const Words word = read<Words>(from);
        add_word(word, part);
        last |= word >> (6 - 2 * part) & 0x03030303u << 2 * part;
      }
      add_word(last, 3);
    }
  }
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = sums[r][v];
}

// The k tokens with the largest guesses that it has been offered. Places that no token has taken hold -1.
class Leaders {
 public:
  explicit Leaders(int64_t count) : heap_(std::greater<Entry>(), std::vector<Entry>(count, {-INFINITY, -1})) {}
  float least() const { return heap_.top().first; }
  void offer(float guess, int64_t token) {
    if (guess > least()) heap_.pop(), heap_.emplace(guess, token);
  }
  template <class Take>
  void drain(const Take& take) {
    for (; !heap_.empty(); heap_.pop()) take(heap_.top().first, heap_.top().second);
  }

 private:
  typedef std::pair<float, int64_t> Entry;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<Entry>> heap_;
};

AWQ_INLINE void bound_vector(const Screening& job, const Input& input, Words dots, int64_t row, int64_t first, Leaders& leaders) {
  const int64_t outputs = job.layer.outputs, count = std::min<int64_t>(kLanes, outputs - first);
  const auto bound = [&](int which) {
    __builtin_prefetch(job.bounds + which * outputs + first + kPanel);
    return load({const_cast<float*>(job.bounds)}, which * outputs + first, count);
  };
  const float summing = (job.inputs / 4 + 64) * 0x1p-23f;  // what float32 may lose in the exact logit and in this one
  const Vec bias = job.layer.bias ? load(job.layer.bias, first, count) : Vec{};
  const Vec guess = to_float(2 * dots - 63 * input.total) * (input.scale / 2) * bound(0) + input.shared + bias;
  const Vec doubt = bound(1) * input.norm + bound(2) * (input.error + summing * input.norm) +
                    summing * (input.shared_size + (bias < 0 ? -bias : bias));
  store({job.result}, row * outputs + first, count, guess + doubt);
  if (!any(guess > leaders.least())) return;
  for (int64_t lane = 0; lane < count; ++lane)
    if (!(job.lowered && job.lowered[row * outputs + first + lane])) leaders.offer(guess[lane], first + lane);
}

// Fills `job.result` with upper bounds, and returns each input row's likeliest tokens.
std::vector<Leaders> bound_logits(const Screening& job, const std::vector<Input>& inputs, const int16_t* codes) {
  const int64_t stride = round_up(job.inputs, kScreenSide), panels = round_up(job.layer.outputs, kPanel) / kPanel;
  const int64_t share = round_up(panels, kStreams) / kStreams;
  std::vector<Leaders> leaders(job.rows, Leaders(job.k));
  std::mutex merging;
  std::atomic<int64_t> unclaimed = 0;
  const auto claim = [&] { return unclaimed.fetch_add(kClaim); };
  parallel(share, kClaim, [&](int64_t, int64_t) {
    std::vector<Leaders> mine(job.rows, Leaders(job.k));
    for (int64_t step = claim(); step < share; step = (step + 1) % kClaim ? step + 1 : claim()) {
      const uint32_t* weights[kVectors];
      int64_t firsts[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        const int64_t panel = step + v * kLanes / kPanel * share, column = v * kLanes % kPanel;
        weights[v] = job.codes + std::min(panel, panels - 1) * (stride / kScreenSide) * kSquareWords + column;
        firsts[v] = panel * kPanel + column;
      }
      for (int64_t row = 0; row < job.rows;) {
        Words dots[kRowsAtOnce][kVectors];
        const int count = row + kRowsAtOnce <= job.rows ? kRowsAtOnce : row + 2 <= job.rows ? 2 : 1;
        const auto block = count == 1 ? screen_block<1> : count == 2 ? screen_block<2> : screen_block<kRowsAtOnce>;
        block(weights, codes + row * stride, stride, dots);
        for (int r = 0; r < count; ++r, ++row)
          for (int v = 0; v < kVectors && firsts[v] < job.layer.outputs; ++v)
            bound_vector(job, inputs[row], dots[r][v], row, firsts[v], mine[row]);
      }
    }
    const std::lock_guard lock(merging);
    for (int64_t row = 0; row < job.rows; ++row)
      mine[row].drain([&](float guess, int64_t token) { leaders[row].offer(guess, token); });
  });
  return leaders;
}

// The logit that the full head gives, to the last bit.
float exact_logit(const Screening& job, int64_t token, const float* x) {
  Linear row;
  row.dense = job.layer.dense + token * job.inputs, row.outputs = 1;
  float sums[kTile];
  if (row.dense.type == Type::f16) dense_block<Type::f16, 1>(row, job.inputs, 0, x, 0, sums);
  else if (row.dense.type == Type::bf16) dense_block<Type::bf16, 1>(row, job.inputs, 0, x, 0, sums);
  else dense_block<Type::f32, 1>(row, job.inputs, 0, x, 0, sums);
  if (job.layer.bias) add(job.layer.bias + token, sums, 1);
  float rounded;
  narrow(sums, {&rounded, job.x.type}, 1);
  widen({&rounded, job.x.type}, sums, 1);
  return sums[0];
}

// The k-th best logit is at least the least of any k. The bar lies a little lower, because a logit just under the k-th
// may round to the same number, or come out equal after a division by the temperature.
float bar_for(const Screening& job, Leaders& leaders, const float* x) {
  float least = 65504.f;  // float16 rounds all above this to one infinity
  leaders.drain([&](float, int64_t token) {
    const float logit = token < 0 ? NAN : exact_logit(job, token, x);
    least = std::min(least, std::isnan(logit) ? -INFINITY : logit);
  });
  const float tie = job.x.type == Type::bf16 ? 0x1p-6f : job.x.type == Type::f16 ? 0x1p-9f : 0x1p-20f;
  return least - std::abs(least) * tie - 1e-6f;
}

// Replaces the upper bounds in [begin, end) by logits, or by -inf under the bar.
void settle(const Screening& job, const float* x, float bar, float* logits, int64_t begin, int64_t end) {
  std::vector<int64_t> passed;
  for (int64_t first = begin; first < end; first += kLanes) {
    const Vec bounds = load({logits}, first, end - first);
    store({logits}, first, end - first, splat(-INFINITY));
    if (!any(~(bounds < bar))) continue;
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, end - first); ++lane)
      if (!(bounds[lane] < bar)) passed.push_back(first + lane);
  }
  for (size_t i = 0; i < passed.size(); ++i) {
    const Floats next = job.layer.dense + passed[std::min(i + 1, passed.size() - 1)] * job.inputs;
    for (int64_t k = 0; k < job.inputs; k += 32) __builtin_prefetch((next + k).data);
    logits[passed[i]] = exact_logit(job, passed[i], x);
  }
}

}  // namespace

void screen(const Screening& job) {
  const int64_t outputs = job.layer.outputs, stride = round_up(job.inputs, kScreenSide);
  std::vector<float> x(job.rows * stride), bars(job.rows);
  std::vector<int16_t> codes(job.rows * stride);
  std::vector<Input> inputs;
  for (int64_t row = 0; row < job.rows; ++row) {
    widen(job.x + row * job.inputs, &x[row * stride], job.inputs);
    normalize(&x[row * stride], job.inputs, job.norm);
    inputs.push_back(round_input(job, &x[row * stride], &codes[row * stride]));
  }
  std::vector<Leaders> leaders = bound_logits(job, inputs, codes.data());
  parallel(job.rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) bars[row] = bar_for(job, leaders[row], &x[row * stride]);
  });
  parallel(outputs, 4096, [&](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < job.rows; ++row) settle(job, &x[row * stride], bars[row], job.result + row * outputs, begin, end);
  });
}

}  // namespace awq
