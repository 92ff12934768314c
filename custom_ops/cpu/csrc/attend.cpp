// One token's attention. Only visible slots are read, and each is read once for all the heads that share it.
#include <cmath>

#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kSpan = 256;  // slots in a task: fixed, so that the result does not depend on the thread count
constexpr int kBlock = 32;      // slots held in float32 at a time

// A head's softmax over some of the slots: `mixed` and `total` are both weighted by exp(score - peak).
struct Partial {
  float *mixed, *peak, *total;
  Partial(float* at, int64_t padded) : mixed(at), peak(at + padded), total(at + padded + 1) {}
  static int64_t floats(int64_t padded) { return padded + kLanes; }
};

void gather(Floats cache, const int64_t* slots, int count, int64_t width, int64_t padded, float* to) {
  for (int i = 0; i < count; ++i)
    for (int64_t d = 0; d < width; d += kLanes) write(to + i * padded + d, load(cache, slots[i] * width + d, width - d));
}

void absorb(const Attention& job, const float* query, const float* keys, const float* values, int count, int64_t padded,
            Partial partial) {
  alignas(64) float scores[kBlock];
  float peak = *partial.peak;
  for (int i = 0; i < count; ++i) {
    Vec dot{};
    for (int64_t d = 0; d < padded; d += kLanes) dot += read<Vec>(query + d) * read<Vec>(keys + i * padded + d);
    const float score = sum(dot) * job.scale;
    scores[i] = job.softcap ? job.softcap * std::tanh(score / job.softcap) : score;
    peak = std::max(peak, scores[i]);
  }
  std::fill(scores + count, scores + kBlock, -INFINITY);
  Vec total{};
  for (int i = 0; i < kBlock; i += kLanes) {
    const Vec weights = exponential(read<Vec>(scores + i) - peak);
    write(scores + i, weights);
    total += weights;
  }
  const float fade = exponential(splat(*partial.peak - peak))[0];
  *partial.peak = peak;
  *partial.total = *partial.total * fade + sum(total);
  for (int64_t d = 0; d < padded; d += kLanes) {
    Vec mixed[4] = {read<Vec>(partial.mixed + d) * fade};
    int i = 0;
    for (; i + 4 <= count; i += 4) {
      AWQ_UNROLL for (int j = 0; j < 4; ++j) mixed[j] += read<Vec>(values + (i + j) * padded + d) * scores[i + j];
    }
    for (; i < count; ++i) mixed[0] += read<Vec>(values + i * padded + d) * scores[i];
    write(partial.mixed + d, (mixed[0] + mixed[1]) + (mixed[2] + mixed[3]));
  }
}

void merge(float* partials, int64_t spans, int64_t padded, Floats result, int64_t width) {
  const auto partial = [&](int64_t span) { return Partial(partials + span * Partial::floats(padded), padded); };
  float peak = -INFINITY, total = 0;
  for (int64_t span = 0; span < spans; ++span) peak = std::max(peak, *partial(span).peak);
  for (int64_t span = 0; span < spans; ++span) {
    float& share = *partial(span).peak;
    share = share == -INFINITY ? 0 : std::exp(share - peak);
    total += share * *partial(span).total;
  }
  for (int64_t d = 0; d < width; d += kLanes) {
    Vec mixed{};
    for (int64_t span = 0; span < spans; ++span) mixed += read<Vec>(partial(span).mixed + d) * *partial(span).peak;
    store(result, d, width - d, total == 0 ? mixed : mixed / total);
  }
}

}  // namespace

void attend(const Attention& job) {
  const int64_t padded = round_up(job.width, kLanes), spans = round_up(job.used, kSpan) / kSpan;
  const int64_t sharing = job.heads / job.kv_heads, pairs = job.batch * job.kv_heads, size = Partial::floats(padded);
  const Scratch partials(job.batch * job.heads * spans * size);

  parallel(pairs * spans, 1, [&](int64_t begin, int64_t end) {
    const Scratch scratch((2 * kBlock + sharing) * padded);
    float *keys = scratch.get(), *values = keys + kBlock * padded, *queries = values + kBlock * padded;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t pair = task / spans, span = task % spans;
      const auto partial = [&](int64_t head) {
        return Partial(partials.get() + ((pair * sharing + head) * spans + span) * size, padded);
      };
      std::fill_n(queries, sharing * padded, 0.f);
      for (int64_t head = 0; head < sharing; ++head) {
        std::copy_n(job.queries + (pair * sharing + head) * job.width, job.width, queries + head * padded);
        std::fill_n(partial(head).mixed, size, 0.f);
        *partial(head).peak = -INFINITY;
      }
      const bool* visible = job.mask + pair / job.kv_heads * job.mask_stride;
      for (int64_t slot = span * kSpan, last = std::min(job.used, slot + kSpan); slot < last;) {
        int64_t slots[kBlock];
        int count = 0;
        for (; slot < last && count < kBlock; ++slot)
          if (visible[slot]) slots[count++] = pair * job.slots + slot;
        gather(job.keys, slots, count, job.width, padded, keys);
        gather(job.values, slots, count, job.width, padded, values);
        for (int64_t head = 0; count && head < sharing; ++head)
          absorb(job, queries + head * padded, keys, values, count, padded, partial(head));
      }
    }
  });
  for (int64_t head = 0; head < job.batch * job.heads; ++head)
    merge(partials.get() + head * spans * size, spans, padded, job.result + head * job.width, job.width);
}

}  // namespace awq
