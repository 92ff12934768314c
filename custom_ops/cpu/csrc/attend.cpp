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

template <Type T>
void gather_as(Floats cache, const int64_t* slots, int count, int64_t width, int64_t padded, float* to) {
  constexpr int kSize = T == Type::f32 ? 4 : 2;
  for (int i = 0; i < count; ++i, to += padded) {
    const char* from = static_cast<const char*>(cache.data) + slots[i] * width * kSize;
    for (int64_t line = 0; line < width * kSize; line += 64) __builtin_prefetch(from + kBlock * width * kSize + line, 0, 2);
    int64_t d = 0;
    for (; d + kLanes <= width; d += kLanes) write(to + d, load<T>(from, d));
    if (d < width) write(to + d, load(cache, slots[i] * width + d, width - d));
  }
  std::fill_n(to, (round_up(count, 8) - count) * padded, 0.f);  // the loops below take eight slots at a time
}

void gather(Floats cache, const int64_t* slots, int count, int64_t width, int64_t padded, float* to) {
  const auto typed = cache.type == Type::f16 ? gather_as<Type::f16> : cache.type == Type::bf16 ? gather_as<Type::bf16> : gather_as<Type::f32>;
  typed(cache, slots, count, width, padded, to);
}

// `mixed = mixed * fade + weights @ values`, for V vectors of channels.
template <int V>
AWQ_INLINE void mix(const float* weights, const float* values, int count, int64_t padded, float fade, float* mixed) {
  Vec sums[2][V] = {};
  for (int i = 0; i < count; i += 2)
    AWQ_UNROLL for (int j = 0; j < 2; ++j)
      AWQ_UNROLL for (int v = 0; v < V; ++v) sums[j][v] += read<Vec>(values + (i + j) * padded + v * kLanes) * weights[i + j];
  AWQ_UNROLL for (int v = 0; v < V; ++v) write(mixed + v * kLanes, read<Vec>(mixed + v * kLanes) * fade + (sums[0][v] + sums[1][v]));
}

void absorb(const Attention& job, const float* query, const float* keys, const float* values, int count, int64_t padded,
            Partial partial) {
  alignas(64) float scores[kBlock];
  for (int i = 0; i < count; i += 8) {
    Vec dots[8] = {};
    for (int64_t d = 0; d < padded; d += kLanes)
      AWQ_UNROLL for (int j = 0; j < 8; ++j) dots[j] += read<Vec>(query + d) * read<Vec>(keys + (i + j) * padded + d);
    write_eight_sums(dots, job.scale, scores + i);
  }
  for (int i = 0; job.softcap && i < count; ++i) scores[i] = job.softcap * std::tanh(scores[i] / job.softcap);
  std::fill(scores + count, scores + kBlock, -INFINITY);
  Vec peaks = splat(*partial.peak), total{};
  AWQ_UNROLL for (int i = 0; i < kBlock; i += kLanes) peaks = read<Vec>(scores + i) > peaks ? read<Vec>(scores + i) : peaks;
  float peak = peaks[0];
  AWQ_UNROLL for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  AWQ_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    const Vec weights = exponential(read<Vec>(scores + i) - peak);
    write(scores + i, weights);
    total += weights;
  }
  const float fade = exponential(splat(*partial.peak - peak))[0];
  *partial.peak = peak;
  *partial.total = *partial.total * fade + sum(total);
  int64_t d = 0;
  for (; d + 4 * kLanes <= padded; d += 4 * kLanes) mix<4>(scores, values + d, count, padded, fade, partial.mixed + d);
  for (; d < padded; d += kLanes) mix<1>(scores, values + d, count, padded, fade, partial.mixed + d);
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
      const int64_t first = pair % (job.cache_rows * job.kv_heads) * job.slots;
      const int64_t row = pair / job.kv_heads * job.mask_stride;
      for (int64_t slot = span * kSpan, last = std::min(job.used, slot + kSpan); slot < last;) {
        int64_t slots[kBlock];
        int count = 0;
        for (; slot < last && count < kBlock; ++slot) {
          const int64_t place = job.table ? job.table[row + slot] : job.mask[row + slot] ? slot : -1;
          if (place >= 0) slots[count++] = first + place;
        }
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
