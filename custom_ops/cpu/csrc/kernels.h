// The inner loops' interface. Only the files in bindings/ know torch, whose headers take most of the build time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace awq {

enum class Type { f32, f16, bf16 };

// An array of one of the float types, or nothing.
struct Floats {
  void* data = nullptr;
  Type type = Type::f32;

  explicit operator bool() const { return data != nullptr; }
  Floats operator+(int64_t count) const {
    return {static_cast<char*>(data) + count * (type == Type::f32 ? 4 : 2), type};
  }
};

struct Norm {
  Floats weight;  // none: no norm
  float eps = 0, offset = 0;
};

constexpr int kGroupMultiple = 32;  // groups are padded to this
constexpr int kPanel = 16;  // outputs that lie side by side in memory
constexpr int kTile = 64;   // outputs that one task computes

// The sizes of the "panels" layout: words are [count, depth, kPanel], and scales and zeros [count, groups, kPanel].
struct Panels {
  int64_t count, groups, depth;
  Panels(int64_t outputs, int64_t inputs, int64_t group)
      : count((outputs + kTile - 1) / kTile * (kTile / kPanel)),
        groups(inputs / group),
        depth(groups * ((group + kGroupMultiple - 1) / kGroupMultiple * kGroupMultiple / 8)) {}
};

// A linear layer: either `dense` [N, K], or the three arrays of the "panels" layout.
struct Linear {
  Floats dense;
  const uint32_t* qweight = nullptr;
  Floats scales;
  const uint8_t* zeros = nullptr;
  Floats bias;
  int64_t outputs = 0;
};

enum class Activation { none, silu, gelu, gelu_tanh };

struct Projection {
  Floats x;  // [rows, inputs]
  int64_t rows, inputs;
  int64_t group;  // 0 for dense layers
  bool int8;      // whether many rows may be rounded to 8 bits
  Norm norm;
  std::vector<Linear> layers;
  // With an activation there is one result: activation(gate) * up, from two layers or the halves of one.
  Activation activation = Activation::none;
  Floats residual;
  std::vector<Floats> results;
  // If given, where each row lies in `x`, and in the results.
  const int64_t *x_rows = nullptr, *result_rows = nullptr;
  int64_t part = 0, parts = 1;  // only this share of the outputs is computed
};

// The arguments of `expert_matmul` and `expert_gated`.
struct Experts {
  Projection stacked;     // of all pairs of a token and a choice. Its one layer is the first expert's, and the others follow
  const int64_t* chosen;  // for each pair
  int64_t experts, pairs_per_row;  // the last is how many pairs share a row of `x`
};

// The arguments of `top_experts`.
struct Routing {
  Floats scores, shares;  // [tokens, experts] and [tokens, k]
  int64_t* chosen;
  int64_t tokens, experts, k;
  bool softmax, normalize;
};

// The arguments of `mix_experts`.
struct Mixing {
  Floats x, shares, result;  // [tokens, k, width], [tokens, k] and [tokens, width]
  int64_t tokens, k, width;
};

struct AdaptedLayer {
  Floats base, a, b;  // [rows, outputs], [adapters, rank, inputs] and [adapters, outputs, rank]
  int64_t outputs;
  float scaling;
};

// The arguments of `add_lora`.
struct LowRank {
  Floats x;  // [rows, inputs]
  int64_t rows, inputs, rank;
  Norm norm;
  std::vector<AdaptedLayer> layers;
  Activation activation;
  std::vector<Floats> results;
  const int64_t* adapter_ids;  // for each row, and negative for none. Without them all rows take the first
};

// What a rounded cache knows of a layer's keys.
struct KeyStatistics {
  Floats gains, means;  // [kv_heads, head_dim] and [kv_heads, spans, head_dim]
  int64_t spans;
};

// The arguments of `paged_attention`.
struct Attention {
  int64_t tokens, seqs, heads, kv_heads, head_dim, rotary_dim, num_slots, block_size, table_width;
  Floats query, key, value, cos, sin, sinks, result;
  Norm query_norm, key_norm;
  Floats key_cache, value_cache;  // [kv_heads, num_slots, head_dim], unless they are rounded
  int64_t cache_bits;             // 8 or 4 if they are, and otherwise 0
  KeyStatistics key_statistics;
  const int64_t* slot_mapping;
  const int32_t *block_table, *seq_lens, *query_start_loc;
  const int32_t* last_visible;  // or none
  float scale, softcap;
  int64_t sliding_window, chunk_size;
  // Further channels that end each query and key, and that no value has. The cache is [kv_heads, num_slots, extra_dim].
  Floats extra_cache;
  int64_t extra_dim = 0;

  int64_t query_dim() const { return head_dim + extra_dim; }
};

// The arguments of `latent_attention`.
struct LatentAttention {
  int64_t tokens, seqs, heads, latent_dim, key_dim, rotary_dim, value_dim, block_size, table_width;
  Floats query, latent, rotary_key, key_weight, value_weight, latent_cache, rotary_cache, result;
  const int64_t* slot_mapping;
  const int32_t *block_table, *seq_lens, *query_start_loc;
  float scale;
};

// One row of `penalize`.
struct Penalties {
  const int64_t* token_ids;
  int64_t seq_len, prompt_len;
  float repetition, presence, frequency;
};

// One row of `sample`.
struct Sampling {
  float temperature;
  int64_t top_k;
  float top_p, min_p;
  uint64_t seed, position;
};

constexpr int kScreenSide = kPanel;  // the screen is packed in squares of this many outputs and inputs

struct Screening {
  Floats x;  // [rows, inputs]
  int64_t rows, inputs;
  Norm norm;
  Linear layer;  // dense
  // The three arrays of `Screen`.
  const uint32_t* codes;
  const float *bounds, *columns;
  const bool* lowered;  // [rows, outputs], or none
  int64_t k;
  float* result;  // [rows, outputs]
};

// The arguments of `ordered_sum`.
struct Summation {
  Floats x, result;  // [outer, terms, inner] and [outer, inner]
  int64_t outer, terms, inner;
  bool is_last_dim;  // not the same as `inner == 1`, which may hold for only some numbers of tokens
  float divisor;
};

using Pointwise = void (*)(Floats x, Floats result, int64_t count);

Pointwise pointwise_named(std::string_view name);  // or null
void sum_in_order(const Summation& job);
void project(const Projection& job);
void project_experts(const Experts& job);
void route(const Routing& job);
void mix(const Mixing& job);
void add_lora(const LowRank& job);
void screen(const Screening& job);
void attend(const Attention& job);
void attend_to_latents(const LatentAttention& job);
void penalize(float* logits, int64_t vocab_size, const Penalties& row);
int64_t sample(const float* logits, int64_t vocab_size, const Sampling& row);
uint64_t checksum(const char* bytes, int64_t count);

// SplitMix64's output function.
inline uint64_t scramble(uint64_t z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

void widen(Floats from, float* to, int64_t count);
void narrow(const float* from, Floats to, int64_t count);
void add(Floats from, float* to, int64_t count);
void normalize(float* row, int64_t count, const Norm& norm);
void rotate(float* head, const float* cos, const float* sin, int64_t count);

// The threads that `run_tasks` would use now. Within a task there is one.
int num_threads();

// Calls `task` once for each index below `count`. Threads take them in order, each as it becomes free.
void run_tasks(int64_t count, const std::function<void(int64_t)>& task);

// Splits [0, count) into a piece for each thread, or into fewer, of about `grain`. One thread may get several.
inline void parallel(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t pieces = std::min<int64_t>((count + grain - 1) / grain, num_threads());
  run_tasks(pieces, [&](int64_t piece) { body(count * piece / pieces, count * (piece + 1) / pieces); });
}

}  // namespace awq
