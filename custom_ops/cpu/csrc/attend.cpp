// Paged attention. Keys and values are read once for a tile of queries: several tokens, and all the heads of a GQA group.
//
// Every query meets its keys in the same spans and the same order, so its result has the same bits in a prompt as alone.
#include <atomic>
#include <cmath>

#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kSpan = 256;          // positions that share a softmax
constexpr int64_t kScores = kSpan + 16;  // the extra cache line keeps rows out of each other's cache sets
constexpr int64_t kValues = 32;         // values held in float32 at a time
constexpr int64_t kTileRows = 96;
constexpr int64_t kFewTokens = 16;  // up to here a sequence is split over threads by spans, and beyond by tokens
constexpr int64_t kAhead = 32;  // positions between a prefetch and its use
constexpr int64_t kStoreGrain = 8192;

// A query's softmax over some positions: `mixed` and `total` are both weighted by exp(score - peak).
struct Partial {
  float *mixed, *peak, *total;
  Partial(float* at, int64_t padded) : mixed(at), peak(at + padded), total(at + padded + 1) {}
  static int64_t floats(int64_t padded) { return padded + 16; }
};

struct Tile {
  int64_t seq, kv_head, token, tokens, position;  // the first token, in the batch and in its sequence
  int64_t stop;                                   // after the last position that any of its tokens sees
  int64_t first_span, spans;
  int64_t partials;  // where those of its spans start, or -1 if one task takes all its spans
};

int64_t first_visible(const Attention& job, int64_t position) {
  const int64_t windowed = job.sliding_window > 0 ? position - job.sliding_window + 1 : 0;
  return std::max({windowed, job.chunk_size > 0 ? position - position % job.chunk_size : 0, int64_t{0}});
}

int64_t last_visible(const Attention& job, int64_t seq, int64_t token) {
  const int64_t length = job.seq_lens[seq], position = length - (job.query_start_loc[seq + 1] - token);
  return job.last_visible ? std::clamp<int64_t>(job.last_visible[token], position, length - 1) : position;
}

// Applies the norms and the rotary to one token's heads.
class Heads {
 public:
  explicit Heads(const Attention& job) : job_(job), angles_(2 * job.rotary_dim) {}
  void seek(int64_t token) {
    widen(job_.cos + token * job_.rotary_dim, angles_.data(), job_.rotary_dim);
    widen(job_.sin + token * job_.rotary_dim, angles_.data() + job_.rotary_dim, job_.rotary_dim);
  }
  void prepare(Floats head, const Norm& norm, float* to) const {
    widen(head, to, job_.head_dim);
    normalize(to, job_.head_dim, norm);
    rotate(to, angles_.data(), angles_.data() + job_.rotary_dim, job_.rotary_dim);
  }

 private:
  const Attention& job_;
  std::vector<float> angles_;
};

void store_keys_and_values(const Attention& job) {
  parallel(job.tokens, kStoreGrain / (job.kv_heads * job.head_dim) + 1, [&](int64_t begin, int64_t end) {
    Heads heads(job);
    std::vector<float> wide(job.head_dim);
    for (int64_t token = begin; token < end; ++token) {
      heads.seek(token);
      for (int64_t head = 0; head < job.kv_heads; ++head) {
        const int64_t from = (token * job.kv_heads + head) * job.head_dim;
        const int64_t to = (head * job.num_slots + job.slot_mapping[token]) * job.head_dim;
        heads.prepare(job.key + from, job.key_norm, wide.data());
        narrow(wide.data(), job.key_cache + to, job.head_dim);
        widen(job.value + from, wide.data(), job.head_dim);
        narrow(wide.data(), job.value_cache + to, job.head_dim);
      }
    }
  });
}

// The keys that a span reads, then its values. Reading one fetches another further on, so that memory is never idle.
using Head = const void*;

template <Type T>
AWQ_INLINE Vec load_channels(const Head* head, int64_t d, int64_t dim) {
  constexpr int kSize = T == Type::f32 ? 4 : 2;
  if (d * kSize % 64 == 0) __builtin_prefetch(static_cast<const char*>(head[kAhead]) + d * kSize, 0, 2);
  return d + kLanes <= dim ? load<T>(*head, d) : load({const_cast<void*>(*head), T}, d, dim - d);
}

// Widens kLanes keys into `to` [channels, kBand].
template <Type T>
void load_keys(const Head* keys, int64_t dim, float* to) {
  const auto square_at = [&](int64_t d, int64_t dim) __attribute__((always_inline)) {
    Vec square[kLanes];
    AWQ_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load_channels<T>(keys + i, d, dim);
    transpose(square);
    AWQ_UNROLL for (int i = 0; i < kLanes; ++i) write(to + (d + i) * kBand, square[i]);
  };
  int64_t d = 0;
  for (; d + kLanes <= dim; d += kLanes) square_at(d, d + kLanes);
  if (d < dim) square_at(d, dim);
}

// Widens values into `to` [count, padded].
template <Type T>
void load_values(const Head* values, int64_t count, int64_t dim, float* to) {
  for (int64_t i = 0; i < count; ++i)
    for (int64_t d = 0; d < dim; d += kLanes, to += kLanes) write(to, load_channels<T>(values + i, d, dim));
}

// out [R, V vectors] = a @ b, or += with `Adds`.
template <int R, int V, bool Adds>
void multiply(const float* a, int64_t a_stride, const float* b, int64_t b_stride, int64_t depth, float* out, int64_t stride) {
  Vec sums[R][V];
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Adds ? read<Vec>(out + r * stride + v * kLanes) : Vec{};
  gemm_block(a, a_stride, b, b_stride, depth, sums);
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int v = 0; v < V; ++v) write(out + r * stride + v * kLanes, sums[r][v]);
}

template <int R>
void mix(const float* weights, const float* values, int64_t count, int64_t padded, float* mixed, int64_t stride) {
  constexpr int V = R <= 3 ? 4 : kGemmVectors;
  int64_t d = 0;
  for (; d + V * kLanes <= padded; d += V * kLanes) multiply<R, V, true>(weights, kScores, values + d, padded, count, mixed + d, stride);
  for (; d < padded; d += kLanes) multiply<R, 1, true>(weights, kScores, values + d, padded, count, mixed + d, stride);
}

// Turns the scores in [begin, end) into weights, in place. Those outside [low, high) become 0.
void weigh(const Attention& job, float* scores, int64_t begin, int64_t end, int64_t low, int64_t high, Partial partial) {
  const float scale = job.scale, softcap = job.softcap;
  for (int64_t i = begin; softcap && i < end; i += kLanes)
    write(scores + i, (1.f - 2.f / (exponential(read<Vec>(scores + i) * (2 * scale / softcap)) + 1.f)) * softcap);
  for (int64_t i = begin; !softcap && i < end; i += kLanes) write(scores + i, read<Vec>(scores + i) * scale);
  std::fill(scores + begin, scores + std::clamp(low, begin, end), -INFINITY);
  std::fill(scores + std::clamp(high, begin, end), scores + end, -INFINITY);
  Vec peaks = splat(-0x1p127f), total{};
  for (int64_t i = begin; i < end; i += kLanes) peaks = larger(read<Vec>(scores + i), peaks);
  const float peak = largest(peaks);
  for (int64_t i = begin; i < end; i += kLanes) {
    const Vec weights = exponential(read<Vec>(scores + i) - peak);
    write(scores + i, weights);
    total += weights;
  }
  *partial.peak = peak, *partial.total = sum(total);
}

__attribute__((noinline)) void merge(Partial into, Partial part, int64_t padded) {
  if (*part.total == 0) return;
  const float peak = std::max(*into.peak, *part.peak), old_share = std::exp(*into.peak - peak), share = std::exp(*part.peak - peak);
  for (int64_t d = 0; d < padded; d += kLanes)
    write(into.mixed + d, read<Vec>(into.mixed + d) * old_share + read<Vec>(part.mixed + d) * share);
  *into.peak = peak, *into.total = *into.total * old_share + *part.total * share;
}

// One thread's room for a tile. A row is one head of one token.
class Worker {
 public:
  Worker(const Attention& job, int64_t max_rows)
      : job_(job), heads_(job), group_(job.heads / job.kv_heads), padded_(round_up(job.head_dim, kLanes)), size_(Partial::floats(padded_)),
        scratch_(std::max<int64_t>(kBand, kValues) * padded_ + max_rows * (padded_ + kScores + 2 * size_)) {
    block_ = scratch_.get(), queries_ = block_ + std::max<int64_t>(kBand, kValues) * padded_;
    scores_ = queries_ + max_rows * padded_, parts_ = scores_ + max_rows * kScores, sums_ = parts_ + max_rows * size_;
  }

  void load_queries(const Tile& tile) {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      heads_.seek(tile.token + token);
      for (int64_t row = token * group_; row < (token + 1) * group_; ++row)
        heads_.prepare(job_.query + offset_of(tile, row), job_.query_norm, queries_ + row * padded_);
    }
  }

  // Fills a partial for each row. Positions count from the span's start.
  void attend_span(const Tile& tile, int64_t span, float* parts) {
    const int64_t rows = tile.tokens * group_, dim = job_.head_dim, start = span * kSpan;
    const int64_t low = std::max(first_visible(job_, tile.position) - start, int64_t{0});
    const int64_t high = std::min(tile.stop - start, kSpan);
    const int64_t begin = low / kBand * kBand, end = round_up(high, kBand);
    Head keys[2 * kSpan + kAhead], *const values = keys + end - low;
    const int32_t* blocks = job_.block_table + tile.seq * job_.table_width;
    for (int64_t at = low; at < high;) {
      const int64_t first = tile.kv_head * job_.num_slots + blocks[(start + at) / job_.block_size] * job_.block_size;
      for (int64_t inside = (start + at) % job_.block_size; inside < job_.block_size && at < high; ++inside, ++at) {
        keys[at] = (job_.key_cache + (first + inside) * dim).data;
        values[at] = (job_.value_cache + (first + inside) * dim).data;
      }
    }
    std::fill(keys + begin, keys + low, keys[low]);  // no slot is read that no row of the tile can see
    std::fill(keys + high, keys + end, keys[low]);
    std::fill_n(values + high, kAhead, keys[low]);

    for (int64_t at = begin; at < end; at += kBand) {
      for (int first = 0; first < kBand; first += kLanes) AWQ_TYPED(load_keys, job_.key_cache)(keys + at + first, dim, block_ + first);
      in_groups<kGemmRows>(rows, [&]<int R>(int64_t row) {
        multiply<R, kGemmVectors, false>(queries_ + row * padded_, padded_, block_, kBand, dim, scores_ + row * kScores + at, kScores);
      });
    }
    std::fill_n(parts, rows * size_, 0.f);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t position = tile.position + row / group_, last = last_visible(job_, tile.seq, tile.token + row / group_);
      weigh(job_, scores_ + row * kScores, begin, round_up(high, kLanes), first_visible(job_, position) - start, last + 1 - start, partial(parts, row));
    }
    for (int64_t at = low; at < high; at += kValues) {
      const int64_t count = std::min(kValues, high - at);
      AWQ_TYPED(load_values, job_.value_cache)(values + at, count, dim, block_);
      in_groups<kGemmRows>(rows, [&]<int R>(int64_t row) { mix<R>(scores_ + row * kScores + at, block_, count, padded_, parts + row * size_, size_); });
    }
  }

  // Writes the tile's results. Its spans are computed now, unless other tasks have left their partials in `split`.
  void finish(const Tile& tile, float* split) {
    const int64_t rows = tile.tokens * group_;
    std::fill_n(sums_, rows * size_, 0.f);
    for (int64_t row = 0; row < rows; ++row) {
      const Partial sum = partial(sums_, row);
      *sum.peak = -INFINITY, *sum.total = bool(job_.sinks);
      if (job_.sinks) widen(job_.sinks + (tile.kv_head * group_ + row % group_), sum.peak, 1);
    }
    for (int64_t index = 0; index < tile.spans; ++index) {
      if (!split) attend_span(tile, tile.first_span + index, parts_);
      float* parts = split ? split + index * rows * size_ : parts_;
      for (int64_t row = 0; row < rows; ++row) merge(partial(sums_, row), partial(parts, row), padded_);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Partial sum = partial(sums_, row);
      for (int64_t d = 0; d < job_.head_dim; d += kLanes)
        store(job_.result + offset_of(tile, row), d, job_.head_dim - d, read<Vec>(sum.mixed + d) / *sum.total);
    }
  }

 private:
  Partial partial(float* all, int64_t row) const { return {all + row * size_, padded_}; }
  int64_t offset_of(const Tile& tile, int64_t row) const {
    return ((tile.token + row / group_) * job_.heads + tile.kv_head * group_ + row % group_) * job_.head_dim;
  }

  const Attention& job_;
  Heads heads_;
  const int64_t group_, padded_, size_;
  const Scratch<> scratch_;
  float *block_, *queries_, *scores_, *parts_, *sums_;
};

}  // namespace

void attend(const Attention& job) {
  if (job.key) store_keys_and_values(job);
  const int64_t group = job.heads / job.kv_heads, size = Partial::floats(round_up(job.head_dim, kLanes));
  const int64_t tile_tokens = std::max<int64_t>(kTileRows / group, 1);
  std::vector<Tile> tiles;
  std::vector<std::pair<int64_t, int64_t>> tasks;  // a tile, and one of its spans if it is split
  int64_t floats = 0, max_rows = 0;
  for (int64_t seq = 0; seq < job.seqs; ++seq) {
    const int64_t first = job.query_start_loc[seq], stop = job.query_start_loc[seq + 1];
    for (int64_t kv_head = 0; kv_head < job.kv_heads; ++kv_head) {
      for (int64_t token = first; token < stop; token += tile_tokens) {
        const int64_t tokens = std::min(tile_tokens, stop - token), position = job.seq_lens[seq] - (stop - token);
        int64_t last = 0;
        for (int64_t each = token; each < token + tokens; ++each) last = std::max(last, last_visible(job, seq, each));
        const int64_t first_span = first_visible(job, position) / kSpan, spans = last / kSpan + 1 - first_span;
        const bool is_split = stop - first <= kFewTokens && spans > 1;
        for (int64_t index = 0; index < (is_split ? spans : 1); ++index) tasks.emplace_back(tiles.size(), index);
        tiles.push_back({seq, kv_head, token, tokens, position, last + 1, first_span, spans, is_split ? floats : -1});
        floats += is_split * spans * tokens * group * size, max_rows = std::max(max_rows, tokens * group);
      }
    }
  }

  const Scratch partials(floats);
  std::vector<std::atomic<int64_t>> finished(tiles.size());  // spans: whoever does a tile's last one merges them
  std::atomic<size_t> unclaimed = 0;
  parallel(tasks.size(), 1, [&](int64_t, int64_t) {
    Worker worker(job, max_rows);
    int64_t loaded = -1;
    for (size_t task; (task = unclaimed++) < tasks.size();) {
      const auto [number, index] = tasks[task];
      const Tile& tile = tiles[number];
      float* split = tile.partials < 0 ? nullptr : partials.get() + tile.partials;
      if (loaded != number) worker.load_queries(tiles[loaded = number]);
      if (split) worker.attend_span(tile, tile.first_span + index, split + index * tile.tokens * group * size);
      if (!split || ++finished[number] == tile.spans) worker.finish(tile, split);
    }
  });
}

}  // namespace awq
