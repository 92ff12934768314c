// The output head behind an 8-bit screen. A logit is computed exactly only if its bounds leave it a chance of the top k.
#include <cmath>
#include <mutex>
#include <queue>

#include "tiles.h"

namespace awq {
namespace {

constexpr int kStreams = 4;  // rows of the screen, far apart, that are read side by side

#if defined(__AVX512F__)
constexpr int kStep = 32;
AWQ_INLINE Ints widen_codes(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
AWQ_INLINE Ints products(Ints codes, const int16_t* x) { return (Ints)_mm512_madd_epi16((__m512i)codes, read<__m512i>(x)); }
#elif defined(__AVX2__)
constexpr int kStep = 16;
AWQ_INLINE Ints widen_codes(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
AWQ_INLINE Ints products(Ints codes, const int16_t* x) { return (Ints)_mm256_madd_epi16((__m256i)codes, read<__m256i>(x)); }
#else
constexpr int kStep = kLanes;
AWQ_INLINE Ints widen_codes(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }
AWQ_INLINE Ints products(Ints codes, const int16_t* x) { return codes * Ints{x[0], x[1], x[2], x[3]}; }
#endif

// An input row as `scale * codes`, with its own 2-norm and that of what the rounding left out.
struct Input {
  float scale, norm, error;
};

Input round_input(const float* x, int64_t count, int16_t* codes) {
  double squares = 0, left_out = 0, peak = 1e-30;
  for (int64_t i = 0; i < count; ++i) squares += double(x[i]) * x[i], peak = std::max(peak, std::abs(double(x[i])));
  if (!std::isfinite(squares)) return {0, NAN, NAN};
  // By Cauchy and Schwarz no sum of products leaves int32, whatever the codes.
  const float scale = std::max(peak / 32000, std::sqrt(squares * count) * 127 / 1e9);
  for (int64_t i = 0; i < count; ++i) {
    codes[i] = int16_t(std::lrint(x[i] / scale));
    const double rest = x[i] - double(scale) * codes[i];
    left_out += rest * rest;
  }
  return {scale, float(std::sqrt(squares)), float(std::sqrt(left_out))};
}

template <int R>
void screen_block(const int8_t* const* weights, const int16_t* x, int64_t stride, float (*dots)[kStreams]) {
  Ints sums[R][kStreams] = {};
  for (int64_t line = 0; line < stride; line += kScreenLine) {
    AWQ_UNROLL for (int s = 0; s < kStreams; ++s) __builtin_prefetch(weights[s] + line + kPrefetchBytes);
    AWQ_UNROLL for (int k = 0; k < kScreenLine; k += kStep) {
      AWQ_UNROLL for (int s = 0; s < kStreams; ++s) {
        const Ints codes = widen_codes(weights[s] + line + k);
        AWQ_UNROLL for (int r = 0; r < R; ++r) {
          sums[r][s] += products(codes, x + r * stride + line + k);
          AWQ_KEEP_ORDER(sums[r][s]);
        }
      }
    }
  }
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int s = 0; s < kStreams; ++s) dots[r][s] = sum(__builtin_convertvector(sums[r][s], Vec));
}

// The k largest values that it has been offered.
class Leaders {
 public:
  explicit Leaders(int64_t count) : heap_(std::greater<float>(), std::vector<float>(count, -INFINITY)) {}
  float least() const { return heap_.top(); }
  void offer(float value) {
    if (value > heap_.top()) heap_.pop(), heap_.push(value);
  }
  void absorb(Leaders& other) {
    for (; !other.heap_.empty(); other.heap_.pop()) offer(other.heap_.top());
  }

 private:
  std::priority_queue<float, std::vector<float>, std::greater<float>> heap_;
};

// Fills `job.result` with upper bounds, and returns for each input row the k-th best lower bound.
std::vector<Leaders> bound_logits(const Screening& job, const std::vector<Input>& inputs, const int16_t* codes) {
  const int64_t outputs = job.layer.outputs, stride = round_up(job.inputs, kScreenLine);
  const int64_t share = round_up(outputs, kStreams) / kStreams;
  const float summing = (job.inputs / 4 + 64) * 0x1p-23f;  // what float32 may lose in the exact logit and in this one
  std::vector<Leaders> leaders(job.rows, Leaders(job.k));
  std::mutex merging;
  parallel(share, 64, [&](int64_t begin, int64_t end) {
    std::vector<Leaders> mine(job.rows, Leaders(job.k));
    for (int64_t first = begin; first < end; ++first) {
      const int8_t* weights[kStreams];
      for (int s = 0; s < kStreams; ++s) weights[s] = job.codes + std::min(first + s * share, outputs - 1) * stride;
      for (int64_t row = 0; row < job.rows;) {
        float dots[kDenseRows][kStreams];
        const int count = row + kDenseRows <= job.rows ? kDenseRows : 1;
        (count == 1 ? screen_block<1> : screen_block<kDenseRows>)(weights, codes + row * stride, stride, dots);
        for (int r = 0; r < count; ++r, ++row) {
          const Input& input = inputs[row];
          for (int64_t s = 0, token = first; s < kStreams && token < outputs; ++s, token += share) {
            const float scale = job.bounds[3 * token], error = job.bounds[3 * token + 1], norm = job.bounds[3 * token + 2];
            const float bias = job.layer.bias ? load(job.layer.bias, token, 1)[0] : 0;
            const float guess = dots[r][s] * scale * input.scale + bias;
            const float doubt = error * input.norm + norm * (input.error + summing * input.norm) + std::abs(bias) * 0x1p-22f;
            job.result[row * outputs + token] = guess + doubt;
            if (guess - doubt > mine[row].least() && !(job.lowered && job.lowered[row * outputs + token]))
              mine[row].offer(guess - doubt);
          }
        }
      }
    }
    const std::lock_guard lock(merging);
    for (int64_t row = 0; row < job.rows; ++row) leaders[row].absorb(mine[row]);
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

}  // namespace

void screen(const Screening& job) {
  const int64_t outputs = job.layer.outputs, stride = round_up(job.inputs, kScreenLine);
  std::vector<float> x(job.rows * stride);
  std::vector<int16_t> codes(job.rows * stride);
  std::vector<Input> inputs;
  for (int64_t row = 0; row < job.rows; ++row) {
    widen(job.x + row * job.inputs, &x[row * stride], job.inputs);
    normalize(&x[row * stride], job.inputs, job.norm);
    inputs.push_back(round_input(&x[row * stride], job.inputs, &codes[row * stride]));
  }
  const std::vector<Leaders> leaders = bound_logits(job, inputs, codes.data());

  // A logit just under the k-th may round to the same number, or come out equal after a division by the temperature.
  const float tie = job.x.type == Type::bf16 ? 0x1p-6f : job.x.type == Type::f16 ? 0x1p-9f : 0x1p-20f;
  parallel(outputs, 4096, [&](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < job.rows; ++row) {
      const float least = std::min(leaders[row].least(), 65504.f);  // float16 rounds all above this to one infinity
      const float bar = least - std::abs(least) * tie - 1e-6f;
      float* logits = job.result + row * outputs;
      for (int64_t token = begin; token < end; ++token)
        logits[token] = logits[token] < bar ? -INFINITY : exact_logit(job, token, &x[row * stride]);
    }
  });
}

}  // namespace awq
