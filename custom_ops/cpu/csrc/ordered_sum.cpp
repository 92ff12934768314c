// Sums over one dimension. One thread takes all the terms of a sum, in an order that only their number decides.
#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kSummedTerms = 16384;  // that are worth a thread

void sum_row(const Summation& job, int64_t row) {
  Vec total{};
  for (int64_t i = 0; i < job.terms; i += kLanes) total += load(job.x, row * job.terms + i, job.terms - i);
  store(job.result, row, 1, splat(sum(total) / job.divisor));
}

void sum_columns(const Summation& job, int64_t matrix) {
  for (int64_t column = 0; column < job.inner; column += kLanes) {
    const int64_t left = job.inner - column;
    Vec total{};
    for (int64_t term = 0; term < job.terms; ++term) total += load(job.x, (matrix * job.terms + term) * job.inner + column, left);
    store(job.result, matrix * job.inner + column, left, total / job.divisor);
  }
}

}  // namespace

void sum_in_order(const Summation& job) {
  const auto each = job.is_last_dim ? sum_row : sum_columns;
  parallel(job.outer, kSummedTerms / (job.terms * job.inner + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) each(job, index);
  });
}

}  // namespace awq
