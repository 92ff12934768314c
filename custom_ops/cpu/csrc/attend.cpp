// Paged attention. Keys and values are read once for a tile of queries: several tokens, and all the heads of a GQA group.
//
// Every query meets its keys in the same spans and the same order, so its result has the same bits in a prompt as alone.
// Scores are in units of log(2).
#include <atomic>
#include <cmath>

#include "kv_formats.h"

namespace awq {
namespace {

constexpr int64_t kScores = kSpan + 16;  // the extra cache line keeps rows out of each other's cache sets
constexpr int64_t kValues = 64;          // values held in float32 at a time
constexpr int64_t kTileRows = 132;
constexpr int kDirectRows = kRegisters / 4;  // up to here keys and values go from the cache straight into the sums
constexpr int64_t kFewTokens = 16;  // up to here a sequence is split over threads by spans, and beyond by tokens
constexpr int64_t kSharesPerThread = 8;
constexpr int64_t kLeastTaskCost = 4096;
constexpr int64_t kStoreGrain = 8192;
constexpr float kLog2e = 1.44269504f;

// A query's softmax over some positions: `mixed` and `total` are both weighted by 2^(score - peak).
struct Partial {
  float *mixed, *peak, *total;
  Partial(float* at, int64_t padded) : mixed(at), peak(at + padded), total(at + padded + 1) {}
  static int64_t floats(int64_t padded) { return padded + 16; }
};

// A row of a tile is one head of one token.
struct Tile {
  int64_t seq, kv_head, token, tokens, position;  // the first token, in the batch and in its sequence
  int64_t stop;                                   // after the last position that any of its tokens sees
  int64_t first_span, spans;
  int64_t partials;  // where those of its spans start, or -1 if one task takes all its spans
};

// One span of one tile.
struct Piece {
  int64_t tile, index;
};

int64_t first_visible(const Attention& job, int64_t position) {
  const int64_t windowed = job.sliding_window > 0 ? position - job.sliding_window + 1 : 0;
  return std::max({windowed, job.chunk_size > 0 ? position - position % job.chunk_size : 0, int64_t{0}});
}

int64_t position_of(const Attention& job, int64_t seq, int64_t token) { return job.seq_lens[seq] - (job.query_start_loc[seq + 1] - token); }

int64_t last_visible(const Attention& job, int64_t seq, int64_t token) {
  const int64_t position = position_of(job, seq, token);
  return job.last_visible ? std::clamp<int64_t>(job.last_visible[token], position, job.seq_lens[seq] - 1) : position;
}

Floats key_mean(const Attention& job, int64_t kv_head, int64_t position) {
  const KeyStatistics& keys = job.key_statistics;
  return keys.means + (kv_head * keys.spans + std::min(position / kSpan, keys.spans - 1)) * job.head_dim;
}

// Brings one token's heads into the form in which they meet, or are stored. Each has room for whole vectors.
class Heads {
 public:
  explicit Heads(const Attention& job) : job_(job), angles_(2 * job.rotary_dim) {}

  void seek(int64_t token) {
    token_ = token;
    widen(job_.cos + token * job_.rotary_dim, angles_.get(), job_.rotary_dim);
    widen(job_.sin + token * job_.rotary_dim, angles_.get() + job_.rotary_dim, job_.rotary_dim);
  }

  __attribute__((noinline)) void query(int64_t head, int64_t kv_head, float* to) const {
    const int64_t dim = job_.query_dim();
    prepare(job_.query + (token_ * job_.heads + head) * dim, dim, job_.query_norm, to);
    for (int64_t d = 0; d < dim; d += kLanes) write(to + d, load({to}, d, dim - d) * (job_.scale * kLog2e));
    if (!job_.cache_bits) return;
    for (int64_t d = 0; d < dim; d += kLanes) write(to + d, read<Vec>(to + d) / load(job_.key_statistics.gains, kv_head * dim + d));
    hadamard(to, dim);
  }

  void key(int64_t kv_head, int64_t position, float* to) const {
    const int64_t dim = job_.head_dim;
    prepare(job_.key + (token_ * job_.kv_heads + kv_head) * dim, dim, job_.key_norm, to);
    if (!job_.cache_bits) return;
    for (int64_t d = 0; d < dim; d += kLanes) write(to + d, read<Vec>(to + d) * load(job_.key_statistics.gains, kv_head * dim + d));
    hadamard(to, dim);
    for (int64_t d = 0; d < dim; d += kLanes) write(to + d, read<Vec>(to + d) - load(key_mean(job_, kv_head, position), d));
  }

  void value(int64_t kv_head, float* to) const {
    widen(job_.value + (token_ * job_.kv_heads + kv_head) * job_.head_dim, to, job_.head_dim);
    if (job_.cache_bits) hadamard(to, job_.head_dim);
  }

 private:
  void prepare(Floats head, int64_t dim, const Norm& norm, float* to) const {
    widen(head, to, dim);
    normalize(to, dim, norm);
    rotate(to, angles_.get(), angles_.get() + job_.rotary_dim, job_.rotary_dim);
  }

  const Attention& job_;
  const Scratch<> angles_;
  int64_t token_ = 0;
};

void store_head(const Attention& job, const float* head, bool is_key, int64_t kv_head, int64_t slot) {
  const Floats cache = is_key ? job.key_cache : job.value_cache;
  slot += kv_head * job.num_slots;
  if (!job.cache_bits) return narrow(head, cache + slot * job.head_dim, job.head_dim);
  (job.cache_bits == 8 ? Rounded<8>::store : Rounded<4>::store)(head, job.head_dim, static_cast<char*>(cache.data), slot, is_key);
}

void store_keys_and_values(const Attention& job) {
  parallel(job.tokens, kStoreGrain / (job.kv_heads * job.head_dim) + 1, [&](int64_t begin, int64_t end) {
    Heads heads(job);
    const Scratch wide(job.head_dim);
    int64_t seq = 0;
    for (int64_t token = begin; token < end; ++token) {
      while (token >= job.query_start_loc[seq + 1]) ++seq;
      heads.seek(token);
      for (int64_t kv_head = 0; kv_head < job.kv_heads; ++kv_head) {
        heads.key(kv_head, position_of(job, seq, token), wide.get());
        store_head(job, wide.get(), true, kv_head, job.slot_mapping[token]);
        heads.value(kv_head, wide.get());
        store_head(job, wide.get(), false, kv_head, job.slot_mapping[token]);
      }
    }
  });
}

void locate(const Attention& job, const Tile& tile, int64_t index, int64_t slot_bytes, Span& span) {
  span.start = (tile.first_span + index) * kSpan;
  span.low = std::max<int64_t>(first_visible(job, tile.position) - span.start, 0);
  span.high = std::min(tile.stop - span.start, kSpan);
  const int64_t begin = span.low / kMostKeys * kMostKeys;
  const int32_t* block = job.block_table + tile.seq * job.table_width + (span.start + begin) / job.block_size;
  for (int64_t at = begin, inside = (span.start + begin) % job.block_size; at < span.high; inside = 0, ++block) {
    const int64_t count = std::min(job.block_size - inside, span.high - at);
    const int64_t first = (tile.kv_head * job.num_slots + *block * job.block_size + inside) * slot_bytes;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) span.offsets[at + i] = first + i * slot_bytes;
    at += count;
  }
  std::fill(span.offsets + span.high, span.offsets + round_up(span.high, kMostKeys), span.offsets[begin]);
}

// The scores of R rows, straight from the cache.
template <class Format, int R>
__attribute__((noinline)) void score_directly(Reading keys, int64_t low, int64_t high, const float* queries, int64_t padded, float* scores) {
  constexpr int V = R <= kDirectRows / 2 ? std::min(Format::kKeyVectors, kDirectRows / R) : 1;
  for (int64_t at = low / (V * kLanes) * (V * kLanes); at < high; at += V * kLanes) {
    Vec sums[R][V] = {};
    Format::template each_channel<V>(keys, at, [&](int64_t d, int v, Vec channel) __attribute__((always_inline)) {
      AWQ_UNROLL for (int r = 0; r < R; ++r) sums[r][v] = multiply_add(channel, splat(queries[r * padded + d]), sums[r][v]);
    });
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < V; ++v) write(scores + r * kScores + at + v * kLanes, sums[r][v]);
  }
}

// Calls `body<V>(d)` for V vectors of channels at a time, with V a power of two up to `Most`.
template <int Most, class Body>
AWQ_INLINE void in_vectors(int64_t d, int64_t dim, const Body& body) {
  for (; Most == 1 ? d < dim : d + Most * kLanes <= dim; d += Most * kLanes) body.template operator()<Most>(d);
  if constexpr (Most > 1) in_vectors<Most / 2>(d, dim, body);
}

// The weighted sums of R rows, straight from the cache.
template <class Format, int R>
__attribute__((noinline)) void mix_directly(Reading values, int64_t low, int64_t high, const float* weights, float* mixed, int64_t stride) {
  in_vectors<R <= kDirectRows * 5 / 8 ? 4 : 2>(0, values.dim, [&]<int V>(int64_t d) __attribute__((always_inline)) {
    Vec sums[R][V] = {};
    Format::template each_value<V>(values, low, high, d, [&](int64_t at, const Vec(&value)[V]) __attribute__((always_inline)) {
      AWQ_UNROLL for (int r = 0; r < R; ++r)
        AWQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = multiply_add(value[v], splat(weights[r * kScores + at]), sums[r][v]);
    });
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < V; ++v) write(mixed + r * stride + d + v * kLanes, sums[r][v]);
  });
}

// Into `to` [channels, kBand].
template <class Format>
__attribute__((noinline)) void widen_keys(Reading keys, int64_t first, float* to) {
  for (int i = 0; i < kBand; i += kLanes)
    Format::template each_channel<1>(keys, first + i, [&](int64_t d, int, Vec channel) __attribute__((always_inline)) {
      write(to + d * kBand + i, channel);
    });
}

// Into `to` [positions, padded].
template <class Format>
__attribute__((noinline)) void widen_values(Reading values, int64_t low, int64_t high, int64_t padded, float* to) {
  in_vectors<4>(0, values.dim, [&]<int V>(int64_t d) __attribute__((always_inline)) {
    Format::template each_value<V>(values, low, high, d, [&](int64_t at, const Vec(&value)[V]) __attribute__((always_inline)) {
      AWQ_UNROLL for (int v = 0; v < V; ++v) write(to + (at - low) * padded + d + v * kLanes, value[v]);
    });
  });
}

// out [R, V vectors] = a @ b, or += if it `adds`.
template <int R, int V>
__attribute__((noinline)) void multiply(const float* a, int64_t a_stride, const float* b, int64_t b_stride, int64_t depth, bool adds,
                                        float* out, int64_t stride) {
  Vec sums[R][V];
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = adds ? read<Vec>(out + r * stride + v * kLanes) : Vec{};
  gemm_block(a, a_stride, b, b_stride, depth, sums);
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < V; ++v) write(out + r * stride + v * kLanes, sums[r][v]);
}

// 2^x within 3 ulp for x up to 0, and zero below -126.5.
AWQ_INLINE Vec power_of_two(Vec x) {
  constexpr float kShift = 0x1.8p23f + 127;  // leaves the exponent's bits at the end of the mantissa
  const Vec bounded = larger(splat(-127.f), x), shifted = bounded + kShift, rest = bounded - (shifted - kShift);
  return polynomial(rest, {1.32647272e-3f, 9.67151299e-3f, 5.55073358e-2f, 2.40222424e-1f, 6.93147004e-1f, 1.f}) * (Vec)((Words)shifted << 23);
}

// Turns the scores in [begin, end), to each of which `bias` belongs, into weights. Those outside [low, high) become 0.
__attribute__((noinline)) void weigh(float* scores, float bias, float softcap, int64_t begin, int64_t end, int64_t low, int64_t high, Partial partial) {
  if (softcap) {
    for (int64_t i = begin; i < end; i += kLanes)
      write(scores + i, (1.f - 2.f / (exponential((read<Vec>(scores + i) + bias) * (2 / softcap)) + 1.f)) * softcap);
    bias = 0;
  }
  std::fill(scores + begin, scores + std::clamp(low, begin, end), -INFINITY);
  std::fill(scores + std::clamp(high, begin, end), scores + end, -INFINITY);
  Vec peaks = splat(-0x1p127f), total{};
  for (int64_t i = begin; i < end; i += kLanes) peaks = larger(read<Vec>(scores + i), peaks);
  const float peak = peak_of(peaks);
  for (int64_t i = begin; i < end; i += kLanes) {
    const Vec weights = power_of_two(read<Vec>(scores + i) - peak);
    write(scores + i, weights);
    total += weights;
  }
  *partial.peak = peak + bias, *partial.total = sum(total);
}

__attribute__((noinline)) float dot(const float* a, Floats b, int64_t count) {
  Vec total{};
  for (int64_t d = 0; d < count; d += kLanes) total = multiply_add(read<Vec>(a + d), load(b, d), total);
  return sum(total);
}

__attribute__((noinline)) void merge(Partial into, Partial part, int64_t padded) {
  if (*part.total == 0) return;
  const float peak = std::max(*into.peak, *part.peak);
  const Vec old_share = power_of_two(splat(*into.peak - peak)), share = power_of_two(splat(*part.peak - peak));
  for (int64_t d = 0; d < padded; d += kLanes)
    write(into.mixed + d, read<Vec>(into.mixed + d) * old_share + read<Vec>(part.mixed + d) * share);
  *into.peak = peak, *into.total = *into.total * old_share[0] + *part.total * share[0];
}

// The functions that depend on the cache's format.
struct Reader {
  int64_t (*slot_bytes)(int64_t);
  void (*widen_keys)(Reading, int64_t, float*);
  void (*widen_values)(Reading, int64_t, int64_t, int64_t, float*);
  // For each number of rows, from 1 on:
  void (*score[kDirectRows])(Reading, int64_t, int64_t, const float*, int64_t, float*);
  void (*mix[kDirectRows])(Reading, int64_t, int64_t, const float*, float*, int64_t);
};

template <class Format>
constexpr Reader kReader = []<int... R>(std::integer_sequence<int, R...>) {
  return Reader{Format::slot_bytes, widen_keys<Format>, widen_values<Format>, {score_directly<Format, R + 1>...}, {mix_directly<Format, R + 1>...}};
}(std::make_integer_sequence<int, kDirectRows>{});

const Reader& reader_for(const Attention& job) {
  if (job.cache_bits) return job.cache_bits == 8 ? kReader<Rounded<8>> : kReader<Rounded<4>>;
  if (job.key_cache.type == Type::f32) return kReader<Unrounded<Type::f32>>;
  return job.key_cache.type == Type::f16 ? kReader<Unrounded<Type::f16>> : kReader<Unrounded<Type::bf16>>;
}

// One thread's room for a tile.
class Worker {
 public:
  Worker(const Attention& job, int64_t max_rows)
      : job_(job), reader_(reader_for(job)), heads_(job), group_(job.heads / job.kv_heads), padded_(round_up(job.head_dim, kLanes)),
        query_stride_(round_up(job.query_dim(), kLanes)), size_(Partial::floats(padded_)), bounds_(2 * max_rows),
        scratch_(max_rows * (query_stride_ + kScores + 2 * size_) + !is_direct(max_rows) * std::max<int64_t>(kBand, kValues) * query_stride_) {
    queries_ = scratch_.get(), scores_ = queries_ + max_rows * query_stride_, parts_ = scores_ + max_rows * kScores;
    sums_ = parts_ + max_rows * size_, widened_ = sums_ + max_rows * size_;
    lows_ = bounds_.get(), highs_ = lows_ + max_rows;
  }

  void load_queries(const Tile& tile) {
    rows_ = tile.tokens * group_;
    for (int64_t token = 0; token < tile.tokens; ++token) {
      heads_.seek(tile.token + token);
      for (int64_t head = 0, row = token * group_; head < group_; ++head, ++row) {
        heads_.query(tile.kv_head * group_ + head, tile.kv_head, queries_ + row * query_stride_);
        lows_[row] = first_visible(job_, tile.position + token);
        highs_[row] = last_visible(job_, tile.seq, tile.token + token) + 1;
      }
    }
  }

  // Fills a partial for each row, in `parts` or else in the worker's own.
  void attend_span(const Tile& tile, const Span& span, const Span& next, float* parts) {
    const auto *key_cache = static_cast<const char*>(job_.key_cache.data), *value_cache = static_cast<const char*>(job_.value_cache.data);
    const Reading keys{key_cache, value_cache, span.offsets, span.offsets, job_.head_dim};
    const Reading values{value_cache, key_cache, span.offsets, next.offsets, job_.head_dim};
    parts = parts ? parts : parts_;
    if (is_direct(rows_)) {
      reader_.score[rows_ - 1](keys, span.low, span.high, queries_, query_stride_, scores_);
      weigh_rows(tile, span, 0, rows_, parts);
      reader_.mix[rows_ - 1](values, span.low, span.high, scores_, parts, size_);
    } else {
      score_many(keys, span);
      in_groups<kGemmRows>(rows_, [&]<int R>(int64_t row) { weigh_rows(tile, span, row, R, parts); });
      mix_many(values, span, parts);
    }
  }

  void start_sums(const Tile& tile) {
    std::fill_n(sums_, rows_ * size_, 0.f);
    for (int64_t row = 0; row < rows_; ++row) {
      const Partial sum = partial(sums_, row);
      *sum.peak = job_.sinks ? load(job_.sinks, tile.kv_head * group_ + row % group_, 1)[0] * kLog2e : -INFINITY;
      *sum.total = bool(job_.sinks);
    }
  }

  void add_to_sums(float* parts) {
    for (int64_t row = 0; row < rows_; ++row) merge(partial(sums_, row), partial(parts ? parts : parts_, row), padded_);
  }

  __attribute__((noinline)) void write_results(const Tile& tile) {
    for (int64_t row = 0; row < rows_; ++row) {
      const Partial sum = partial(sums_, row);
      const int64_t head = (tile.token + row / group_) * job_.heads + tile.kv_head * group_ + row % group_;
      if (job_.cache_bits) hadamard(sum.mixed, job_.head_dim);
      for (int64_t d = 0; d < job_.head_dim; d += kLanes)
        store(job_.result + head * job_.head_dim, d, job_.head_dim - d, read<Vec>(sum.mixed + d) / *sum.total);
    }
  }

 private:
  bool is_direct(int64_t rows) const { return rows <= kDirectRows && !job_.extra_dim; }
  Partial partial(float* all, int64_t row) const { return {all + row * size_, padded_}; }

  // After the last position of `span` that any of these rows sees.
  int64_t reach(const Span& span, int64_t row, int64_t count) const {
    return std::clamp(*std::max_element(highs_ + row, highs_ + row + count) - span.start, span.low, span.high);
  }

  void widen_extra_channels(const Span& span, int64_t first) {
    int64_t offsets[kBand];
    for (int i = 0; i < kBand; ++i) offsets[i] = span.offsets[first + i] / job_.head_dim * job_.extra_dim;
    const auto* cache = static_cast<const char*>(job_.extra_cache.data);
    reader_.widen_keys({cache, cache, offsets, offsets, job_.extra_dim}, 0, widened_ + job_.head_dim * kBand);
  }

  void score_many(const Reading& keys, const Span& span) {
    for (int64_t at = span.low / kBand * kBand; at < span.high; at += kBand) {
      reader_.widen_keys(keys, at, widened_);
      if (job_.extra_dim) widen_extra_channels(span, at);
      in_groups<kGemmRows>(rows_, [&]<int R>(int64_t row) {
        if (at >= reach(span, row, R)) return;
        multiply<R, kGemmVectors>(queries_ + row * query_stride_, query_stride_, widened_, kBand, job_.query_dim(), false,
                                  scores_ + row * kScores + at, kScores);
      });
    }
  }

  void weigh_rows(const Tile& tile, const Span& span, int64_t first, int64_t count, float* parts) {
    const int64_t begin = span.low / kLanes * kLanes, end = round_up(reach(span, first, count), kLanes);
    for (int64_t row = first; row < first + count; ++row) {
      const float bias = job_.cache_bits ? dot(queries_ + row * query_stride_, key_mean(job_, tile.kv_head, span.start), job_.head_dim) : 0;
      const int64_t low = lows_[row] - span.start, high = highs_[row] - span.start;
      weigh(scores_ + row * kScores, bias, job_.softcap * kLog2e, begin, end, low, high, partial(parts, row));
    }
  }

  void mix_many(const Reading& values, const Span& span, float* parts) {
    for (int64_t at = span.low; at < span.high; at += kValues) {
      reader_.widen_values(values, at, std::min(at + kValues, span.high), padded_, widened_);
      in_groups<kGemmRows>(rows_, [&]<int R>(int64_t row) {
        const int64_t count = std::min(kValues, reach(span, row, R) - at);
        if (count <= 0) return;
        in_vectors<kGemmVectors>(0, padded_, [&]<int V>(int64_t d) {
          multiply<R, V>(scores_ + row * kScores + at, kScores, widened_ + d, padded_, count, at > span.low, parts + row * size_ + d, size_);
        });
      });
    }
  }

  const Attention& job_;
  const Reader& reader_;
  Heads heads_;
  const int64_t group_, padded_, query_stride_, size_;
  const Scratch<int64_t> bounds_;
  const Scratch<> scratch_;
  int64_t rows_ = 0;
  int64_t *lows_, *highs_;  // of the positions that each row sees
  float *queries_, *scores_, *parts_, *sums_, *widened_;
};

// The work of a call. A task is a run of pieces, so that it knows what to prefetch.
struct Plan {
  std::vector<Tile> tiles;
  std::vector<Piece> pieces;
  std::vector<int64_t> task_starts;  // and the end of the last
  int64_t max_rows = 0, partial_floats = 0;

  explicit Plan(const Attention& job) : group_(job.heads / job.kv_heads), size_(Partial::floats(round_up(job.head_dim, kLanes))) {
    const int64_t tile_tokens = std::max<int64_t>(kTileRows / group_, 1);
    for (int64_t seq = 0; seq < job.seqs; ++seq) {
      const int64_t first = job.query_start_loc[seq], stop = job.query_start_loc[seq + 1];
      for (int64_t kv_head = 0; kv_head < job.kv_heads; ++kv_head)
        for (int64_t token = first; token < stop; token += tile_tokens)
          add_tile(job, seq, kv_head, token, std::min(tile_tokens, stop - token), stop - first <= kFewTokens);
    }
    cut_into_tasks();
  }

  int64_t floats_of_span(const Tile& tile) const { return tile.tokens * group_ * size_; }

 private:
  void add_tile(const Attention& job, int64_t seq, int64_t kv_head, int64_t token, int64_t tokens, bool may_split) {
    int64_t last = 0;
    for (int64_t each = token; each < token + tokens; ++each) last = std::max(last, last_visible(job, seq, each));
    const int64_t position = position_of(job, seq, token), first_span = first_visible(job, position) / kSpan;
    const int64_t spans = last / kSpan + 1 - first_span;
    const bool is_split = may_split && spans > 1;
    for (int64_t index = 0; index < spans; ++index) pieces.push_back({int64_t(tiles.size()), index});
    tiles.push_back({seq, kv_head, token, tokens, position, last + 1, first_span, spans, is_split ? partial_floats : -1});
    partial_floats += is_split * spans * floats_of_span(tiles.back());
    max_rows = std::max(max_rows, tokens * group_);
  }

  // In positions times rows. Reading a position costs about as much as eight rows, and starting a span as 32 positions.
  int64_t cost_of(Piece piece) const {
    const Tile& tile = tiles[piece.tile];
    return (std::min(tile.stop - (tile.first_span + piece.index) * kSpan, kSpan) + 32) * (tile.tokens * group_ + 8);
  }

  // Tasks get smaller towards the end, so that the threads finish together.
  void cut_into_tasks() {
    int64_t left = 0, room = 0;
    for (const Piece piece : pieces) left += cost_of(piece);
    const int64_t shares = kSharesPerThread * num_threads();
    for (size_t at = 0; at < pieces.size(); ++at) {
      if (room <= 0 && (!pieces[at].index || tiles[pieces[at].tile].partials >= 0)) {
        task_starts.push_back(at);
        room = std::max(left / shares, kLeastTaskCost);
      }
      room -= cost_of(pieces[at]), left -= cost_of(pieces[at]);
    }
    task_starts.push_back(pieces.size());
  }

  const int64_t group_, size_;
};

}  // namespace

void attend(const Attention& job) {
  if (job.key) store_keys_and_values(job);
  const Plan plan(job);
  const int64_t slot_bytes = reader_for(job).slot_bytes(job.head_dim);
  const Scratch partials(plan.partial_floats);
  std::vector<std::atomic<int64_t>> finished(plan.tiles.size());  // spans: whoever does a split tile's last one merges them

  run_tasks(plan.task_starts.size() - 1, [&](int64_t task) {
    const int64_t begin = plan.task_starts[task], end = plan.task_starts[task + 1];
    Worker worker(job, plan.max_rows);
    Span spans[2] = {};
    const auto locate_piece = [&](int64_t at) { locate(job, plan.tiles[plan.pieces[at].tile], plan.pieces[at].index, slot_bytes, spans[at % 2]); };
    locate_piece(begin);
    for (int64_t at = begin; at < end; ++at) {
      const auto [number, index] = plan.pieces[at];
      const Tile& tile = plan.tiles[number];
      if (at == begin || !index) worker.load_queries(tile);
      if (at + 1 < end) locate_piece(at + 1);
      if (tile.partials < 0) {
        if (!index) worker.start_sums(tile);
        worker.attend_span(tile, spans[at % 2], spans[(at + 1) % 2], nullptr);
        worker.add_to_sums(nullptr);
        if (index + 1 == tile.spans) worker.write_results(tile);
        continue;
      }
      float* parts = partials.get() + tile.partials;
      worker.attend_span(tile, spans[at % 2], spans[(at + 1) % 2], parts + index * plan.floats_of_span(tile));
      if (++finished[number] < tile.spans) continue;
      worker.start_sums(tile);
      for (int64_t each = 0; each < tile.spans; ++each) worker.add_to_sums(parts + each * plan.floats_of_span(tile));
      worker.write_results(tile);
    }
  });
}

}  // namespace awq
