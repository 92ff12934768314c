// Conversions, norms and rotations of a single row.
#include <cmath>

#include "simd.h"

namespace awq {

void widen(Floats from, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store({to}, i, count - i, load(from, i, count - i));
}

void narrow(const float* from, Floats to, int64_t count) {
  const Floats source{const_cast<float*>(from)};
  for (int64_t i = 0; i < count; i += kLanes) store(to, i, count - i, load(source, i, count - i));
}

void add(Floats from, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store({to}, i, count - i, load({to}, i, count - i) + load(from, i, count - i));
}

void normalize(float* row, int64_t count, const Norm& norm) {
  if (!norm.weight) return;
  Vec squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = load({row}, i, count - i);
    squares += v * v;
  }
  const float factor = 1.f / std::sqrt(sum(squares) / count + norm.eps);
  for (int64_t i = 0; i < count; i += kLanes)
    store({row}, i, count - i, load({row}, i, count - i) * factor * (load(norm.weight, i, count - i) + norm.offset));
}

void rotate(float* head, const float* cos, const float* sin, int64_t count) {
  const int64_t half = count / 2;
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[half + i] + first * sin[half + i];
  }
}

}  // namespace awq
