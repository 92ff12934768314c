// Bindings of the rotary embedding.
#include <cmath>

#include "bindings/arguments.h"

namespace awq {
namespace {

// The cosines and sines of one token at a time, in float32.
class Angles {
 public:
  Angles(Arguments& args, const Tensor& cos, const Tensor& sin, int64_t batch, int64_t tokens, int64_t width)
      : tokens_(tokens) {
    TORCH_CHECK(cos.dim() == 3, "cos and sin must be [batch, tokens, channels]");
    count_ = cos.size(2);
    shared_ = cos.size(0) == 1;
    TORCH_CHECK(count_ % 2 == 0 && count_ <= width, "cannot rotate ", count_, " of a head's ", width, " channels");
    cos_ = args.floats(cos, {shared_ ? 1 : batch, tokens, count_}, "cos");
    sin_ = args.floats(sin, cos.sizes(), "sin");
    wide_.resize(2 * count_);
  }
  void seek(int64_t row, int64_t token) {
    const int64_t at = ((shared_ ? 0 : row) * tokens_ + token) * count_;
    widen(cos_ + at, wide_.data(), count_);
    widen(sin_ + at, wide_.data() + count_, count_);
  }
  void turn(float* head) const { rotate(head, wide_.data(), wide_.data() + count_, count_); }

 private:
  Floats cos_, sin_;
  int64_t tokens_, count_ = 0;
  bool shared_ = true;
  std::vector<float> wide_;
};

Tensor rotate_heads(const Tensor& given, const Tensor& cos, const Tensor& sin) {
  TORCH_CHECK(given.dim() == 4, "expected [batch, heads, tokens, channels], found ", given.sizes());
  const Tensor x = given.stride(3) == 1 ? given : given.contiguous();
  const int64_t batch = x.size(0), heads = x.size(1), tokens = x.size(2), width = x.size(3);
  Arguments args;
  const Angles all(args, cos, sin, batch, tokens, width);
  Tensor out = empty(x.sizes(), x);
  const Floats from = strided(x), to = strided(out);
  parallel(batch * tokens, kGrain / (heads * width + 1) + 1, [&](int64_t begin, int64_t end) {
    Angles angles = all;
    std::vector<float> wide(width);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / tokens, token = i % tokens;
      angles.seek(row, token);
      for (int64_t head = 0; head < heads; ++head) {
        widen(from + (row * x.stride(0) + head * x.stride(1) + token * x.stride(2)), wide.data(), width);
        angles.turn(wide.data());
        narrow(wide.data(), to + ((row * heads + head) * tokens + token) * width, width);
      }
    }
  });
  return out;
}

std::tuple<Tensor, Tensor> rotary(const Tensor& query, const Tensor& key, const Tensor& cos, const Tensor& sin) {
  return {rotate_heads(query, cos, sin), rotate_heads(key, cos, sin)};
}

// The cosines and sines of `positions[..., None] * inv_freq`, twice over, times `scale`.
std::vector<Tensor> rotary_angles(const Tensor& positions, const Tensor& inv_freq, double scale, at::ScalarType dtype) {
  Arguments args;
  const int64_t half = inv_freq.numel(), *places = args.values<int64_t>(positions, positions.sizes(), "the positions");
  const float* frequencies = args.values<float>(inv_freq, {half}, "inv_freq");
  at::DimVector shape(positions.sizes());
  shape.push_back(2 * half);
  const Tensor cos = at::detail::empty_cpu(shape, dtype), sin = empty(shape, cos);
  std::vector<float> row(2 * half);
  for (int64_t token = 0; token < positions.numel(); ++token) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = float(places[token]) * frequencies[i];
      row[i] = std::cos(angle) * float(scale), row[half + i] = std::sin(angle) * float(scale);
    }
    for (const int64_t at : {2 * token * half, (2 * token + 1) * half})
      narrow(row.data(), strided(cos) + at, half), narrow(row.data() + half, strided(sin) + at, half);
  }
  return {cos, sin};
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("rotary", &rotary);
  library.def("rotary_angles", &rotary_angles);
}

}  // namespace awq
