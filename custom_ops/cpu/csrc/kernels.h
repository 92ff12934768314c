// The inner loops' interface. Only bindings.cpp knows torch, whose headers take most of the build time.
#pragma once

#include <cstdint>
#include <functional>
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

// A linear layer: either `dense` [N, K], or the three arrays of the "panels" layout.
struct Linear {
  Floats dense;
  const uint32_t* words = nullptr;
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
};

struct Attention {
  const float* queries;  // [batch, heads, width]
  Floats keys, values;   // [cache_rows, kv_heads, slots, width]
  const bool* mask;      // [batch, slots]
  const int32_t* table;  // instead of it, when paged: each slot's place in the cache, or -1
  int64_t mask_stride;
  int64_t cache_rows;  // batch, or 1 for all rows
  int64_t batch, heads, kv_heads, slots, used, width;
  float scale, softcap;
  Floats result;  // [batch, heads, width]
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

void project(const Projection& job);
void screen(const Screening& job);
void attend(const Attention& job);

void widen(Floats from, float* to, int64_t count);
void narrow(const float* from, Floats to, int64_t count);
void add(Floats from, float* to, int64_t count);
void normalize(float* row, int64_t count, const Norm& norm);
void rotate(float* head, const float* cos, const float* sin, int64_t count);

// Splits [0, count) over torch's threads, in pieces of at least `grain`.
void parallel(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace awq
