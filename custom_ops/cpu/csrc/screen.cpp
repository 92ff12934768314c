// The output head behind its screen. A logit is computed exactly only if its bound leaves it a chance of the top k.
#include <atomic>
#include <cmath>
#include <mutex>
#include <optional>
#include <queue>

#include "amx.h"
#include "dot_int16.h"
#include "matmul_float.h"
#include "neon.h"

namespace awq {
namespace {

constexpr int kVectors = 4;                           // of outputs, computed side by side
constexpr int kStreams = kVectors * kLanes / kPanel;  // the panels that they lie in, far apart
constexpr int kRowsAtOnce = kRegisters == 32 ? 8 : 3;
constexpr int kSquareWords = 3 * kPanel;
constexpr int64_t kClaim = 32;  // panels of each stream that a thread takes at a time, so that a slow core holds no other up

// An input row times the columns' spreads, as `scale * codes`.
struct Input {
  float scale, norm, error;  // with its own 2-norm, and that of what the rounding left out
  float shared, shared_size;  // the row times the columns' means, and the sum of those terms' sizes
  uint32_t total, own_products;  // of the codes; the latter is Winograd's x*y
};

// Where input `i` lies after a row's place in [squares, rows, kScreenSide]. One mask leaves a word's even bytes, and another
// its odd ones, so the middle two of each four change places.
int64_t place_of(int64_t i, int64_t rows) { return i / kScreenSide * rows * kScreenSide + i % kScreenSide / 4 * 4 + i % 2 * 2 + i % 4 / 2; }

Input round_input(const Screening& job, const float* x, int16_t* codes) {
  const float *means = job.columns, *spreads = job.columns + job.inputs;
  double squares = 0, left_out = 0, peak = 1e-30, shared = 0, shared_size = 0;
  for (int64_t i = 0; i < job.inputs; ++i) {
    const double value = double(x[i]) * spreads[i], term = double(x[i]) * means[i];
    squares += value * value, peak = std::max(peak, std::abs(value));
    shared += term, shared_size += std::abs(term);
  }
  if (!std::isfinite(squares)) return {0, NAN, NAN};
  // By Cauchy and Schwarz the final sum of products fits int32, whatever the codes.
  const float scale = std::max(peak / 32000, std::sqrt(squares * job.inputs) * 63 / 1e9);
  uint32_t total = 0, own_products = 0;
  for (int64_t i = 0; i < job.inputs; ++i) {
    const double value = double(x[i]) * spreads[i];
    const int16_t code = int16_t(std::lrint(value / scale));
    codes[place_of(i, job.rows)] = code;
    total += code;
    left_out += (value - double(scale) * code) * (value - double(scale) * code);
  }
  for (int64_t i = 0; i < job.inputs; i += 4) {
    const int16_t* four = codes + place_of(i, job.rows);
    own_products += uint32_t(four[0] * four[2]) + uint32_t(four[1] * four[3]);
  }
  return {scale, float(std::sqrt(squares)), float(std::sqrt(left_out)), float(shared), float(shared_size), total, own_products};
}

// Three of a square's four parts lie in the low six bits of its bytes. `last` gathers the fourth from their high two.
AWQ_INLINE Words part_of(const uint32_t* square, int part, Words& last) {
  const Words word = part < 3 ? read<Words>(square + part * kPanel) : last;
  last |= word >> (6 - 2 * part) & 0x03030303u << 2 * part;
  return word;
}

// Fills `dots` for R rows. `x` has the first one's codes, which are `stride` apart from square to square.
template <int R>
__attribute__((noinline)) void screen_block(const uint32_t* const* weights, const int16_t* x, int64_t stride, int64_t squares,
                                            const Input* inputs, Words (*dots)[kVectors]) {
  constexpr int V = R <= kRegisters / 16 ? 4 : 2, W = kHasWinograd && R >= 3 ? V / 2 : 0;
  for (int first = 0; first < kVectors; first += V) {
    Words sums[R][V] = {}, own[V] = {};
    for (int64_t square = 0; square < squares; ++square) {
      Words last[V] = {};
      AWQ_UNROLL for (int part = 0; part < 4; ++part) {
        Words even[V], odd[V];
        AWQ_UNROLL for (int v = 0; v < V; ++v) {
          const uint32_t* from = weights[first + v] + square * kSquareWords;
          if (part < 3 && v * kLanes % kPanel == 0) prefetch_stream(from + part * kPanel);
          const Words word = part_of(from, part, last[v]);
          even[v] = word & 0x003F003F, odd[v] = word >> 8 & 0x003F003F;
          if (v < W) own[v] = add_pairs(own[v], even[v], odd[v]);
        }
        add_four<W>(sums, even, odd, x + square * stride + 4 * part, kScreenSide);
      }
    }
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < V; ++v) {
        AWQ_KEEP_ORDER(sums[r][v]);
        dots[r][first + v] = sums[r][v] - (v < W ? own[v] + inputs[r].own_products : Words{});
      }
  }
}

#if defined(AWQ_AMX)
constexpr int kAmxSquares = kAmxDepth / kScreenSide, kScreenAmxRows = 3;  // from which on it pays
constexpr int kSpareRows = kAmxRows;                                      // that the last instruction reads in vain
#elif defined(AWQ_DOTPROD)
constexpr int kSpareRows = 0;
#endif

#if defined(AWQ_AMX) || defined(AWQ_DOTPROD)
// The codes as [steps, rows].
std::vector<Planes> split_codes(const Screening& job, const int16_t* codes) {
  constexpr int kDepth = sizeof(Words);
  std::vector<Planes> planes(round_up(job.inputs, kDepth) / kDepth * job.rows + kSpareRows);
  for (int64_t row = 0; row < job.rows; ++row)
    for (int64_t i = 0; i < job.inputs; ++i) {
      const int code = codes[row * kScreenSide + place_of(i, job.rows)];
      Planes& to = planes[i / kDepth * job.rows + row];
      reinterpret_cast<char*>(&to.low)[i % kDepth] = char(code), reinterpret_cast<char*>(&to.high)[i % kDepth] = char((code + 128) >> 8);
    }
  return planes;
}
#endif

#if defined(AWQ_DOTPROD)
AWQ_INLINE Words add_square(Words sums, const Words (&parts)[4], Words inputs) {
  sums = add_dots<0>(sums, parts[0], inputs);
  sums = add_dots<1>(sums, parts[1], inputs);
  sums = add_dots<2>(sums, parts[2], inputs);
  return add_dots<3>(sums, parts[3], inputs);
}

// Like `screen_block`. A plane has the inputs of one square.
template <int R>
__attribute__((noinline)) void screen_dots(const uint32_t* const* weights, const Planes* x, int64_t stride, int64_t squares, Words (*dots)[kVectors]) {
  constexpr int V = R <= 2 ? 4 : R <= 4 ? 2 : 1;
  for (int first = 0; first < kVectors; first += V) {
    Planes sums[R][V] = {};
    for (int64_t square = 0; square < squares; ++square) {
      AWQ_UNROLL for (int v = 0; v < V; ++v) {
        const uint32_t* from = weights[first] + square * kSquareWords + v * kLanes;
        Words last{}, parts[4];
        AWQ_UNROLL for (int part = 0; part < 4; ++part) {
          if (part < 3 && v == 0) prefetch_stream(from + part * kPanel);
          parts[part] = part_of(from, part, last) & 0x3F3F3F3F;
        }
        AWQ_UNROLL for (int r = 0; r < R; ++r) {
          sums[r][v].low = add_square(sums[r][v].low, parts, x[square * stride + r].low);
          sums[r][v].high = add_square(sums[r][v].high, parts, x[square * stride + r].high);
        }
      }
    }
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < V; ++v) dots[r][first + v] = sums[r][v].joined();
  }
}
#endif

#if defined(AWQ_AMX)
// Like `screen_block`. A step's weights are unpacked while the one before is multiplied.
void screen_planes(const uint32_t* const* weights, const Planes* x, int64_t stride, int64_t squares, int64_t rows, Words (*dots)[kVectors]) {
  Words bytes[2][2][kAmxDepth / 4];  // past the last square they may hold anything, since the inputs are zero
  Planes sums[kVectors][kAmxRows];
  for (int first = 0; first < kVectors; first += 2) {
    amx_zero<0>(), amx_zero<1>();
    for (int64_t step = 0; step * kAmxSquares < squares + kAmxSquares; ++step) {
      for (int64_t square = step * kAmxSquares; square < std::min(squares, (step + 1) * kAmxSquares); ++square)
        AWQ_UNROLL for (int v = 0; v < 2; ++v) {
          const uint32_t* from = weights[first + v] + square * kSquareWords;
          Words last{}, *to = bytes[step % 2][v] + square % kAmxSquares * 4;
          AWQ_UNROLL for (int part = 0; part < 4; ++part) {
            if (part < 3) prefetch_stream(from + part * kPanel);
            to[part] = part_of(from, part, last) & 0x3F3F3F3F;
          }
        }
      if (!step) continue;
      amx_load<2>(x + (step - 1) * stride), amx_load<4>(bytes[(step - 1) % 2][0]), amx_load<5>(bytes[(step - 1) % 2][1]);
      amx_add_products<0, 2, 4>(), amx_add_products<1, 2, 5>();
    }
    amx_store<0>(sums[first]), amx_store<1>(sums[first + 1]);
  }
  for (int64_t r = 0; r < rows; ++r)
    AWQ_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = sums[v][r].joined();
}
#endif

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

// For one vector of outputs from `first` on, and `rows` rows from `row` on.
void bound_vector(const Screening& job, const Input* inputs, const Words (*dots)[kVectors], int v, int64_t first, int64_t row, int64_t rows,
                  Leaders* leaders) {
  const int64_t outputs = job.layer.outputs, count = std::min<int64_t>(kLanes, outputs - first);
  const auto bound = [&](int which) {
    __builtin_prefetch(job.bounds + which * outputs + first + kPanel);
    return load({const_cast<float*>(job.bounds)}, which * outputs + first, count);
  };
  const float summing = (job.inputs / 4 + 64) * 0x1p-23f;  // what float32 may lose in the exact logit and in this one
  const Vec scales = bound(0), errors = bound(1), norms = bound(2), bias = job.layer.bias ? load(job.layer.bias, first, count) : Vec{};
  for (const int64_t end = row + rows; row < end; ++row, ++dots) {
    const Input& input = inputs[row];
    const Vec guess = to_float(2 * (*dots)[v] - 63 * input.total) * (input.scale / 2) * scales + input.shared + bias;
    const Vec doubt = errors * input.norm + norms * (input.error + summing * input.norm) +
                      summing * (input.shared_size + (bias < 0 ? -bias : bias));
    store({job.result}, row * outputs + first, count, guess + doubt);
    __builtin_prefetch(job.result + row * outputs + first + 2 * kPanel, 1);
    if (!any(guess > leaders[row].least())) continue;
    for (int64_t lane = 0; lane < count; ++lane)
      if (!(job.lowered && job.lowered[row * outputs + first + lane])) leaders[row].offer(guess[lane], first + lane);
  }
}

// Fills `job.result` with upper bounds, and returns each input row's likeliest tokens.
std::vector<Leaders> bound_logits(const Screening& job, const std::vector<Input>& inputs, const int16_t* codes) {
  const int64_t squares = round_up(job.inputs, kScreenSide) / kScreenSide, panels = round_up(job.layer.outputs, kPanel) / kPanel;
  const int64_t share = round_up(panels, kStreams) / kStreams;
  std::vector<Leaders> leaders(job.rows, Leaders(job.k));
  std::mutex merging;
  std::atomic<int64_t> unclaimed = 0;
  const auto claim = [&] { return unclaimed.fetch_add(kClaim); };
#if defined(AWQ_AMX)
  const std::vector<Planes> planes = job.rows >= kScreenAmxRows ? split_codes(job, codes) : std::vector<Planes>();
#elif defined(AWQ_DOTPROD)
  const std::vector<Planes> planes = split_codes(job, codes);
#endif
  parallel(share, kClaim, [&](int64_t, int64_t) {
#if defined(AWQ_AMX)
    std::optional<Amx> amx;
    if (!planes.empty()) amx.emplace(job.rows, kAmxDepth);
#endif
    std::vector<Leaders> mine(job.rows, Leaders(job.k));
    for (int64_t step = claim(); step < share; step = (step + 1) % kClaim ? step + 1 : claim()) {
      const uint32_t* weights[kVectors];
      int64_t firsts[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        const int64_t panel = step + v * kLanes / kPanel * share, column = v * kLanes % kPanel;
        weights[v] = job.codes + std::min(panel, panels - 1) * squares * kSquareWords + column;
        firsts[v] = panel * kPanel + column;
      }
      in_groups<kRowsAtOnce>(job.rows, [&]<int R>(int64_t row) {
        Words dots[R][kVectors];
#if defined(AWQ_AMX)
        if (amx) screen_planes(weights, &planes[row], job.rows, squares, R, dots);
        else
#endif
#if defined(AWQ_DOTPROD)
        screen_dots<R>(weights, &planes[row], job.rows, squares, dots);
#else
        screen_block<R>(weights, codes + row * kScreenSide, job.rows * kScreenSide, squares, &inputs[row], dots);
#endif
        for (int v = 0; v < kVectors && firsts[v] < job.layer.outputs; ++v) bound_vector(job, inputs.data(), dots, v, firsts[v], row, R, mine.data());
      });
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
    inputs.push_back(round_input(job, &x[row * stride], &codes[row * kScreenSide]));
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
