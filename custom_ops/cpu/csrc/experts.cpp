// A mixture of experts: the router's choice, the chosen experts' layers, and the sum of their results.
#include <numeric>

#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kTasksPerThread = 4;  // at least, so that all threads end at about the same time
constexpr int64_t kRowsPerRead = 4;     // reading a weight takes as long as this many rows' arithmetic
constexpr int64_t kRoutedScores = 4096, kMixedTerms = 65536;  // that are worth a thread

// The pairs of a token and a choice, sorted by expert.
struct Grouping {
  std::vector<int64_t> starts, pairs, x_rows;

  explicit Grouping(const Experts& job) : starts(job.experts + 1), pairs(job.stacked.rows), x_rows(job.stacked.rows) {
    for (int64_t pair = 0; pair < job.stacked.rows; ++pair) ++starts[job.chosen[pair] + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int64_t> next = starts;
    for (int64_t pair = 0; pair < job.stacked.rows; ++pair) {
      const int64_t place = next[job.chosen[pair]]++;
      pairs[place] = pair, x_rows[place] = pair / job.pairs_per_row;
    }
  }

  int64_t rows(int64_t expert) const { return starts[expert + 1] - starts[expert]; }
  int64_t cost(int64_t expert) const { return std::max(rows(expert), kRowsPerRead); }
};

struct ExpertPart {
  int64_t expert, part, parts;
};

// The busiest experts come first. One with more than a task's share of the work is split by its outputs.
std::vector<ExpertPart> plan_parts(const Experts& job, const Grouping& groups) {
  std::vector<int64_t> used;
  int64_t total = 0;
  for (int64_t expert = 0; expert < job.experts; ++expert) {
    if (groups.rows(expert) == 0) continue;
    used.push_back(expert);
    total += groups.cost(expert);
  }
  std::sort(used.begin(), used.end(), [&](int64_t a, int64_t b) { return groups.rows(a) > groups.rows(b); });
  const int64_t wanted = kTasksPerThread * num_threads(), most = std::max<int64_t>(job.stacked.layers[0].outputs / (2 * kTile), 1);
  std::vector<ExpertPart> tasks;
  for (const int64_t expert : used) {
    const int64_t parts = std::min(round_up(groups.cost(expert) * wanted, total) / total, most);
    for (int64_t part = 0; part < parts; ++part) tasks.push_back({expert, part, parts});
  }
  return tasks;
}

void softmax(float* row, int64_t count) {
  const float peak = *std::max_element(row, row + count);
  std::fill(row + count, row + round_up(count, kLanes), -INFINITY);
  Vec total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weights = exponential(read<Vec>(row + i) - peak);
    write(row + i, weights);
    total += weights;
  }
  for (int64_t i = 0; i < count; i += kLanes) write(row + i, read<Vec>(row + i) / sum(total));
}

// Of equal scores the first is chosen. NaN counts as the largest, as in torch, so that it reaches the result.
void route_token(const Routing& job, int64_t token, float* scores, float* shares) {
  widen(job.scores + token * job.experts, scores, job.experts);
  if (job.softmax) softmax(scores, job.experts);
  const auto is_better = [](float a, float b) { return !(a <= b) && !std::isnan(b); };
  int64_t* chosen = job.chosen + token * job.k;
  for (int64_t expert = 0; expert < job.experts; ++expert) {
    int64_t place = std::min(expert, job.k);
    for (; place > 0 && is_better(scores[expert], shares[place - 1]); --place)
      if (place < job.k) shares[place] = shares[place - 1], chosen[place] = chosen[place - 1];
    if (place < job.k) shares[place] = scores[expert], chosen[place] = expert;
  }
  const float total = job.normalize ? std::accumulate(shares, shares + job.k, 0.f) : 1.f;
  for (int64_t place = 0; place < job.k; ++place) shares[place] /= total;
  narrow(shares, job.shares + token * job.k, job.k);
}

}  // namespace

// Each task rounds its own inputs, which then stay in its core's cache, and no task waits for another.
void project_experts(const Experts& job) {
  const Grouping groups(job);
  const std::vector<ExpertPart> tasks = plan_parts(job, groups);
  const Panels panels(job.stacked.layers[0].outputs, job.stacked.inputs, job.stacked.group);
  run_tasks(tasks.size(), [&](int64_t task) {
    const auto [expert, part, parts] = tasks[task];
    Projection own = job.stacked;
    own.rows = groups.rows(expert);
    own.x_rows = &groups.x_rows[groups.starts[expert]];
    own.result_rows = &groups.pairs[groups.starts[expert]];
    own.part = part, own.parts = parts;
    Linear& layer = own.layers[0];
    layer.qweight += expert * panels.count * panels.depth * kPanel;
    layer.scales = layer.scales + expert * panels.count * panels.groups * kPanel;
    layer.zeros += expert * panels.count * panels.groups * kPanel;
    project(own);
  });
}

void route(const Routing& job) {
  parallel(job.tokens, kRoutedScores / job.experts + 1, [&](int64_t begin, int64_t end) {
    const Scratch scores(round_up(job.experts, kLanes)), shares(job.k);
    for (int64_t token = begin; token < end; ++token) route_token(job, token, scores.get(), shares.get());
  });
}

void mix(const Mixing& job) {
  parallel(job.tokens, kMixedTerms / (job.k * job.width + 1) + 1, [&](int64_t begin, int64_t end) {
    const Scratch shares(job.k);
    for (int64_t token = begin; token < end; ++token) {
      widen(job.shares + token * job.k, shares.get(), job.k);
      for (int64_t column = 0; column < job.width; column += kLanes) {
        const int64_t left = job.width - column;
        Vec total{};
        for (int64_t choice = 0; choice < job.k; ++choice)
          total = multiply_add(load(job.x, (token * job.k + choice) * job.width + column, left), splat(shares.get()[choice]), total);
        store(job.result, token * job.width + column, left, total);
      }
    }
  });
}

}  // namespace awq
