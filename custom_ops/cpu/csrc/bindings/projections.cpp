// Bindings of the ops that multiply by a weight.
#include "bindings/arguments.h"

namespace awq {
namespace {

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
    packed(layer, {}, weight, *scales, *zeros);
  }

  // The first of several layers of one shape.
  void stacked_layer(const Tensor& weight, const Tensor& scales, const Tensor& zeros, int64_t outputs) {
    Linear& layer = job.layers.emplace_back();
    layer.outputs = outputs;
    packed(layer, {weight.size(0)}, weight, scales, zeros);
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
  void packed(Linear& layer, at::DimVector shape, const Tensor& weight, const Tensor& scales, const Tensor& zeros) {
    const Panels panels(layer.outputs, job.inputs, job.group);
    shape.append({panels.count, panels.depth, kPanel});
    layer.qweight = reinterpret_cast<const uint32_t*>(values<int32_t>(weight, shape, "the packed weight"));
    shape[shape.size() - 2] = panels.groups;
    layer.scales = floats(scales, shape, "scales");
    layer.zeros = values<uint8_t>(zeros, shape, "zeros");
  }

  const Tensor& x_;
};

Tensor awq_matmul(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& zeros, const Optional& bias,
                  std::string_view layout, int64_t group, int64_t outputs) {
  Projector call(x, layout, group);
  call.layer(qweight, scales, zeros, bias, outputs);
  Tensor out = call.result(outputs);
  project(call.job);
  return out;
}

Tensor multiply_by_experts(const Tensor& x, const Tensor& chosen, const Tensor& qweight, const Tensor& scales, const Tensor& zeros,
                           std::string_view layout, int64_t group, int64_t outputs, Activation activation) {
  TORCH_CHECK(x.dim() == 3 && chosen.dim() == 2 && (x.size(1) == 1 || x.size(1) == chosen.size(1)), "an input of shape ",
              x.sizes(), " does not fit choices of shape ", chosen.sizes());
  TORCH_CHECK(layout != "dense" && qweight.dim() == 4, "experts must be a stack of packed weights");
  const int64_t each = chosen.size(1), experts = qweight.size(0);
  Projector call(x, layout, group);
  call.stacked_layer(qweight, scales, zeros, outputs);
  const int64_t* picks = call.values<int64_t>(chosen, {x.size(0), each}, "the choice of experts");
  check_indices(picks, chosen.numel(), experts, "expert");
  Tensor out = empty({x.size(0), each, activation == Activation::none ? outputs : outputs / 2}, x);
  call.job.rows = chosen.numel();
  call.job.activation = activation;
  call.job.results.push_back(strided(out));
  project_experts({call.job, picks, experts, x.size(1) == 1 ? each : 1});
  return out;
}

Tensor expert_matmul(const Tensor& x, const Tensor& chosen, const Tensor& qweight, const Tensor& scales, const Tensor& zeros,
                     std::string_view layout, int64_t group, int64_t outputs) {
  return multiply_by_experts(x, chosen, qweight, scales, zeros, layout, group, outputs, Activation::none);
}

Tensor expert_gated(const Tensor& x, const Tensor& chosen, const Tensor& qweight, const Tensor& scales, const Tensor& zeros,
                    std::string_view layout, int64_t group, int64_t outputs, std::string_view activation) {
  TORCH_CHECK(outputs % (2 * kTile) == 0, "no gate and up in the width ", outputs);
  return multiply_by_experts(x, chosen, qweight, scales, zeros, layout, group, outputs, activation_named(activation));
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
                                 std::optional<std::string_view> activation, const Optional& adapter_ids) {
  const size_t count = bases.size();
  TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "the input has no features");
  TORCH_CHECK(count > 0 && lora_a.size() == count && lora_b.size() == count && scalings.size() == count,
              "the lists that describe the adapters differ in length");
  TORCH_CHECK(!activation || count == 2, "an activation takes a gate and an up, not ", count, " layers");
  Arguments args;
  const int64_t inputs = x.size(-1), rank = lora_a[0].size(-2), adapters = lora_a[0].size(0);
  LowRank job{args.floats(x, x.sizes(), "the input"), x.numel() / inputs, inputs, rank, args.norm(norm_weight, inputs, eps, offset)};
  job.activation = activation ? activation_named(*activation) : Activation::none;
  if (adapter_ids) {
    job.adapter_ids = args.values<int64_t>(*adapter_ids, {job.rows}, "adapter_ids");
    for (int64_t row = 0; row < job.rows; ++row)
      TORCH_CHECK(job.adapter_ids[row] < adapters, "there is no adapter ", job.adapter_ids[row], " among ", adapters);
  }
  const auto matrices = [&](const Tensor& weight, int64_t height, int64_t width, const char* name) {
    return adapter_ids ? args.floats(weight, {adapters, height, width}, name) : args.floats(weight, {height, width}, name);
  };
  std::vector<Tensor> results;
  for (size_t i = 0; i < count; ++i) {
    const int64_t outputs = lora_b[activation ? 0 : i].size(-2);
    if (!activation || i == 0) job.results.push_back(strided(results.emplace_back(with_width(x, outputs))));
    job.layers.push_back({args.floats(bases[i], results.back().sizes(), "a layer's result"), matrices(lora_a[i], rank, inputs, "lora_a"),
                          matrices(lora_b[i], outputs, rank, "lora_b"), outputs, float(scalings[i])});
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

}  // namespace

AWQ_BINDINGS(library) {
  library.def("awq_matmul", &awq_matmul);
  library.def("expert_matmul", &expert_matmul);
  library.def("expert_gated", &expert_gated);
  library.def("norm_linears", &norm_linears);
  library.def("norm_gated", &norm_gated);
  library.def("linear_residual", &linear_residual);
  library.def("add_lora", &add_adapters);
  library.def("screened_head", &screened_head);
}

}  // namespace awq
