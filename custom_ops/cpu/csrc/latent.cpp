// Latent attention: a product with each head's key weight, attention over the latents, and one with its value weight.
#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kStripDepth = 32;  // rows of a weight that all tokens pass over before the next
constexpr int64_t kTaskTokens = 48;
constexpr int64_t kGroupHeads = 32;  // that attend together, if there are more. So a short text still has several tasks

// A row for each head of each token, of which only the first `width` channels count.
struct HeadRows {
  Floats all;
  int64_t width, stride;

  Floats row(int64_t index) const { return all + index * stride; }
};

// Some rows of a head's weight.
struct WeightRows {
  Floats weights;
  int64_t depth, width;
};

// sums [R, stride] += x [R, depth] @ strip, in V vectors of columns. Only a lone one may be cut short.
template <Type T, int R, int V>
AWQ_INLINE void add_columns(const float* x, int64_t x_stride, const WeightRows& strip, int64_t column, float* sums, int64_t stride) {
  constexpr int kSize = T == Type::f32 ? 4 : 2;
  Vec block[R][V];
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < V; ++v) block[r][v] = read<Vec>(sums + r * stride + column + v * kLanes);
  // The strip is read by columns, and the next one is prefetched from front to back at the same pace.
  const char* next = static_cast<char*>(strip.weights.data) + (strip.width + column) * strip.depth * kSize;
  for (int64_t k = 0; k < strip.depth; ++k, next += V * kLanes * kSize) {
    AWQ_UNROLL for (int byte = 0; byte < V * kLanes * kSize; byte += 64) __builtin_prefetch(next + byte, 0, 2);
    const int64_t at = k * strip.width + column;
    Vec weights[V];
    if (V == 1) weights[0] = load(strip.weights, at, strip.width - column);
    else AWQ_UNROLL for (int v = 0; v < V; ++v) weights[v] = load<T>(strip.weights.data, at + v * kLanes);
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < V; ++v) block[r][v] = multiply_add(weights[v], splat(x[r * x_stride + k]), block[r][v]);
  }
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < V; ++v) write(sums + r * stride + column + v * kLanes, block[r][v]);
}

template <Type T>
void add_strip(const float* x, int64_t x_stride, int64_t rows, const WeightRows& strip, float* sums, int64_t stride) {
  in_groups<kGemmRows>(rows, [&]<int R>(int64_t row) {
    constexpr int V = R == 1 ? 8 : R == 2 ? 4 : kGemmVectors;
    int64_t column = 0;
    for (; column + V * kLanes <= strip.width; column += V * kLanes)
      add_columns<T, R, V>(x + row * x_stride, x_stride, strip, column, sums + row * stride, stride);
    for (; column < strip.width; column += kLanes) add_columns<T, R, 1>(x + row * x_stride, x_stride, strip, column, sums + row * stride, stride);
  });
}

// out = x @ weights[head], for each head. Each sum takes its terms in order, however many tokens there are.
void multiply_heads(const LatentAttention& job, HeadRows x, Floats weights, HeadRows out) {
  const int64_t stride = round_up(out.width, kLanes) + 16;  // the extra cache line keeps rows out of each other's cache sets
  const int64_t parts = round_up(job.tokens, kTaskTokens) / kTaskTokens;
  const auto add = AWQ_TYPED(add_strip, weights);
  run_tasks(job.heads * parts, [&](int64_t task) {
    const int64_t head = task / parts, first = task % parts * kTaskTokens, rows = std::min(kTaskTokens, job.tokens - first);
    const Scratch inputs(rows * x.width), sums(rows * stride);
    for (int64_t row = 0; row < rows; ++row) widen(x.row((first + row) * job.heads + head), inputs.get() + row * x.width, x.width);
    std::fill_n(sums.get(), rows * stride, 0.f);
    for (int64_t k = 0; k < x.width; k += kStripDepth) {
      const WeightRows strip{weights + (head * x.width + k) * out.width, std::min(kStripDepth, x.width - k), out.width};
      add(inputs.get() + k, x.width, rows, strip, sums.get(), stride);
    }
    for (int64_t row = 0; row < rows; ++row) narrow(sums.get() + row * stride, out.row((first + row) * job.heads + head), out.width);
  });
}

void store_rows(const LatentAttention& job, Floats rows, Floats cache, int64_t width) {
  const Scratch wide(width);
  for (int64_t token = 0; token < job.tokens; ++token) {
    widen(rows + token * width, wide.get(), width);
    narrow(wide.get(), cache + job.slot_mapping[token] * width, width);
  }
}

// The latents serve as both keys and values.
Attention over_latents(const LatentAttention& job, Floats queries, Floats mixed) {
  Attention inner{};
  inner.tokens = job.tokens, inner.seqs = job.seqs, inner.heads = job.heads;
  inner.kv_heads = job.heads % kGroupHeads ? 1 : job.heads / kGroupHeads;
  inner.num_slots = 0;  // from one key head to the next, so that all read the same cache
  inner.head_dim = job.latent_dim, inner.extra_dim = job.rotary_dim;
  inner.key_cache = inner.value_cache = job.latent_cache, inner.extra_cache = job.rotary_cache;
  inner.block_size = job.block_size, inner.table_width = job.table_width;
  inner.block_table = job.block_table, inner.seq_lens = job.seq_lens, inner.query_start_loc = job.query_start_loc;
  inner.query = queries, inner.result = mixed, inner.scale = job.scale;
  return inner;
}

}  // namespace

void attend_to_latents(const LatentAttention& job) {
  store_rows(job, job.latent, job.latent_cache, job.latent_dim);
  store_rows(job, job.rotary_key, job.rotary_cache, job.rotary_dim);

  const int64_t rows = job.tokens * job.heads, absorbed_dim = job.latent_dim + job.rotary_dim;
  const Scratch absorbed(rows * absorbed_dim), mixed(rows * job.latent_dim);
  const HeadRows query{job.query, job.key_dim, job.key_dim + job.rotary_dim};
  multiply_heads(job, query, job.key_weight, {{absorbed.get()}, job.latent_dim, absorbed_dim});
  for (int64_t row = 0; row < rows; ++row)
    widen(query.row(row) + job.key_dim, absorbed.get() + row * absorbed_dim + job.latent_dim, job.rotary_dim);

  attend(over_latents(job, {absorbed.get()}, {mixed.get()}));
  multiply_heads(job, {{mixed.get()}, job.latent_dim, job.latent_dim}, job.value_weight, {job.result, job.value_dim, job.value_dim});
}

}  // namespace awq
