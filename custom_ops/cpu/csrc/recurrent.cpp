// Layers that carry a state from token to token. A task keeps its part of a state in the nearest cache for all the tokens.
#include "recurrent.h"

#include <cmath>

#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kChannels = 256;  // of a convolution's task
constexpr int64_t kTaskColumns = 128;   // of a delta rule's task, which takes them a strip at a time
constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;
constexpr int64_t kGrain = 16384;  // products that are worth a thread

void convolve_channels(const Convolution& job, int64_t seq, int64_t first, float* scratch) {
  const int64_t count = std::min(kChannels, job.channels - first), taps = job.taps;
  const int64_t source = job.seqs.read_slots[seq];
  float *weights = scratch, *inputs = weights + taps * kChannels;  // both [taps, kChannels]; the inputs are a ring
  widen(job.weight + first * taps, inputs, count * taps);
  for (int64_t tap = 0; tap < taps; ++tap)
    for (int64_t i = 0; i < kChannels; ++i) weights[tap * kChannels + i] = i < count ? inputs[i * taps + tap] : 0;
  std::fill_n(inputs, taps * kChannels, 0.f);
  for (int64_t tap = 0; source && tap < taps; ++tap)
    widen(job.states + ((source * taps + tap) * job.channels + first), inputs + tap * kChannels, count);

  int64_t oldest = 0;
  const auto input = [&](int64_t tap) { return inputs + (oldest + tap - (oldest + tap < taps ? 0 : taps)) * kChannels; };
  for (int64_t token = job.seqs.query_start_loc[seq]; token < job.seqs.query_start_loc[seq + 1]; ++token) {
    widen(job.x + (token * job.channels + first), input(0), count);
    oldest = (oldest + 1) % taps;
    for (int64_t i = 0; i < count; i += kLanes) {
      Vec total = job.bias ? load(job.bias, first + i, count - i) : Vec{};
      for (int64_t tap = 0; tap < taps; ++tap)
        total = multiply_add(read<Vec>(weights + tap * kChannels + i), read<Vec>(input(tap) + i), total);
      store(job.result, token * job.channels + first + i, count - i, job.silu ? total / (1.f + exponential(-total)) : total);
    }
    if (const int64_t target = job.seqs.write_slots[token])
      for (int64_t tap = 0; tap < taps; ++tap) narrow(input(tap), job.states + ((target * taps + tap) * job.channels + first), count);
  }
}

void prepare(Floats head, int64_t dim, bool l2_norm, float scale, float* to) {
  widen(head, to, dim);
  Vec squares{};
  for (int64_t i = 0; l2_norm && i < dim; i += kLanes) squares += load({to}, i, dim - i) * load({to}, i, dim - i);
  if (l2_norm) scale /= std::sqrt(sum(squares) + 1e-6f);
  for (int64_t i = 0; i < dim; ++i) to[i] *= scale;
}

AWQ_INLINE Vec load_or_zero(Floats from, int64_t at, int64_t count) { return count > 0 ? load(from, at, count) : Vec{}; }

// Some columns of one head's state, as [key_dim, kStrip].
class Strip {
 public:
  explicit Strip(const DeltaRule& job) : job_(job), rows_(job.key_dim), scratch_(rows_ * kStrip), state_(scratch_.get()) {}

  void load_from(float* state, int64_t column) {
    column_ = column, count_ = job_.value_dim - column;
    for (int64_t row = 0; row < rows_; ++row)
      AWQ_UNROLL for (int v = 0; v < kStripVectors; ++v)
        write(at(row, v), state ? load_or_zero({state}, row * job_.value_dim + column + v * kLanes, count_ - v * kLanes) : Vec{});
  }

  void store_to(float* state) const {
    for (int64_t row = 0; row < rows_; ++row)
      for (int v = 0; v < kStripVectors && v * kLanes < count_; ++v)
        store({state}, row * job_.value_dim + column_ + v * kLanes, count_ - v * kLanes, read<Vec>(at(row, v)));
  }

  // `index` counts the heads of all tokens.
  void advance(int64_t index, const float* query, const float* key) {
    float decay = 1;  // one for the whole head is applied on the way
    if (job_.decay_rows * job_.decay_columns > 1) decay_each(index);
    else widen(job_.log_decay + index, &decay, 1), decay = std::exp(decay);

    Vec change[kStripVectors], recalled[kStripVectors] = {}, result[kStripVectors] = {};
    AWQ_UNROLL for (int v = 0; v < kStripVectors; ++v)
      change[v] = load_or_zero(job_.value, index * job_.value_dim + column_ + v * kLanes, count_ - v * kLanes);
    if (job_.beta) {
      float beta;
      widen(job_.beta + index, &beta, 1);
      for (int64_t row = 0; row < rows_; ++row)
        AWQ_UNROLL for (int v = 0; v < kStripVectors; ++v) recalled[v] = multiply_add(read<Vec>(at(row, v)), splat(key[row]), recalled[v]);
      AWQ_UNROLL for (int v = 0; v < kStripVectors; ++v) change[v] = (change[v] - recalled[v] * decay) * beta;
    }
    float* own = state_;
    for (int64_t row = 0, rows = rows_; row < rows; ++row) {
      const Vec k = splat(key[row]), q = splat(query[row]);
      AWQ_UNROLL for (int v = 0; v < kStripVectors; ++v, own += kLanes) {
        const Vec state = multiply_add(change[v], k, read<Vec>(own) * decay);
        write(own, state);
        result[v] = multiply_add(state, q, result[v]);
      }
    }
    AWQ_UNROLL for (int v = 0; v < kStripVectors; ++v)
      if (v * kLanes < count_) store(job_.result, index * job_.value_dim + column_ + v * kLanes, count_ - v * kLanes, result[v]);
  }

 private:
  float* at(int64_t row, int v) const { return state_ + row * kStrip + v * kLanes; }

  void decay_each(int64_t index) {
    for (int64_t row = 0; row < rows_; ++row) {
      const Floats own = job_.log_decay + (index * job_.decay_rows + row % job_.decay_rows) * job_.decay_columns;
      const Vec shared = splat(std::exp(load(own, 0, 1)[0]));
      for (int v = 0; v < kStripVectors && v * kLanes < count_; ++v) {
        const Vec decay = job_.decay_columns > 1 ? exponential(load(own, column_ + v * kLanes, count_ - v * kLanes)) : shared;
        write(at(row, v), read<Vec>(at(row, v)) * decay);
      }
    }
  }

  const DeltaRule& job_;
  const int64_t rows_;
  const Scratch<> scratch_;
  float* const state_;
  int64_t column_ = 0, count_ = 0;
};

// A strip's rows lie apart, and memory is read much faster in order.
void prefetch_all(const float* state, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(state + i, 0, 2);
}

void run_columns(const DeltaRule& job, int64_t seq, int64_t head, int64_t first, Strip& strip, std::vector<float>& prepared) {
  const int64_t start = job.seqs.query_start_loc[seq], tokens = job.seqs.query_start_loc[seq + 1] - start;
  if (!tokens) return;
  const int64_t dim = job.key_dim, size = dim * job.value_dim;
  const auto state_in = [&](int64_t slot) { return slot ? job.states + (slot * job.heads + head) * size : nullptr; };
  float* source = state_in(job.seqs.read_slots[seq]);
  const int32_t* write_slots = job.seqs.write_slots + start;
  for (const float* state : {source, state_in(write_slots[tokens - 1])})
    if (state && job.value_dim <= kTaskColumns) prefetch_all(state, size);
  prepared.resize(2 * tokens * dim);
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t at = ((start + token) * job.key_heads + head / (job.heads / job.key_heads)) * dim;
    prepare(job.query + at, dim, job.l2_norm, job.scale, &prepared[2 * token * dim]);
    prepare(job.key + at, dim, job.l2_norm, 1, &prepared[(2 * token + 1) * dim]);
  }
  for (int64_t column = first; column < std::min(first + kTaskColumns, job.value_dim); column += kStrip) {
    strip.load_from(source, column);
    for (int64_t token = 0; token < tokens; ++token) {
      strip.advance((start + token) * job.heads + head, &prepared[2 * token * dim], &prepared[(2 * token + 1) * dim]);
      if (float* target = state_in(write_slots[token])) strip.store_to(target);
    }
  }
}

}  // namespace

// In both, a thread takes some channels of all the sequences, since those may differ much in length.
void convolve(const Convolution& job) {
  const int64_t each = job.seqs.query_start_loc[job.seqs.count] * kChannels * job.taps;
  parallel((job.channels + kChannels - 1) / kChannels, kGrain / 4 / (each + 1) + 1, [&](int64_t begin, int64_t end) {
    const Scratch scratch(2 * job.taps * kChannels);
    for (int64_t part = begin; part < end; ++part)
      for (int64_t seq = 0; seq < job.seqs.count; ++seq) convolve_channels(job, seq, part * kChannels, scratch.get());
  });
}

void apply_delta_rule(const DeltaRule& job) {
  const int64_t parts = (job.value_dim + kTaskColumns - 1) / kTaskColumns;
  const int64_t each = job.seqs.query_start_loc[job.seqs.count] * job.key_dim * std::min(job.value_dim, kTaskColumns);
  parallel(job.heads * parts, kGrain / (each + 1) + 1, [&](int64_t begin, int64_t end) {
    Strip strip(job);
    std::vector<float> prepared;
    for (int64_t seq = 0; seq < job.seqs.count; ++seq)
      for (int64_t task = begin; task < end; ++task) run_columns(job, seq, task / parts, task % parts * kTaskColumns, strip, prepared);
  });
}

}  // namespace awq
