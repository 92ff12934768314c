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

// Widens `count` slots into `to` [channels / kLanes, kBlock, kLanes], and prefetches the same slots of `ahead`.
template <Type T>
void gather_as(Floats cache, const int64_t* slots, int count, int64_t width, Floats ahead, float* to) {
  for (int i = 0; i < count; ++i, to += kLanes) {
    const int64_t at = slots[i] * width;
    for (int64_t d = 0; d < width; d += T == Type::f32 ? 16 : 32) __builtin_prefetch((ahead + (at + d)).data, 0, 2);
    int64_t d = 0;
    for (; d + kLanes <= width; d += kLanes) write(to + d * kBlock, load<T>(cache.data, at + d));
    if (d < width) write(to + d * kBlock, load(cache, at + d, width - d));
  }
  for (int64_t d = 0; count % kLanes && d < width; d += kLanes)  // the loops below take whole vectors of slots
    std::fill_n(to + d * kBlock, (kLanes - count % kLanes) * kLanes, 0.f);
}

void gather(Floats cache, const int64_t* slots, int count, int64_t width, Floats ahead, float* to) {
  const auto typed = cache.type == Type::f16 ? gather_as<Type::f16> : cache.type == Type::bf16 ? gather_as<Type::bf16> : gather_as<Type::f32>;
  typed(cache, slots, count, width, ahead, to);
}

void score(const float* query, const float* keys, int count, int64_t padded, float scale, float* scores) {
  for (int i = 0; i < count; i += kLanes) {
    Vec dots[kLanes];
    AWQ_UNROLL for (int j = 0; j < kLanes; ++j) dots[j] = read<Vec>(query) * read<Vec>(keys + (i + j) * kLanes);
    for (int64_t d = kLanes; d < padded; d += kLanes)
      AWQ_UNROLL for (int j = 0; j < kLanes; ++j) dots[j] += read<Vec>(query + d) * read<Vec>(keys + d * kBlock + (i + j) * kLanes);
    write(scores + i, sums_of(dots) * scale);
  }
}

// Turns scores into weights, in place.
void weigh(float* scores, int count, float softcap, Partial partial) {
  for (int i = 0; softcap && i < count; ++i) scores[i] = softcap * std::tanh(scores[i] / softcap);
  std::fill(scores + count, scores + round_up(count, kLanes), -INFINITY);
  Vec peaks = splat(-INFINITY), total{};
  for (int i = 0; i < count; i += kLanes) peaks = read<Vec>(scores + i) > peaks ? read<Vec>(scores + i) : peaks;
  float peak = peaks[0];
  AWQ_UNROLL for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  for (int i = 0; i < count; i += kLanes) {
    const Vec weights = exponential(read<Vec>(scores + i) - peak);
    write(scores + i, weights);
    total += weights;
  }
  *partial.peak = peak, *partial.total = sum(total);
}

// `mixed += weights @ values`, for H heads that lie `stride` apart and V vectors of channels.
template <int H, int V>
AWQ_INLINE void mix_block(const float* weights, const float* values, int count, float* mixed, int64_t stride) {
  Vec sums[2][V] = {};  // two heads, or one head's even and odd slots
  for (int i = 0; i < count; i += 2 / H)
    AWQ_UNROLL for (int v = 0; v < V; ++v)
      AWQ_UNROLL for (int j = 0; j < 2; ++j)
        sums[j][v] += read<Vec>(values + (v * kBlock + i + j * (2 - H)) * kLanes) * weights[i + j * (H == 2 ? kSpan : 1)];
  AWQ_UNROLL for (int j = 0; j < 2; ++j) {
    float* to = mixed + j * (H - 1) * stride;
    AWQ_UNROLL for (int v = 0; v < V; ++v) write(to + v * kLanes, read<Vec>(to + v * kLanes) + sums[j][v]);
  }
}

template <int H>
void mix(const float* weights, const float* values, int count, int64_t padded, float* mixed, int64_t stride) {
  int64_t d = 0;
  for (; d + 4 * kLanes <= padded; d += 4 * kLanes) mix_block<H, 4>(weights, values + d * kBlock, count, mixed + d, stride);
  for (; d < padded; d += kLanes) mix_block<H, 1>(weights, values + d * kBlock, count, mixed + d, stride);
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
    const Scratch scratch((kBlock + sharing) * padded + sharing * kSpan);
    float *block = scratch.get(), *queries = block + kBlock * padded, *scores = queries + sharing * padded;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t pair = task / spans, span = task % spans;
      const auto partial = [&](int64_t head) {
        return Partial(partials.get() + ((pair * sharing + head) * spans + span) * size, padded);
      };
      std::fill_n(queries, sharing * padded, 0.f);
      for (int64_t head = 0; head < sharing; ++head) {
        std::copy_n(job.queries + (pair * sharing + head) * job.width, job.width, queries + head * padded);
        std::fill_n(partial(head).mixed, size, 0.f);
      }
      const int64_t first = pair % (job.cache_rows * job.kv_heads) * job.slots;
      const int64_t row = pair / job.kv_heads * job.mask_stride;
      int64_t slots[kSpan];
      int count = 0;
      for (int64_t slot = span * kSpan; slot < std::min(job.used, (span + 1) * kSpan); ++slot) {
        const int64_t place = job.table ? job.table[row + slot] : job.mask[row + slot] ? slot : -1;
        if (place >= 0) slots[count++] = first + place;
      }
      for (int at = 0; at < count; at += kBlock) {
        const int taken = std::min(kBlock, count - at);
        gather(job.keys, slots + at, taken, job.width, job.values, block);
        for (int64_t head = 0; head < sharing; ++head)
          score(queries + head * padded, block, taken, padded, job.scale, scores + head * kSpan + at);
      }
      for (int64_t head = 0; head < sharing; ++head) weigh(scores + head * kSpan, count, job.softcap, partial(head));
      for (int at = 0; at < count; at += kBlock) {
        const int taken = std::min(kBlock, count - at);
        gather(job.values, slots + at, taken, job.width, job.keys + (span + 1 < spans) * kSpan * job.width, block);
        for (int64_t head = 0; head < sharing; head += 2)
          (head + 1 < sharing ? mix<2> : mix<1>)(scores + head * kSpan + at, block, taken, padded, partial(head).mixed, spans * size);
      }
    }
  });
  for (int64_t head = 0; head < job.batch * job.heads; ++head)
    merge(partials.get() + head * spans * size, spans, padded, job.result + head * job.width, job.width);
}

}  // namespace awq
