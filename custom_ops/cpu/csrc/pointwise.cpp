// Functions of each element. Each is called through a pointer, so that whole and partial vectors run the same instructions.
#include <cmath>

#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kPointwiseVectors = 8192 / kLanes;  // that are worth a thread

Vec silu_of(Vec x) { return activate(x, Activation::silu); }
Vec gelu_of(Vec x) { return activate(x, Activation::gelu); }
Vec gelu_tanh_of(Vec x) { return activate(x, Activation::gelu_tanh); }
Vec square_of(Vec x) { return x * x; }
Vec cube_of(Vec x) { return x * x * x; }

// Exactly zero at minus infinity, with which some routers mask experts.
Vec sigmoid_of(Vec x) {
  const Vec e = exponential(-larger(x, -x));
  return (x < 0.f ? e : splat(1.f)) / (1.f + e);
}

Vec rsqrt_of(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return 1.f / x;
}

// Near zero the formula would cancel, so there its series is used.
Vec tanh_of(Vec x) {
  const Vec square = x * x;
  const Vec series = polynomial(square, {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  return square < .09f ? x * series : 1.f - 2.f / (exponential(2.f * x) + 1.f);
}

// max(x, 0) + log(1 + e) for e = exp(-|x|). The logarithm is 2 atanh(e / (2 + e)), whose series falls ninefold a term.
Vec softplus_of(Vec x) {
  const Vec e = exponential(-larger(x, -x)), ratio = e / (2.f + e);
  const Vec series = polynomial(ratio * ratio, {1.f / 13, 1.f / 11, 1.f / 9, 1.f / 7, 1.f / 5, 1.f / 3, 1.f});
  return larger(x, Vec{}) + 2.f * ratio * series;
}

template <Vec (*function)(Vec)>
void apply_to_all(Floats x, Floats result, int64_t count) {
  Vec (*volatile opaque)(Vec) = function;
  parallel(round_up(count, kLanes) / kLanes, kPointwiseVectors, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * kLanes; at < end * kLanes; at += kLanes) store(result, at, count - at, opaque(load(x, at, count - at)));
  });
}

}  // namespace

Pointwise pointwise_named(std::string_view name) {
  if (name == "silu") return apply_to_all<silu_of>;
  if (name == "gelu") return apply_to_all<gelu_of>;
  if (name == "gelu_tanh") return apply_to_all<gelu_tanh_of>;
  if (name == "sigmoid") return apply_to_all<sigmoid_of>;
  if (name == "tanh") return apply_to_all<tanh_of>;
  if (name == "softplus") return apply_to_all<softplus_of>;
  if (name == "rsqrt") return apply_to_all<rsqrt_of>;
  if (name == "square") return apply_to_all<square_of>;
  if (name == "cube") return apply_to_all<cube_of>;
  return nullptr;
}

}  // namespace awq
