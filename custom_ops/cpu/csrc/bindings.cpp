// Tensors in, tensors out. Every size is checked here, because the inner loops trust them.
// The signatures are those of the functions in custom_ops/reference.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "kernels.h"
#include "recurrent.h"

namespace awq {

void parallel(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  at::parallel_for(0, count, grain, body);
}

namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Optionals = c10::List<Optional>;

constexpr int64_t kGrain = 16384;  // elements that are worth a thread

Floats strided(const Tensor& tensor) {
  const auto type = tensor.scalar_type();
  TORCH_CHECK(tensor.is_cpu(), "expected a tensor on the CPU, found one on ", tensor.device());
  TORCH_CHECK(type == at::kFloat || type == at::kHalf || type == at::kBFloat16, "no native kernel for ", type);
  return {const_cast<void*>(tensor.const_data_ptr()),
          type == at::kFloat ? Type::f32 : type == at::kHalf ? Type::f16 : Type::bf16};
}

Tensor empty(at::IntArrayRef shape, const Tensor& like) { return at::detail::empty_cpu(shape, like.scalar_type()); }

Tensor with_width(const Tensor& x, int64_t width) {
  at::DimVector shape(x.sizes());
  shape.back() = width;
  return empty(shape, x);
}

// Hands out checked pointers, and keeps alive the copies that it made of tensors that were not contiguous.
class Arguments {
 public:
  const Tensor& dense(const Tensor& tensor, at::IntArrayRef shape, const char* name) {
    TORCH_CHECK(tensor.is_cpu(), name, " is on ", tensor.device(), ", but the input is on the CPU");
    TORCH_CHECK(tensor.sizes() == shape, name, " has the shape ", tensor.sizes(), ", expected ", shape);
    return tensor.is_contiguous() ? tensor : copies_.emplace_back(tensor.contiguous());
  }
  Floats floats(const Tensor& tensor, at::IntArrayRef shape, const char* name) {
    return strided(dense(tensor, shape, name));
  }
  template <class T>
  const T* values(const Tensor& tensor, at::IntArrayRef shape, const char* name) {
    return dense(tensor, shape, name).const_data_ptr<T>();
  }
  Floats maybe(const Optional& tensor, at::IntArrayRef shape, const char* name) {
    return tensor ? floats(*tensor, shape, name) : Floats{};
  }
  Norm norm(const Optional& weight, int64_t width, double eps, double offset) {
    return {maybe(weight, {width}, "the norm's weight"), float(eps), float(offset)};
  }

 private:
  std::vector<Tensor> copies_;
};

template <class T>
void check_indices(const T* indices, int64_t count, int64_t limit, const char* name) {
  for (int64_t i = 0; i < count; ++i) TORCH_CHECK(indices[i] >= 0 && indices[i] < limit, "there is no ", name, " ", indices[i], " among ", limit);
}

Activation activation_named(std::string_view name) {
  TORCH_CHECK(name == "silu" || name == "gelu" || name == "gelu_tanh", "no activation ", name);
  return name == "silu" ? Activation::silu : name == "gelu" ? Activation::gelu : Activation::gelu_tanh;
}

class Projector : public Arguments {
 public:
  Projector(const Tensor& x, std::string_view layout, int64_t group) : x_(x) {
    TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "the input has no features");
    TORCH_CHECK(layout == "dense" || layout == "panels" || layout == "panels-int8", "no native kernel for the layout ", layout);
    job.x = floats(x, x.sizes(), "the input");
    job.inputs = x.size(-1);
    job.rows = x.numel() / job.inputs;
    job.int8 = layout == "panels-int8";
    job.group = layout == "dense" ? 0 : group;
    TORCH_CHECK(layout == "dense" || (group > 0 && job.inputs % group == 0), "an input of ", job.inputs,
                " features does not fit a weight with groups of ", group);
  }

  void layer(const Tensor& weight, const Optional& scales, const Optional& zeros, const Optional& bias, int64_t outputs) {
    Linear& layer = job.layers.emplace_back();
    layer.outputs = outputs;
    layer.bias = maybe(bias, {outputs}, "the bias");
    if (!job.group) {
      layer.dense = floats(weight, {outputs, job.inputs}, "the weight");
      return;
    }
    TORCH_CHECK(scales && zeros, "a packed weight needs scales and zeros");
    const int64_t panels = (outputs + kTile - 1) / kTile * (kTile / kPanel), groups = job.inputs / job.group;
    const int64_t depth = groups * ((job.group + kGroupMultiple - 1) / kGroupMultiple * kGroupMultiple / 8);
    layer.words = reinterpret_cast<const uint32_t*>(
        dense(weight, {panels, depth, kPanel}, "the packed weight").const_data_ptr<int32_t>());
    layer.scales = floats(*scales, {panels, groups, kPanel}, "scales");
    layer.zeros = dense(*zeros, {panels, groups, kPanel}, "zeros").const_data_ptr<uint8_t>();
  }

  void layers(at::TensorList weights, at::TensorList scales, at::TensorList zeros, const Optionals& biases,
              at::IntArrayRef outputs) {
    const size_t count = weights.size(), packed = job.group ? count : 0;
    TORCH_CHECK(biases.size() == count && outputs.size() == count && scales.size() == packed && zeros.size() == packed,
                "the lists that describe the layers differ in length");
    for (size_t i = 0; i < count; ++i)
      layer(weights[i], packed ? Optional(scales[i]) : Optional(), packed ? Optional(zeros[i]) : Optional(),
            biases.get(i), outputs[i]);
  }

  Tensor result(int64_t width) {
    Tensor out = with_width(x_, width);
    job.results.push_back(strided(out));
    return out;
  }

  Projection job{};

 private:
  const Tensor& x_;
};

Tensor awq_matmul(const Tensor& x, const Tensor& words, const Tensor& scales, const Tensor& zeros, const Optional& bias,
                  std::string_view layout, int64_t group, int64_t outputs) {
  Projector call(x, layout, group);
  call.layer(words, scales, zeros, bias, outputs);
  Tensor out = call.result(outputs);
  project(call.job);
  return out;
}

// The rows that chose an expert are gathered, so that it is read once for all of them.
Tensor expert_matmul(const Tensor& x, const Tensor& chosen, const Tensor& words, const Tensor& scales, const Tensor& zeros,
                     std::string_view layout, int64_t group, int64_t outputs) {
  TORCH_CHECK(x.dim() == 3 && chosen.dim() == 2 && (x.size(1) == 1 || x.size(1) == chosen.size(1)), "an input of shape ",
              x.sizes(), " does not fit choices of shape ", chosen.sizes());
  Arguments args;
  const int64_t each = chosen.size(1), inputs = x.size(2), experts = words.size(0), size = x.element_size();
  const int64_t* picks = args.dense(chosen, {x.size(0), each}, "the choice of experts").const_data_ptr<int64_t>();
  std::vector<std::vector<int64_t>> pairs(experts);
  for (int64_t pair = 0; pair < chosen.numel(); ++pair) {
    TORCH_CHECK(picks[pair] >= 0 && picks[pair] < experts, "there is no expert ", picks[pair], " among ", experts);
    pairs[picks[pair]].push_back(pair);
  }
  Tensor out = empty({x.size(0), each, outputs}, x);
  const Floats from = args.floats(x, x.sizes(), "the input"), to = strided(out);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const std::vector<int64_t>& own = pairs[expert];
    const int64_t count = own.size();
    if (count == 0) continue;
    const Tensor rows = empty({count, inputs}, x);
    for (int64_t i = 0; i < count; ++i)
      std::memcpy((strided(rows) + i * inputs).data, (from + (x.size(1) == 1 ? own[i] / each : own[i]) * inputs).data, inputs * size);
    const Tensor part = awq_matmul(rows, words[expert], scales[expert], zeros[expert], {}, layout, group, outputs);
    for (int64_t i = 0; i < count; ++i)
      std::memcpy((to + own[i] * outputs).data, (strided(part) + i * outputs).data, outputs * size);
  }
  return out;
}

Tensor linear_residual(const Tensor& x, const Tensor& residual, const Tensor& weight, const Optional& scales,
                       const Optional& zeros, const Optional& bias, std::string_view layout, int64_t group,
                       int64_t outputs) {
  Projector call(x, layout, group);
  call.layer(weight, scales, zeros, bias, outputs);
  Tensor out = call.result(outputs);
  call.job.residual = call.floats(residual, out.sizes(), "the residual");
  project(call.job);
  return out;
}

std::vector<Tensor> norm_linears(const Tensor& x, const Optional& norm_weight, double eps, double offset,
                                 at::TensorList weights, at::TensorList scales, at::TensorList zeros,
                                 const Optionals& biases, std::string_view layout, int64_t group,
                                 at::IntArrayRef outputs) {
  Projector call(x, layout, group);
  call.job.norm = call.norm(norm_weight, call.job.inputs, eps, offset);
  call.layers(weights, scales, zeros, biases, outputs);
  std::vector<Tensor> results;
  for (const int64_t width : outputs) results.push_back(call.result(width));
  project(call.job);
  return results;
}

Tensor norm_gated(const Tensor& x, const Optional& norm_weight, double eps, double offset, at::TensorList weights,
                  at::TensorList scales, at::TensorList zeros, const Optionals& biases, std::string_view layout,
                  int64_t group, at::IntArrayRef outputs, std::string_view activation) {
  const bool halved = outputs.size() == 1 && outputs[0] % (2 * kTile) == 0;
  TORCH_CHECK(halved || (outputs.size() == 2 && outputs[0] == outputs[1]), "no gate and up in the widths ", outputs);
  Projector call(x, layout, group);
  call.job.norm = call.norm(norm_weight, call.job.inputs, eps, offset);
  call.job.activation = activation_named(activation);
  call.layers(weights, scales, zeros, biases, outputs);
  Tensor out = call.result(outputs[0] / (halved ? 2 : 1));
  project(call.job);
  return out;
}

std::vector<Tensor> add_adapters(const Tensor& x, const Optional& norm_weight, double eps, double offset, at::TensorList bases,
                                 at::TensorList lora_a, at::TensorList lora_b, at::ArrayRef<double> scalings,
                                 std::optional<std::string_view> activation) {
  const size_t count = bases.size();
  TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "the input has no features");
  TORCH_CHECK(count > 0 && lora_a.size() == count && lora_b.size() == count && scalings.size() == count,
              "the lists that describe the adapters differ in length");
  TORCH_CHECK(!activation || count == 2, "an activation takes a gate and an up, not ", count, " layers");
  Arguments args;
  const int64_t inputs = x.size(-1), rank = lora_a[0].size(0);
  LowRank job{args.floats(x, x.sizes(), "the input"), x.numel() / inputs, inputs, rank, args.norm(norm_weight, inputs, eps, offset)};
  job.activation = activation ? activation_named(*activation) : Activation::none;
  std::vector<Tensor> results;
  for (size_t i = 0; i < count; ++i) {
    const int64_t outputs = lora_b[activation ? 0 : i].size(0);
    if (!activation || i == 0) job.results.push_back(strided(results.emplace_back(with_width(x, outputs))));
    job.adapters.push_back({args.floats(bases[i], results.back().sizes(), "a layer's result"), args.floats(lora_a[i], {rank, inputs}, "lora_a"),
                            args.floats(lora_b[i], {outputs, rank}, "lora_b"), outputs, float(scalings[i])});
  }
  add_lora(job);
  return results;
}

Tensor screened_head(const Tensor& x, const Optional& norm_weight, double eps, double offset, const Tensor& weight,
                     const Optional& bias, const Tensor& codes, const Tensor& bounds, const Tensor& columns,
                     const Optional& lowered, int64_t k) {
  Projector call(x, "dense", 0);
  const int64_t outputs = weight.size(0), inputs = call.job.inputs;
  TORCH_CHECK(k > 0 && k <= outputs, "cannot take the top ", k, " of ", outputs);
  call.layer(weight, {}, {}, bias, outputs);
  at::DimVector shape(x.sizes());
  shape.back() = outputs;
  Tensor out = at::detail::empty_cpu(shape, at::kFloat);
  const auto squares = [](int64_t count) { return (count + kScreenSide - 1) / kScreenSide; };
  const Tensor packed = call.dense(codes, {squares(outputs), squares(inputs), 3, kScreenSide, 4}, "the screen");
  screen({call.job.x, call.job.rows, inputs, call.norm(norm_weight, inputs, eps, offset), call.job.layers[0],
          reinterpret_cast<const uint32_t*>(packed.const_data_ptr<uint8_t>()),
          call.dense(bounds, {3, outputs}, "the bounds").const_data_ptr<float>(),
          call.dense(columns, {2, inputs}, "the columns").const_data_ptr<float>(),
          lowered ? call.dense(*lowered, shape, "lowered").const_data_ptr<bool>() : nullptr, k, out.data_ptr<float>()});
  return out;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, double offset, const Optional& residual) {
  Arguments args;
  const int64_t width = x.size(-1);
  const Floats from = args.floats(x, x.sizes(), "the input"), added = args.maybe(residual, x.sizes(), "the residual");
  const Norm norm = args.norm(weight, width, eps, offset);
  Tensor out = empty(x.sizes(), x);
  const Floats to = strided(out);
  if (x.numel() == 0) return out;
  parallel(x.numel() / width, kGrain / width + 1, [&](int64_t begin, int64_t end) {
    std::vector<float> row(width);
    for (int64_t at = begin * width; at < end * width; at += width) {
      widen(from + at, row.data(), width);
      normalize(row.data(), width, norm);
      if (added) add(added + at, row.data(), width);
      narrow(row.data(), to + at, width);
    }
  });
  return out;
}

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

Tensor paged_attention(const Tensor& query, const Tensor& key, const Tensor& value, const Optional& query_norm,
                       const Optional& key_norm, double eps, double offset, const Optional& cos, const Optional& sin,
                       const Tensor& key_cache, const Tensor& value_cache, const Tensor& slot_mapping,
                       const Tensor& block_table, const Tensor& seq_lens, const Tensor& query_start_loc,
                       const Optional& sinks, double scale, double softcap, int64_t sliding_window, int64_t chunk_size) {
  TORCH_CHECK(key_cache.dim() == 4 && key_cache.numel() > 0 && key_cache.is_contiguous() && value_cache.is_contiguous(),
              "the cache must be contiguous [kv_heads, blocks, block_size, head_dim]");
  TORCH_CHECK(query.dim() == 3 && block_table.dim() == 2, "expected [tokens, 1, channels] and a table [sequences, blocks]");
  Arguments args;
  Attention job{};
  const int64_t tokens = job.tokens = query.size(0), seqs = job.seqs = block_table.size(0), dim = job.head_dim = key_cache.size(3);
  job.heads = query.size(2) / dim, job.kv_heads = key_cache.size(0), job.table_width = block_table.size(1);
  job.block_size = key_cache.size(2), job.num_slots = key_cache.size(1) * job.block_size;
  TORCH_CHECK(job.heads > 0 && job.heads % job.kv_heads == 0, job.heads, " heads cannot share ", job.kv_heads, " key heads");
  job.query = args.floats(query, {tokens, 1, job.heads * dim}, "the query");
  job.key = args.floats(key, {tokens, 1, job.kv_heads * dim}, "the key");
  job.value = args.floats(value, key.sizes(), "the value");
  job.query_norm = args.norm(query_norm, dim, eps, offset), job.key_norm = args.norm(key_norm, dim, eps, offset);
  job.rotary_dim = cos ? cos->size(-1) : 0;
  TORCH_CHECK(job.rotary_dim % 2 == 0 && job.rotary_dim <= dim && cos.has_value() == sin.has_value(), "cos and sin do not fit a head");
  job.cos = args.maybe(cos, {tokens, 1, job.rotary_dim}, "cos"), job.sin = args.maybe(sin, {tokens, 1, job.rotary_dim}, "sin");
  job.sinks = args.maybe(sinks, {job.heads}, "the sinks");
  job.key_cache = strided(key_cache), job.value_cache = args.floats(value_cache, key_cache.sizes(), "the value cache");
  job.slot_mapping = args.values<int64_t>(slot_mapping, {tokens}, "slot_mapping");
  job.block_table = args.values<int32_t>(block_table, block_table.sizes(), "block_table");
  job.seq_lens = args.values<int32_t>(seq_lens, {seqs}, "seq_lens");
  job.query_start_loc = args.values<int32_t>(query_start_loc, {seqs + 1}, "query_start_loc");
  job.scale = scale, job.softcap = softcap, job.sliding_window = sliding_window, job.chunk_size = chunk_size;

  TORCH_CHECK(job.query_start_loc[0] == 0 && job.query_start_loc[seqs] == tokens, "query_start_loc does not cover the ", tokens, " tokens");
  check_indices(job.slot_mapping, tokens, job.num_slots, "slot");
  for (int64_t seq = 0; seq < seqs; ++seq) {
    const int64_t count = job.query_start_loc[seq + 1] - job.query_start_loc[seq], length = job.seq_lens[seq];
    TORCH_CHECK(count >= 0 && count <= length && length <= job.table_width * job.block_size, "sequence ", seq, " has ", count,
                " of ", length, " tokens, and a table of ", job.table_width, " blocks");
    check_indices(job.block_table + seq * job.table_width, (length + job.block_size - 1) / job.block_size, key_cache.size(1), "block");
  }
  Tensor out = empty(query.sizes(), query);
  job.result = strided(out);
  attend(job);
  return out;
}

Sequences sequences(Arguments& args, const Tensor& states, const Tensor& state_indices, const Tensor& query_start_loc, int64_t tokens) {
  TORCH_CHECK(states.is_contiguous(), "the states must be contiguous");
  const int64_t count = state_indices.size(0);
  const int32_t *slots = args.values<int32_t>(state_indices, {count, 2}, "state_indices");
  const int32_t* starts = args.values<int32_t>(query_start_loc, {count + 1}, "query_start_loc");
  check_indices(slots, 2 * count, states.size(0), "slot");
  TORCH_CHECK(starts[0] == 0 && starts[count] == tokens && std::is_sorted(starts, starts + count + 1),
              "query_start_loc does not cover the ", tokens, " tokens");
  return {count, slots, starts};
}

Tensor causal_conv(const Tensor& x, const Tensor& weight, const Optional& bias, const Tensor& states,
                   const Tensor& state_indices, const Tensor& query_start_loc, bool silu) {
  TORCH_CHECK(weight.dim() == 2 && weight.size(1) > 0, "the weight must be [channels, taps]");
  Arguments args;
  const int64_t tokens = x.size(0), channels = weight.size(0), taps = weight.size(1);
  Tensor out = empty(x.sizes(), x);
  convolve({sequences(args, states, state_indices, query_start_loc, tokens), channels, taps,
            args.floats(x, {tokens, channels}, "the input"), args.floats(weight, weight.sizes(), "the weight"),
            args.maybe(bias, {channels}, "the bias"), args.floats(states, {states.size(0), taps, channels}, "the states"),
            strided(out), silu});
  return out;
}

Tensor gated_delta_rule(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& log_decay, const Optional& beta,
                        const Tensor& states, const Tensor& state_indices, const Tensor& query_start_loc, bool l2_norm, double scale) {
  TORCH_CHECK(key.dim() == 3 && value.dim() == 3 && log_decay.dim() == 4, "expected [tokens, heads, channels]");
  Arguments args;
  const int64_t tokens = value.size(0), heads = value.size(1), value_dim = value.size(2), key_heads = key.size(1), key_dim = key.size(2);
  const int64_t rows = log_decay.size(2) == 1 ? 1 : key_dim, columns = log_decay.size(3) == 1 ? 1 : value_dim;
  TORCH_CHECK(key_heads > 0 && heads % key_heads == 0, heads, " heads cannot share ", key_heads, " key heads");
  Tensor out = empty(value.sizes(), value);
  apply_delta_rule({sequences(args, states, state_indices, query_start_loc, tokens), heads, key_heads, key_dim, value_dim, rows, columns,
                    args.floats(query, {tokens, key_heads, key_dim}, "the query"), args.floats(key, query.sizes(), "the key"),
                    args.floats(value, value.sizes(), "the value"), args.floats(log_decay, {tokens, heads, rows, columns}, "the decay"),
                    args.maybe(beta, {tokens, heads}, "beta"), strided(out),
                    args.dense(states, {states.size(0), heads * key_dim * value_dim}, "the states").data_ptr<float>(), l2_norm, float(scale)});
  return out;
}

void penalize_logits(const Tensor& logits, const Tensor& token_ids, const Tensor& seq_lens, const Tensor& prompt_lens,
                     const Tensor& repetition_penalty, const Tensor& presence_penalty, const Tensor& frequency_penalty,
                     const Tensor& bias_ids, const Tensor& bias, const Tensor& bias_until) {
  TORCH_CHECK(logits.dim() == 2 && logits.is_cpu() && logits.is_contiguous(), "the logits must be contiguous [rows, vocabulary]");
  Arguments args;
  const int64_t rows = logits.size(0), vocab_size = logits.size(1), width = token_ids.size(-1), biases = bias.size(-1);
  const int64_t *tokens = args.values<int64_t>(token_ids, {rows, width}, "token_ids"), *lengths = args.values<int64_t>(seq_lens, {rows}, "seq_lens");
  const int64_t *ids = args.values<int64_t>(bias_ids, {rows, biases}, "bias_ids"), *until = args.values<int64_t>(bias_until, {rows, biases}, "bias_until");
  const int64_t* prompts = args.values<int64_t>(prompt_lens, {rows}, "prompt_lens");
  const float* values = args.values<float>(bias, {rows, biases}, "bias");
  const auto each = [&](const Tensor& penalty) { return args.values<float>(penalty, {rows}, "a penalty"); };
  const float *repetition = each(repetition_penalty), *presence = each(presence_penalty), *frequency = each(frequency_penalty);
  check_indices(ids, rows * biases, vocab_size, "token");
  for (int64_t row = 0; row < rows; ++row) {
    float* own = logits.data_ptr<float>() + row * vocab_size;
    for (int64_t at = row * biases; at < (row + 1) * biases; ++at)
      if (lengths[row] < until[at]) own[ids[at]] += values[at];
    const int64_t count = std::min(lengths[row], width);
    check_indices(tokens + row * width, count, vocab_size, "token");
    penalize(own, vocab_size, {tokens + row * width, count, prompts[row], repetition[row], presence[row], frequency[row]});
  }
}

Tensor sample_tokens(const Tensor& logits, const Optional& temperature, const Optional& top_k, const Optional& top_p,
                     const Optional& min_p, const Tensor& seeds, const Tensor& positions) {
  TORCH_CHECK(logits.dim() == 2 && logits.size(1) > 0, "the logits must be [rows, vocabulary]");
  Arguments args;
  const int64_t rows = logits.size(0), vocab_size = logits.size(1);
  const auto each = [&](const Optional& setting) { return setting ? args.values<float>(*setting, {rows}, "a setting") : nullptr; };
  const float *all = args.values<float>(logits, logits.sizes(), "the logits"), *heat = each(temperature), *p = each(top_p), *least = each(min_p);
  const int64_t* k = top_k ? args.values<int64_t>(*top_k, {rows}, "top_k") : nullptr;
  const int64_t *seed = args.values<int64_t>(seeds, {rows}, "seeds"), *position = args.values<int64_t>(positions, {rows}, "positions");
  Tensor out = empty({rows}, seeds);
  int64_t* tokens = out.data_ptr<int64_t>();
  parallel(rows, kGrain / vocab_size + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      tokens[row] = sample(all + row * vocab_size, vocab_size, {heat ? heat[row] : 0, k ? k[row] : 0, p ? p[row] : 1, least ? least[row] : 0,
                                                                uint64_t(seed[row]), uint64_t(position[row])});
  });
  return out;
}

std::vector<int64_t> checksums(at::TensorList tensors) {
  constexpr int64_t kPiece = 1 << 20;
  Arguments args;
  struct Piece { size_t tensor; const char* bytes; int64_t count; uint64_t sum; };
  std::vector<Piece> pieces;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const char* bytes = static_cast<const char*>(args.dense(tensors[i], tensors[i].sizes(), "a tensor").const_data_ptr());
    for (int64_t at = 0, size = tensors[i].nbytes(); at < size; at += kPiece) pieces.push_back({i, bytes + at, std::min(kPiece, size - at), 0});
  }
  std::atomic<size_t> unclaimed = 0;
  parallel(pieces.size(), 1, [&](int64_t, int64_t) {
    for (size_t at; (at = unclaimed++) < pieces.size();) pieces[at].sum = checksum(pieces[at].bytes, pieces[at].count);
  });
  std::vector<int64_t> sums(tensors.size());
  for (const Piece& piece : pieces) sums[piece.tensor] = scramble(sums[piece.tensor] + piece.sum);
  return sums;
}

}  // namespace

// One namespace for each instruction set, so that several builds can share a process.
#define AWQ_DEFINE_LIBRARY(name, library) TORCH_LIBRARY(name, library)

AWQ_DEFINE_LIBRARY(AWQ_LIBRARY, library) {
  library.def("awq_matmul", &awq_matmul);
  library.def("expert_matmul", &expert_matmul);
  library.def("rotary", &rotary);
  library.def("rotary_angles", &rotary_angles);
  library.def("rms_norm", &rms_norm);
  library.def("norm_linears", &norm_linears);
  library.def("norm_gated", &norm_gated);
  library.def("linear_residual", &linear_residual);
  library.def("add_lora", &add_adapters);
  library.def("screened_head", &screened_head);
  library.def("paged_attention", &paged_attention);
  library.def("causal_conv", &causal_conv);
  library.def("gated_delta_rule", &gated_delta_rule);
  library.def("penalize", &penalize_logits);
  library.def("sample", &sample_tokens);
  library.def("checksums", &checksums);
}

}  // namespace awq
