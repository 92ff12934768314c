// Penalties and the choice of a token, for one row of logits. Only the tokens that survive the filters are ever sorted.
#include <cmath>
#include <queue>

#include "simd.h"

namespace awq {
namespace {

struct Candidate {
  int32_t id;
  float logit, weight;
  bool outranks(const Candidate& other) const { return logit > other.logit || (logit == other.logit && id < other.id); }
};

// Calls `body(first, logits)` for each vector of a row. Lanes past its end hold -inf.
template <class Body>
AWQ_INLINE void for_vectors(const float* logits, int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, read<Vec>(logits + first));
  Vec last = splat(-INFINITY);
  std::memcpy(&last, logits + first, (count - first) * sizeof(float));
  body(first, last);
}

// NaN if any is.
float peak_of(const float* logits, int64_t count) {
  Vec peaks = splat(-INFINITY);
  Ints is_nan{};
  for_vectors(logits, count, [&](int64_t, Vec v) { peaks = larger(v, peaks), is_nan |= v != v; });
  return any(is_nan) ? NAN : largest(peaks);
}

int64_t first_equal(const float* logits, int64_t count, float wanted) {
  int64_t first = 0;
  while (first + kLanes <= count && !any(read<Vec>(logits + first) == wanted)) first += kLanes;
  return std::find(logits + first, logits + count, wanted) - logits;
}

float kth_largest(const float* logits, int64_t count, int64_t k) {
  std::priority_queue<float, std::vector<float>, std::greater<float>> best({}, std::vector<float>(k, -INFINITY));
  for_vectors(logits, count, [&](int64_t, Vec v) {
    if (!any(v > best.top())) return;
    for (int lane = 0; lane < kLanes; ++lane)
      if (v[lane] > best.top()) best.pop(), best.push(v[lane]);
  });
  return best.top();
}

// Fills `found` with the tokens from `bar` up, in the order of their ids, and returns the sum of their weights.
double collect(const float* logits, int64_t count, float bar, float peak, float temperature, std::vector<Candidate>& found) {
  double total = 0;
  found.clear();
  bar = std::max(bar, -0x1.fffffep127f);
  for_vectors(logits, count, [&](int64_t first, Vec v) {
    if (!any(v >= bar)) return;
    const Vec weights = exponential((v - peak) / temperature);
    for (int lane = 0; lane < kLanes; ++lane)
      if (v[lane] >= bar) found.push_back({int32_t(first + lane), v[lane], weights[lane]}), total += weights[lane];
  });
  return total;
}

// Keeps the best candidates up to the first that brings their weight to `mass`.
void cut_to_nucleus(std::vector<Candidate>& candidates, double mass) {
  std::vector<Candidate> ranked = candidates;
  std::sort(ranked.begin(), ranked.end(), [](const Candidate& a, const Candidate& b) { return a.outranks(b); });
  size_t last = 0;
  for (double reached = ranked[0].weight; reached < mass && last + 1 < ranked.size();) reached += ranked[++last].weight;
  std::erase_if(candidates, [&](const Candidate& other) { return ranked[last].outranks(other); });
}

}  // namespace

void penalize(float* logits, int64_t vocab_size, const Penalties& row) {
  if (row.repetition == 1 && row.presence == 0 && row.frequency == 0) return;
  thread_local std::vector<int32_t> counts;  // 0 between calls; here 1 for a token that was seen, plus its uses in the answer
  counts.resize(std::max<size_t>(counts.size(), vocab_size));
  for (int64_t at = 0; at < row.seq_len; ++at) {
    int32_t& count = counts[row.token_ids[at]];
    count = std::max(count, 1) + (at >= row.prompt_len);
  }
  for (int64_t at = 0; at < row.seq_len; ++at) {
    int32_t& count = counts[row.token_ids[at]];
    float& logit = logits[row.token_ids[at]];
    if (count > 1) logit -= row.presence + row.frequency * (count - 1);
    if (count > 0) logit = logit < 0 ? logit * row.repetition : logit / row.repetition;
    count = 0;
  }
}

int64_t sample(const float* logits, int64_t vocab_size, const Sampling& row) {
  const float peak = peak_of(logits, vocab_size);
  if (!std::isfinite(peak)) return -1;
  if (!(row.temperature > 0)) return first_equal(logits, vocab_size, peak);

  thread_local std::vector<Candidate> candidates;
  const auto from = [&](float bar) { return collect(logits, vocab_size, bar, peak, row.temperature, candidates); };
  double total = 0;
  if (row.top_k > 0 && row.top_k < vocab_size) {
    total = from(kth_largest(logits, vocab_size, row.top_k));
  } else if (row.top_p < 1) {
    Vec sums{};
    for_vectors(logits, vocab_size, [&](int64_t, Vec v) { sums += exponential((v - peak) / row.temperature); });
    total = sum(sums);
    for (const float depth : {5.f, 8.f, 12.f, INFINITY})
      if (from(peak - depth * row.temperature) >= row.top_p * total) break;
  } else {
    from(row.min_p > 0 ? peak + (std::log(row.min_p) - 1) * row.temperature : -INFINITY);
  }
  if (row.top_p < 1) cut_to_nucleus(candidates, row.top_p * total);
  if (row.min_p > 0) std::erase_if(candidates, [&](const Candidate& other) { return other.weight < row.min_p && other.logit < peak; });

  double left = 0;
  for (const Candidate& candidate : candidates) left += candidate.weight;
  left *= (scramble(row.seed + (row.position + 1) * 0x9E3779B97F4A7C15) >> 40) * 0x1p-24;
  for (const Candidate& candidate : candidates)
    if ((left -= candidate.weight) < 0) return candidate.id;
  return candidates.back().id;
}

}  // namespace awq
